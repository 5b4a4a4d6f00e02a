target_sources(anegrad_objects PRIVATE
  decoder.c
  feeds.c
  memory.c
)
