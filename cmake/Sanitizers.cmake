# ANEGRAD_SANITIZE and ANEGRAD_FUZZ instrument every target below this project's folder.
if(ANEGRAD_SANITIZE)
  add_compile_options(-fsanitize=${ANEGRAD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ANEGRAD_SANITIZE})
endif()
if(ANEGRAD_FUZZ)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-fsanitize=fuzzer-no-link>)
endif()
