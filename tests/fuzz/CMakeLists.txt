# anegrad_add_fuzzer(NAME SOURCES...): a target that defines LLVMFuzzerTestOneInput (see fuzz.h), with
# its seeds in seeds/NAME/ and, if it has one, its dictionary in NAME.dict.
#
# With ANEGRAD_FUZZ it is the libFuzzer program build/tests/fuzz/fuzz_NAME, and its test is a short
# seeded run. In any other build the test replays the seeds.
set(ANEGRAD_FUZZ_SECONDS 4 CACHE STRING "How long each fuzzer runs as a test")

function(anegrad_add_fuzzer name)
  set(target fuzz_${name})
  set(seeds "${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name}")
  add_executable(${target} ${ARGN})
  anegrad_target_defaults(${target})
  target_link_libraries(${target} PRIVATE anegrad_test_support)
  if(ANEGRAD_FUZZ)
    set(corpus "${CMAKE_CURRENT_BINARY_DIR}/corpus/${name}")
    set(flags -seed=1 -max_total_time=${ANEGRAD_FUZZ_SECONDS} -timeout=20 -verbosity=0 -print_final_stats=1)
    if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${name}.dict")
      list(APPEND flags "-dict=${CMAKE_CURRENT_SOURCE_DIR}/${name}.dict")
    endif()
    file(MAKE_DIRECTORY "${corpus}")
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    add_test(NAME ${target} COMMAND ${target} ${flags} "${corpus}" "${seeds}")
  else()
    target_sources(${target} PRIVATE replay.c)
    add_test(NAME ${target} COMMAND ${target} "${seeds}")
  endif()
  set_tests_properties(${target} PROPERTIES LABELS fuzz)
endfunction()

anegrad_add_fuzzer(safetensors fuzz_safetensors.c)
anegrad_add_fuzzer(config fuzz_config.c)
anegrad_add_fuzzer(blob fuzz_blob.c)
anegrad_add_fuzzer(tokenizer fuzz_tokenizer.c)
anegrad_add_fuzzer(chat_template fuzz_chat_template.c)
anegrad_add_fuzzer(jsonl fuzz_dataset.c ../unit/text/fixtures.c)
target_compile_definitions(fuzz_jsonl PRIVATE FILE_NAME="input.jsonl" HAS_TOKENIZER=1)
anegrad_add_fuzzer(token_file fuzz_dataset.c ../unit/text/fixtures.c)
target_compile_definitions(fuzz_token_file PRIVATE FILE_NAME="input.bin" HAS_TOKENIZER=0)
anegrad_add_fuzzer(mil fuzz_mil.c)
