# Raw kernels.
target_sources(anegrad_objects PRIVATE
  raw.c
  raw_files.c
)

target_sources(anegrad_objects PRIVATE
  device.c
  queue.c
)
