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
# A plug-in links nothing, and calls the command's own copy of the library. A static link would leave out what
# the command itself does not use, so the command takes all of the objects.
set_target_properties(anegrad_cli PROPERTIES ENABLE_EXPORTS ON C_VISIBILITY_PRESET hidden)
if(NOT BUILD_SHARED_LIBS)
  target_sources(anegrad_cli PRIVATE $<TARGET_OBJECTS:anegrad_objects>)
endif()
add_subdirectory(train)
