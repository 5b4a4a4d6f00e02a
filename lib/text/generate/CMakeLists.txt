target_sources(anegrad_objects PRIVATE
  batching.c
  completion.c
  generator.c
  sampler.c
  settings.c
)
