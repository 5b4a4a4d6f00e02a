anegrad_add_test(raw test_raw.c)
anegrad_add_allocation_test(raw_memory test_raw_memory.c)
