target_sources(anegrad_objects PRIVATE
  blob.c
  check.c
  check_ops.c
  document.c
  emit.c
  import.c
  import_ops.c
  lexer.c
  parse.c
  print.c
  sentinel.c
  signature.c
  tree.c
)
