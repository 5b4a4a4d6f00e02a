# Programs that show the Python oracles what the command does not print.
add_executable(dump_logits dump_logits.c)
anegrad_target_defaults(dump_logits)
target_link_libraries(dump_logits PRIVATE anegrad::anegrad)

add_executable(dump_training dump_training.c "${PROJECT_SOURCE_DIR}/examples/custom_kernel/geglu.c")
anegrad_target_defaults(dump_training)
target_link_libraries(dump_training PRIVATE anegrad_test_support)
