target_sources(anegrad_objects PRIVATE
  attention.c
  expand.c
  gelu.c
  gradient.c
  infer.c
  int8.c
  ir.c
)
