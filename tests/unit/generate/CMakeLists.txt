anegrad_add_test(generator test_generator.c)
