target_sources(anegrad_cli PRIVATE
  chart.c
  command.c
  folder.c
  loop.c
  machine.c
  metrics.c
  note.c
  options.c
  plan.c
  process.c
  report.c
  saves.c
  units.c
  validation.c
  view.c
)
