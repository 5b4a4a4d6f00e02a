anegrad_add_test(host test_host.c)
anegrad_add_test(layouts test_layouts.c)
