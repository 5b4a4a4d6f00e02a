target_sources(anegrad_objects PRIVATE
  backward.c
  builder.c
  forward.c
  graph.c
  layers.c
  lowering.c
  registry.c
  slots.c
  stages.c
  trace.c
)
