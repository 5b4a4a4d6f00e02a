target_sources(anegrad_cli PRIVATE
  command.c
  options.c
  process.c
  ranks.c
  results.c
  view.c
)

if(TARGET anegrad::mpi)
  target_sources(anegrad_cli PRIVATE ranks_mpi.c)
  target_link_libraries(anegrad_cli PRIVATE anegrad::mpi)
else()
  target_sources(anegrad_cli PRIVATE ranks_absent.c)
endif()
