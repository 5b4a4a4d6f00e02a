target_sources(anegrad_objects PRIVATE
  bench.c
  doctor.c
)
