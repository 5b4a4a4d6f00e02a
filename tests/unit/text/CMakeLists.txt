anegrad_add_test(chat test_chat.c)
anegrad_add_test(tokenizer test_tokenizer.c)
anegrad_add_allocation_test(text_memory test_memory.c)
