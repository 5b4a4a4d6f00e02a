# ANEGRAD_SANITIZE and ANEGRAD_FUZZ instrument every target below this project's folder.
if(ANEGRAD_SANITIZE)
  add_compile_options(-fsanitize=${ANEGRAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ANEGRAD_SANITIZE})
endif()
if(ANEGRAD_FUZZ)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-fsanitize=fuzzer-no-link>)
endif()

# The unrolled vector loops take minutes to compile when fully instrumented. They keep AddressSanitizer,
# lose the checks of UBSan that it covers, trap on the rest, and do not guide the fuzzers.
set(ANEGRAD_UNROLLED_FLAGS "")
if(ANEGRAD_SANITIZE MATCHES undefined)
  list(APPEND ANEGRAD_UNROLLED_FLAGS -fno-sanitize=pointer-overflow,null,object-size
       -fsanitize-undefined-trap-on-error)
endif()
if(ANEGRAD_FUZZ)
  list(APPEND ANEGRAD_UNROLLED_FLAGS -fno-sanitize=fuzzer-no-link)
endif()

# The two AVX-512 sets are the slowest of them, so only the better that this processor can run is instrumented.
set(ANEGRAD_UNINSTRUMENTED_ISAS "")
if(ANEGRAD_SANITIZE AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$" AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCSourceRuns)
  check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx512f\"); }" ANEGRAD_HOST_HAS_AVX512)
  check_c_source_runs("int main(void) { return !__builtin_cpu_supports(\"avx512bf16\"); }" ANEGRAD_HOST_HAS_BF16)
  if(NOT ANEGRAD_HOST_HAS_BF16)
    list(APPEND ANEGRAD_UNINSTRUMENTED_ISAS avx512bf16)
  endif()
  if(ANEGRAD_HOST_HAS_BF16 OR NOT ANEGRAD_HOST_HAS_AVX512)
    list(APPEND ANEGRAD_UNINSTRUMENTED_ISAS avx512)
  endif()
endif()
