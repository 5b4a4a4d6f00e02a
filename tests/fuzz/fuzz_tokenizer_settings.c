/* Settings are refused, or give a tokenizer whose saved tokenizer.json has the same tokens by itself. */
#include "fuzz.h"

#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

static const char tokenizer_json[] =
    "{\"added_tokens\": [{\"content\": \"</s>\", \"special\": true}],"
    "\"normalizer\": {\"type\": \"Prepend\", \"prepend\": \"\u2581\"},"
    "\"model\": {\"vocab\": {\"?\": 0, \"a\": 1, \"aa\": 2}, \"merges\": [\"a a\"], \"unk_token\": \"?\"}}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[]   = {"tokenizer_config.json", "special_tokens_map.json",
                                          "added_tokens.json"};
    ag_tokenizer            *tokenizer = calloc(1, sizeof *tokenizer), *alone, *old;
    if (!tokenizer) return 0;
    ag_status status = ag__tokenizer_keep_file(tokenizer, "tokenizer.json", "fuzz", strdup(tokenizer_json));
    ag__span  rest   = {size ? (const char *)data : "", size};
    for (size_t i = 0; i < AG__COUNT(names) && rest.length > 0 && status == AG_OK;
         i++) { /* one on each line */
        size_t end = ag__min(ag__span_find(rest, 0, ag__span_of("\n")), rest.length);
        status     = ag__tokenizer_keep_file(tokenizer, names[i], "fuzz", strndup(rest.data, end));
        rest       = ag__span_from(rest, ag__min(end + 1, rest.length));
    }
    if (ag__tokenizer_build(status, tokenizer, "fuzz", false, &tokenizer) != AG_OK) return 0;
    if (ag__tokenizer_from_json("saved", strdup(ag__tokenizer_file(tokenizer, "tokenizer.json")->text),
                                &alone) != AG_OK ||
        ag__tokenizer_fingerprint(alone) != ag__tokenizer_fingerprint(tokenizer))
        abort();
    if (ag__tokenizer_load_v1(tokenizer, &old) == AG_OK) ag_tokenizer_destroy(old);
    ag_tokenizer_destroy(alone);
    ag_tokenizer_destroy(tokenizer);
    return 0;
}
