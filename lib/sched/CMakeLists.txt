target_sources(anegrad_objects PRIVATE
  bind.c
  executable.c
  range.c
  runtime.c
  schedule.c
)
