anegrad_add_test(host test_host.c)
anegrad_add_test(layouts test_layouts.c)

# Two examples of the first release, built against that release's headers and run on today's library.
set(release "${PROJECT_SOURCE_DIR}/tests/fixtures/release-0.1.0")
function(anegrad_add_released_caller name expected_output)
  add_executable(released_${name} "${release}/${name}.c" ${ARGN})
  anegrad_target_defaults(released_${name})
  target_include_directories(released_${name} BEFORE PRIVATE "${release}")
  target_link_libraries(released_${name} PRIVATE anegrad::anegrad)
  add_test(NAME released_${name} COMMAND sh -c "output=$(\"$0\") && echo \"$output\" | grep '${expected_output}'"
                                         $<TARGET_FILE:released_${name}>)
  set_tests_properties(released_${name} PROPERTIES LABELS no_tsan)
endfunction()
anegrad_add_released_caller(custom_kernel "step 60  loss [01][.]" "${release}/geglu.c")
anegrad_add_released_caller(embed "down counts 20 19 18 17 16 15 14 13")
