target_sources(anegrad_objects PRIVATE
  lexer.c
  render.c
  value.c
)
