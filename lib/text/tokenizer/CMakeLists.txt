target_sources(anegrad_objects PRIVATE
  bpe.c
  bpe_learn.c
  chat.c
  chat_encode.c
  chat_examples.c
  chat_render.c
  chat_replies.c
  chat_v1.c
  encoder.c
  nfc.c
  patterns.c
  table.c
  tokenizer.c
  tokenizer_json.c
  tokenizer_steps.c
  tokenizer_train.c
)
