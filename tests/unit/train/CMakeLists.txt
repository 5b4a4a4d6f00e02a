anegrad_add_test(checkpoint test_checkpoint.c)
