/* A tokenizer that loads encodes its own file to ids of its vocabulary, and decodes them to UTF-8. */
#include "fuzz.h"

#include "base/encoding.h"
#include "text/tokenizer/tokenizer.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char         *json = strndup((const char *)data, size), *text = NULL;
    ag_tokenizer *tokenizer;
    int32_t      *ids;
    size_t        n_ids, length;
    if (!json || ag__tokenizer_from_json("input", json, &tokenizer) != AG_OK) return 0;
    ag_tokenizer_encode(tokenizer, (const char *)data, size, 1, &ids, &n_ids);
    for (size_t i = 0; i < n_ids; i++)
        if ((size_t)ids[i] >= ag_tokenizer_vocab_size(tokenizer)) abort();
    if (ag_tokenizer_decode(tokenizer, ids, n_ids, &text, &length) != AG_OK) abort();
    if (ag__utf8_valid_length(text, length) != length) abort();
    ag_free(text);
    ag_free(ids);
    ag_tokenizer_destroy(tokenizer);
    return 0;
}
