# Programs that show the Python oracles what the command does not print.
add_executable(dump_logits dump_logits.c)
anegrad_target_defaults(dump_logits)
target_link_libraries(dump_logits PRIVATE anegrad::anegrad)

function(add_training_dump name)
  add_executable(${name} dump_training.c "${PROJECT_SOURCE_DIR}/examples/custom_kernel/geglu.c")
  anegrad_target_defaults(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} anegrad_test_support)
endfunction()

add_training_dump(dump_training)
if(TARGET anegrad_standin_library)
  add_training_dump(dump_training_standin anegrad_standin_library)
endif()

add_executable(dump_custom_loss dump_custom_loss.c)
anegrad_target_defaults(dump_custom_loss)
target_link_libraries(dump_custom_loss PRIVATE anegrad::anegrad m)

anegrad_add_plugin(bottleneck "${PROJECT_SOURCE_DIR}/examples/plugin/bottleneck.c")
anegrad_target_defaults(bottleneck)
anegrad_add_plugin(family_plugin family_plugin.c)
anegrad_target_defaults(family_plugin)

if(TARGET anegrad::mpi)
  add_training_dump(dump_training_mpi anegrad::mpi)
  target_compile_definitions(dump_training_mpi PRIVATE WITH_MPI)
  add_executable(mpi_probe mpi_probe.c)
  anegrad_target_defaults(mpi_probe)
  target_link_libraries(mpi_probe PRIVATE anegrad::mpi)
endif()

# The command as it is built where MPI is absent.
if(TARGET anegrad::mpi AND TARGET anegrad_cli)
  get_target_property(cli_libraries anegrad_cli LINK_LIBRARIES)
  list(REMOVE_ITEM cli_libraries anegrad::mpi)
  add_executable(anegrad_without_mpi "${PROJECT_SOURCE_DIR}/examples/cli/train/ranks_absent.c"
                 "$<FILTER:$<TARGET_OBJECTS:anegrad_cli>,EXCLUDE,train/ranks_mpi>")
  anegrad_target_defaults(anegrad_without_mpi)
  target_link_libraries(anegrad_without_mpi PRIVATE ${cli_libraries})
endif()
