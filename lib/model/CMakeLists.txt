target_sources(anegrad_objects PRIVATE
  adapter.c
  config.c
  config_keys.c
  config_nodes.c
  draw.c
  folder.c
  mil_dump.c
  model.c
  params.c
  rope.c
)
