anegrad_add_test(inference test_inference.c)
set_tests_properties(inference PROPERTIES LABELS no_tsan)
