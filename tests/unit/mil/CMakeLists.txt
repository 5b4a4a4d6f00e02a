anegrad_add_test(mil_syntax test_syntax.c)
