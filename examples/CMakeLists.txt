add_subdirectory(cli)

foreach(name train_tiny train_large train_lora custom_loss)
  add_executable(anegrad_${name} ${name}.c)
  anegrad_target_defaults(anegrad_${name})
  set_target_properties(anegrad_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  target_link_libraries(anegrad_${name} PRIVATE anegrad::anegrad m)
endforeach()
