target_sources(anegrad_objects PRIVATE
  device.c
)
