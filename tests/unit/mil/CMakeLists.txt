anegrad_add_test(mil_syntax test_syntax.c)
anegrad_add_test(mil_rules test_rules.c)
anegrad_add_test(mil_emit test_emit.c)
anegrad_add_test(mil_rewrite test_rewrite.c)
