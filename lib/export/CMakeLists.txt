target_sources(anegrad_objects PRIVATE
  export.c
  save.c
  weights.c
)
