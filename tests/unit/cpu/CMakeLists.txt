anegrad_add_test(emulator test_emulator.c)
anegrad_add_test(pool test_pool.c)
anegrad_add_test(fusion test_fusion.c)
target_link_libraries(test_fusion PRIVATE anegrad_test_reference)
