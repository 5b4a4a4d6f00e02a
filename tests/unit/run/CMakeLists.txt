anegrad_add_test(run test_run.c)
anegrad_add_allocation_test(run_memory test_run_memory.c)
