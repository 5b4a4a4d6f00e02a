anegrad_add_test(schedule late_device.c test_schedule.c)
