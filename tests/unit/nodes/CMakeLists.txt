# The first release wrote GeGLU in primitive ops, which gives autodiff and fusion more to do.
set(nodes samples.c fixture.c "${PROJECT_SOURCE_DIR}/tests/fixtures/release-0.1.0/geglu.c")
anegrad_add_test(node_graphs test_graphs.c ${nodes})
anegrad_add_test(node_training test_training.c ${nodes})
anegrad_add_test(node_check test_check.c ${nodes})
anegrad_add_test(node_ops test_ops.c ${nodes})
anegrad_add_test(node_forms test_forms.c ${nodes})
anegrad_add_allocation_test(node_memory test_memory.c ${nodes})
anegrad_add_standin_test(node_standin test_standin.c ${nodes})
