find_path(ANEGRAD_CMOCKA_INCLUDE_DIR cmocka.h)
find_library(ANEGRAD_CMOCKA_LIBRARY cmocka)
if(NOT ANEGRAD_CMOCKA_INCLUDE_DIR OR NOT ANEGRAD_CMOCKA_LIBRARY)
  message(STATUS "anegrad: cmocka was not found, so the tests are not built")
  return()
endif()

add_library(anegrad_test_support STATIC support/small_model.c support/support.c support/text_fixtures.c $<TARGET_OBJECTS:anegrad_objects>)
anegrad_target_defaults(anegrad_test_support)
target_include_directories(anegrad_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}"
                           "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/lib")
target_include_directories(anegrad_test_support SYSTEM PUBLIC "${ANEGRAD_CMOCKA_INCLUDE_DIR}"
                           ${ANEGRAD_DEPENDENCY_INCLUDES})
target_compile_definitions(anegrad_test_support PUBLIC TEST_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(anegrad_test_support PUBLIC "${ANEGRAD_CMOCKA_LIBRARY}" ${ANEGRAD_DEPENDENCY_LIBRARIES})

# anegrad_add_test(NAME SOURCES...): a cmocka program that may use the library's internals.
# Exit status 77 (TEST_SKIPPED) shows as skipped.
function(anegrad_add_test name)
  add_executable(test_${name} ${ARGN})
  anegrad_target_defaults(test_${name})
  target_link_libraries(test_${name} PRIVATE anegrad_test_support)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# The same, for a test that uses support/failing_malloc.h. Apple's linker has no --wrap.
function(anegrad_add_allocation_test name)
  if(APPLE)
    add_test(NAME ${name} COMMAND sh -c "exit 77")
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
    return()
  endif()
  anegrad_add_test(${name} ${ARGN} "${PROJECT_SOURCE_DIR}/tests/support/failing_malloc.c")
  target_link_options(test_${name} PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=free)
  set_tests_properties(${name} PROPERTIES LABELS no_tsan) # thousands of runs, of paths that other tests take
endfunction()

add_subdirectory(standin)
add_subdirectory(conformance)
add_subdirectory(unit)
add_subdirectory(fuzz)
add_subdirectory(oracle)
add_subdirectory(bench)
add_subdirectory(api)
