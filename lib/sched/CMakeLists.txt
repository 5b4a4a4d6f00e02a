target_sources(anegrad_objects PRIVATE
  bind.c
  range.c
  runtime.c
  schedule.c
)
