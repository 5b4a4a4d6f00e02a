/* The names and their meanings are llama.cpp's. The patterns are those of the published tokenizers. */
#include "text/tokenizer/gguf_conventions.h"

#include "text/tokenizer/patterns.h"

const ag__gguf_splitter ag__gguf_splitters[] = {
    {{"gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "jais", "trillion", "granite-docling"},
     .steps = {AG__GGUF_WORDS}},
    {{"olmo", "mpt"}, .steps = {AG__GGUF_WORDS}, .is_nfc = true},
    {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"},
     .steps = {AG__GGUF_DIGITS, AG__GGUF_WORDS}},
    {{"qwen2", "deepseek-r1-qwen"}, .steps = {AG__GPT4_PATTERN("")}, .is_nfc = true},
    {{"stablelm2", "megrez", "kormo", "hunyuan", "solar-open"}, .steps = {AG__GPT4_PATTERN("")}},
    {{"qwen35"}, .steps = {AG__MARKED_WORDS_PATTERN}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"},
     .steps          = {AG__GPT4_PATTERN("{1,3}")},
     .ignores_merges = true,
     .adds_bos       = true},
    {{"dbrx", "smaug-bpe", "chatglm-bpe"}, .steps = {AG__GPT4_PATTERN("{1,3}")}},
    {{"gpt-4o", "llama4", "kanana2"}, .steps = {AG__GPT4O_PATTERN}},
    {{"tekken", "pixtral"}, .steps = {AG__TEKKEN_PATTERN}, .ignores_merges = true, .adds_bos = true},
    {{"deepseek-coder"},
     .steps = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+",
               AG__GGUF_DIGITS}},
    {{"falcon"}, .steps = {"[\\p{P}$+<=>^~|`]+", AG__GPT2_PATTERN, "[0-9][0-9][0-9]"}},
    {.names = {NULL}},
};

const char *const ag__gguf_stop_tokens[] = {"<|eot_id|>",    "<|eom_id|>",    "<|im_end|>",      "<|end|>",
                                            "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", NULL};

const char *const ag__gguf_stripping_vocabulary[] = {"<unk>", "<s>",     "<|endoftext|>",
                                                     "</s>",  "<|end|>", NULL};
