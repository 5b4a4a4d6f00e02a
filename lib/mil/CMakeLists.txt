# MIL text.
target_sources(anegrad_objects PRIVATE
  blob.c
  check.c
  check_ops.c
  emit.c
  import.c
  import_ops.c
  lexer.c
  parse.c
  print.c
  signature.c
  tree.c
)
