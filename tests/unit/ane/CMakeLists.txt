# The real device code against the stand-in. Where there is none, the tests show as skipped.
function(anegrad_add_standin_test name)
  if(NOT TARGET anegrad_standin_library)
    add_test(NAME ${name} COMMAND sh -c "exit 77")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
    return()
  endif()
  anegrad_add_test(${name} ${ARGN})
  # First in line, so that it serves in place of the library without a Neural Engine.
  set_target_properties(test_${name} PROPERTIES LINK_LIBRARIES "anegrad_standin_library;anegrad_test_support")
endfunction()

anegrad_add_standin_test(ane_device test_device.c fixture.c)
anegrad_add_standin_test(ane_faults test_faults.c fixture.c)
anegrad_add_standin_test(ane_memory test_memory.c "${PROJECT_SOURCE_DIR}/tests/support/failing_malloc.c")
if(TARGET test_ane_memory)
  target_link_options(test_ane_memory PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free)
endif()
