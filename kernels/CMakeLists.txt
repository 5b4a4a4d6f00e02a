target_sources(anegrad_objects PRIVATE
  attention.c
  embedding.c
  ffn.c
  head.c
)
target_include_directories(anegrad_objects PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
