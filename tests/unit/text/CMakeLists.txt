foreach(name chat dataset generator token_file tokenizer)
  anegrad_add_test(text_${name} test_${name}.c fixtures.c)
endforeach()
anegrad_add_allocation_test(text_memory test_memory.c fixtures.c)
