/* Small tokenizers and data sets for the text tests. */
#ifndef TEST_TEXT_FIXTURES_H
#define TEST_TEXT_FIXTURES_H

#include "support/support.h"

#include <anegrad/text.h>

/* The tokenizers below give each byte its own value as its id. */
enum { LO = 256, LOW, SPACE_LOW, END_OF_TEXT, TURN_START, TURN_END, PLAN, PLAN_X, N_TOKENS };

#define PAIR_MERGES "[['l', 'o'], ['lo', 'w'], ['\xC4\xA0', 'low']]"
#define CHATML                                                                                 \
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" \
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

/* In all JSON given to these functions, ' stands for ". */
const char *scratch_json(const char *name, const char *json);

/* Writes <folder>/tokenizer.json, a byte-level BPE, and returns the folder's path. `members` go first in
 * its object, each with a comma after it. */
const char *write_byte_level(const char *folder, const char *members, const char *merges);
/* The same as a chat model's folder, with <|im_end|> as its stop token. */
const char *write_chat_folder(const char *folder, const char *template);

ag_tokenizer *load_tokenizer(const char *path);

#define assert_encodes(tokenizer, text, ...)                        \
    check_encoding(tokenizer, text, (const int32_t[]){__VA_ARGS__}, \
                   sizeof((const int32_t[]){__VA_ARGS__}) / sizeof(int32_t))
void check_encoding(const ag_tokenizer *tokenizer, const char *text, const int32_t *expected, size_t count);

/* Opens one path, and logs to notices(), which starts empty. */
ag_status       open_data(const char *path, ag_dataset_options options, ag_dataset **dataset);
const char     *notices(void);
ag_dataset_info describe(const ag_dataset *dataset);
/* Opens a path with all of it held out, and describes it. */
ag_dataset_info describe_path(const char *path, const ag_tokenizer *tokenizer);

#endif
