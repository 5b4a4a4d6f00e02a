target_sources(anegrad_objects PRIVATE
  attention.c
  expand.c
  gradient.c
  infer.c
  ir.c
)
