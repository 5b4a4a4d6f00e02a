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
  ranks.c
  report.c
  saves.c
  units.c
  validation.c
  view.c
)

if(TARGET anegrad::mpi)
  target_sources(anegrad_cli PRIVATE ranks_mpi.c)
  target_link_libraries(anegrad_cli PRIVATE anegrad::mpi)
else()
  target_sources(anegrad_cli PRIVATE ranks_absent.c)
endif()
