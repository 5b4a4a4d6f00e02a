target_sources(anegrad_objects PRIVATE
  adapter.c
  attention.c
  binding.c
  builder.c
  family.c
  graph.c
  layers.c
  norm.c
  plugin.c
  primitives.c
  registry.c
  rope.c
  settings.c
  token_use.c
)
