/* What tokenizer_config.json and its older companions add to a tokenizer.json.
 *
 * transformers reads tokens and options from them that change the ids. Here they are merged into the tree of
 * tokenizer.json before it is read, so a saved tokenizer.json gives the same ids with or without them. */
#ifndef AG_TEXT_SETTINGS_H
#define AG_TEXT_SETTINGS_H

#include "text/tokenizer/tokenizer.h"

/* Each tree is NULL where the folder has no such file. */
typedef struct ag__tokenizer_settings {
    cJSON      *config;       /* tokenizer_config.json */
    cJSON      *token_map;    /* special_tokens_map.json */
    cJSON      *added_tokens; /* added_tokens.json */
    const char *config_path, *token_map_path, *added_tokens_path;
    bool        changed_config, changed_tokenizer; /* so that the kept texts need writing again */
} ag__tokenizer_settings;

/* Sets the tokenizer's role tokens and named tokens. */
ag_status ag__settings_name_tokens(const ag__tokenizer_settings *settings, ag_tokenizer *tokenizer);
/* Merges the tokens and options into `root`. The tokens have been named. */
ag_status ag__settings_merge(ag__tokenizer_settings *settings, ag_tokenizer *tokenizer, cJSON *root);

/* The template of that name in tokenizer_config.json, or NULL. One that stands alone is "default". */
const char *ag__settings_template(const cJSON *config, const char *name);
/* Whether the config names this class of transformers, with or without "Fast" after it. */
bool ag__settings_have_class(const cJSON *config, const char *name);

#endif
