add_executable(anegrad_cli
  chat.c
  data.c
  diagnose.c
  eval.c
  export.c
  flags.c
  generate.c
  graph.c
  guard.c
  inference.c
  json_output.c
  kernels.c
  main.c
  messages.c
  mil.c
  open.c
  readings.c
  tokenize.c
  tokenizer_train.c
)
anegrad_target_defaults(anegrad_cli)
set_target_properties(anegrad_cli PROPERTIES OUTPUT_NAME anegrad RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
target_include_directories(anegrad_cli SYSTEM PRIVATE "${ANEGRAD_CJSON_INCLUDE_DIR}" "${ANEGRAD_UTF8PROC_INCLUDE_DIR}")
target_link_libraries(anegrad_cli PRIVATE anegrad::anegrad "${ANEGRAD_CJSON_LIBRARY}" "${ANEGRAD_UTF8PROC_LIBRARY}" m)
add_subdirectory(train)
