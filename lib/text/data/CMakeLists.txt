target_sources(anegrad_objects PRIVATE
  corpus.c
  dataset.c
  dataset_read.c
  jsonl.c
  tape.c
  token_file.c
)
