# Programs that compare.py runs. They are no tests, and CTest does not know them.
foreach(name attention decode limits node step)
  add_executable(bench_${name} ${name}.c)
  anegrad_target_defaults(bench_${name})
  target_link_libraries(bench_${name} PRIVATE anegrad_test_support)
endforeach()
target_sources(bench_step PRIVATE simulation.c)
target_sources(bench_node PRIVATE "${PROJECT_SOURCE_DIR}/examples/custom_kernel/geglu.c")
