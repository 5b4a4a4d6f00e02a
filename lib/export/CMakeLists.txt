target_sources(anegrad_objects PRIVATE
  export.c
  merge.c
  mlx.c
  peft.c
  probe.c
  save.c
  weights.c
)
