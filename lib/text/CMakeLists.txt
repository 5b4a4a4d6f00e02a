target_sources(anegrad_objects PRIVATE
  answer.c
  evaluate.c
  span.c
)
add_subdirectory(data)
add_subdirectory(generate)
add_subdirectory(jinja)
add_subdirectory(tokenizer)
