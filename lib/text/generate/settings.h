/* A folder's generation_config.json, which the tokenizer keeps because it holds token ids. */
#ifndef AG_TEXT_SETTINGS_H
#define AG_TEXT_SETTINGS_H

#include <anegrad/generate.h>

#include "base/json.h"

#define AG__GENERATION_CONFIG_FILE "generation_config.json"
#define AG__PROMPT_FORMAT_KEY "anegrad_prompt_format" /* our record of what a model was tuned on */

const char *ag__generation_config_text(const ag_tokenizer *tokenizer); /* NULL if there is none */
/* NULL text gives an empty object. *out is freed with cJSON_Delete. */
ag_status ag__generation_config_parse(const char *text, cJSON **out);

/* Fills the options that are 0 from the file of options->tokenizer. */
ag_status ag__sampling_defaults(ag_sampler_options *options);

#endif
