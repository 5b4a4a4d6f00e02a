anegrad_add_test(dataset test_dataset.c)
anegrad_add_test(token_file test_token_file.c)
