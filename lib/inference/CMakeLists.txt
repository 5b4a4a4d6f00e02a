target_sources(anegrad_objects PRIVATE
  decoder.c
  examples.c
  feeds.c
  forward.c
  memory.c
  packing.c
)
