anegrad_add_test(emulator test_emulator.c)
