anegrad_add_test(generator test_generator.c)
anegrad_add_test(evaluate test_evaluate.c)
