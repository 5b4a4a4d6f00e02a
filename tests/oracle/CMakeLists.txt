# Programs that show the Python oracles what the command does not print.
add_executable(dump_logits dump_logits.c)
anegrad_target_defaults(dump_logits)
target_link_libraries(dump_logits PRIVATE anegrad::anegrad)
