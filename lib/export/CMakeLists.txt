target_sources(anegrad_objects PRIVATE
  export.c
  gguf.c
  gguf_model.c
  gguf_tokenizer.c
  merge.c
  mlx.c
  modelfile.c
  peft.c
  probe.c
  save.c
  weights.c
)
