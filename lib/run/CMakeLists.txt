target_sources(anegrad_objects PRIVATE
  chart.c
  data.c
  describe.c
  folder.c
  loop.c
  metadata.c
  metrics.c
  overlap.c
  preflight.c
  report.c
  resume.c
  run.c
  saves.c
  schedule.c
  train.c
  validation.c
)
