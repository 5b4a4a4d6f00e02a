target_sources(anegrad_objects PRIVATE
  dtype.c
  error.c
  file.c
  memory.c
  options.c
  string.c
)
