anegrad_add_test(encoding test_encoding.c)
anegrad_add_test(json test_json.c)
anegrad_add_test(safetensors test_safetensors.c)
anegrad_add_test(queue test_queue.c)
