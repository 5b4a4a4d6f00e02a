foreach(name chat dataset generator token_file tokenizer)
  anegrad_add_test(text_${name} test_${name}.c fixtures.c)
endforeach()
