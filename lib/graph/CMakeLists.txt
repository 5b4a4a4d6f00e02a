target_sources(anegrad_objects PRIVATE
  builder.c
  graph.c
  layers.c
  registry.c
)
