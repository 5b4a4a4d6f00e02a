target_sources(anegrad_objects PRIVATE
  bench.c
  doctor.c
  node_check.c
  node_cost.c
  node_numbers.c
  node_ops.c
  node_rules.c
)
