# Raw kernels.
target_sources(anegrad_objects PRIVATE
  raw.c
  raw_files.c
)
