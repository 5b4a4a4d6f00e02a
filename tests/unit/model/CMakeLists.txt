anegrad_add_test(config test_config.c)
anegrad_add_test(draw test_draw.c)
