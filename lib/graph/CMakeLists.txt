target_sources(anegrad_objects PRIVATE
  attention.c
  binding.c
  builder.c
  graph.c
  layers.c
  norm.c
  primitives.c
  registry.c
  rope.c
  settings.c
)
