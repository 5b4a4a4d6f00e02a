target_sources(anegrad_objects PRIVATE
  backward.c
  forward.c
  lowering.c
  slots.c
  stages.c
  trace.c
)
