target_sources(anegrad_objects PRIVATE
  raw.c
  raw_files.c
  raw_sources.c
)
