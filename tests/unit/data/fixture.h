/* Shows a data set as text, so that a test can state its tokens and loss mask in one string. */
#ifndef TEST_DATA_FIXTURE_H
#define TEST_DATA_FIXTURE_H

#include "support/text_fixtures.h"

#include "base/memory.h"
#include "base/string.h"

#include <stdlib.h>
#include <string.h>

enum { SHOWN_SEQ = 256 };

/* A ChatML template that also prints tools, tool calls and the variable `enable_thinking`. */
const ag_tokenizer *chat_tokenizer(void);
/* One with no template, which puts <plan> before a text as its BOS, and has <|endoftext|> as its EOS. */
const ag_tokenizer *bos_tokenizer(void);

/* Windows are joined by " | ". Trained tokens are in [ ], <|im_start|> is <, <|im_end|> is >, the BOS is ^,
 * <|endoftext|> is $, and a line end is /. The text lasts until the next call. */
const char *show_held_out(const ag_dataset *dataset);
const char *show_rejected(const ag_dataset *dataset);
/* One epoch, in a fixed order. */
const char *show_training(const ag_dataset *dataset);

/* Opens a path, with a window of SHOWN_SEQ and all of it held out, and shows it. */
const char *show_path(const char *path, ag_dataset_options options);
/* Opens a path in that way, and expects a failure. */
ag_status refusal(const char *path, ag_dataset_options options);

#define assert_notice(words) \
    (strstr(notices(), words) ? (void)0 : FAIL("no notice has \"%s\": %s", words, notices()))

#endif
