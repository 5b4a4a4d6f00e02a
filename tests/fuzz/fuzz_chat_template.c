/* A template ends, within its budget, with an error or with text. If it gives text, then looking for the
 * replies in it ends too, with examples that cover their ids. */
#include "fuzz.h"

#include "text/tokenizer/chat_render.h"

#include <stdlib.h>

enum { BUDGET = 1 << 17 };

static const char variables[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \" a\\n\u00E9\u3000\"},"
    "{\"role\": \"assistant\", \"reasoning_content\": \"r\", \"tool_calls\": [{\"function\":"
    "{\"name\": \"f\", \"arguments\": \"{\\\"k\\\": [1.5, null]}\"}}]}, {\"role\": \"tool\", \"content\": "
    "\"t\"},"
    "{\"role\": \"assistant\", \"content\": \"<think>b</think>c\"}, {\"role\": \"user\", \"content\": \"\"},"
    "{\"role\": \"assistant\", \"content\": \"d\"}]}";

static const char tokenizer_json[] =
    "{\"added_tokens\": [{\"content\": \"</s>\", \"rstrip\": true, \"special\": true}, {\"content\": "
    "\"<s>\"}],"
    "\"pre_tokenizer\": {\"type\": \"Metaspace\", \"replacement\": \"\u2581\", \"split\": false},"
    "\"model\": {\"vocab\": {\"?\": 0, \"a\": 1, \"aa\": 2}, \"merges\": [\"a a\"], \"unk_token\": \"?\"}}";

static bool renders(const char *source, const cJSON *globals) {
    ag__template template = {0};
    ag__jinja jinja       = {.budget = BUDGET};
    bool      is_rendered = ag__template_parse(ag__span_of(source), &template) == AG_OK &&
                       ag__template_render(&template, &jinja, ag__value_from_json(&jinja, globals)) == AG_OK;
    if (jinja.out.length > BUDGET || jinja.depth != 0) abort();
    ag__jinja_free(&jinja);
    ag__arena_free(&template.arena);
    return is_rendered;
}

static void find_replies(const char *source, const cJSON *messages) {
    ag_tokenizer *tokenizer;
    if (ag__tokenizer_from_json("fuzz", strdup(tokenizer_json), &tokenizer) != AG_OK) abort();
    tokenizer->chat            = (ag__chat){.path = "fuzz", .source = source};
    ag__encoder       encoder  = {.tokenizer = tokenizer};
    ag__chat_examples examples = {0};
    if (ag__chat_load(tokenizer, "fuzz") != AG_OK) abort();
    if (ag__chat_encode(&encoder, &(ag__conversation){.messages = messages, .has_fixed_date = true},
                        &examples) == AG_OK &&
        examples.ends.items[examples.ends.count - 1] != examples.ids.count)
        abort();
    ag__chat_examples_free(&examples);
    ag__encoder_free(&encoder);
    ag_tokenizer_destroy(tokenizer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    cJSON *globals = cJSON_Parse(variables);
    char  *source  = strndup(size ? (const char *)data : "", size);
    if (globals && source && renders(source, globals)) find_replies(source, globals->child);
    free(source);
    cJSON_Delete(globals);
    return 0;
}
