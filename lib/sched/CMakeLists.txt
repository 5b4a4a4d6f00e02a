# Raw kernels.
target_sources(anegrad_objects PRIVATE
  raw.c
  raw_files.c
  raw_sources.c
)

target_sources(anegrad_objects PRIVATE
  bind.c
  device.c
  engine.c
  queue.c
  rig.c
  range.c
  schedule.c
)
