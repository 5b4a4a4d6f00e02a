target_sources(anegrad_objects PRIVATE
  generator.c
  sampler.c
  settings.c
)
