anegrad_add_test(ir test_ir.c)
