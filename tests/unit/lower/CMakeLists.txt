anegrad_add_test(plan test_plan.c)
