target_sources(anegrad_objects PRIVATE
  adapter.c
  config.c
  config_export.c
  config_family.c
  config_keys.c
  config_nodes.c
  draw.c
  folder.c
  mil_dump.c
  model.c
  params.c
  query.c
  rope.c
  rope_table.c
  trainable.c
)
