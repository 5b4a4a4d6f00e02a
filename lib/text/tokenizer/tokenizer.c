/* What a loaded tokenizer knows of its tokens, and decoding. */
#include "text/tokenizer/tokenizer.h"

#include "base/random.h"

#include <stdlib.h>

const char *const ag__role_token_keys[AG__N_ROLE_TOKENS] = {"bos_token", "eos_token", "pad_token",
                                                            "unk_token"};

int32_t ag__added_token_id(const ag_tokenizer *tokenizer, const char *content) {
    for (size_t set = 0; set < AG__COUNT(tokenizer->added); set++)
        for (size_t i = 0; i < tokenizer->added[set].tokens.count; i++)
            if (ag__span_is(tokenizer->added[set].tokens.items[i].content, content))
                return tokenizer->added[set].tokens.items[i].id;
    return AG__NO_TOKEN;
}

const ag__added_token *ag__added_token_of(const ag_tokenizer *tokenizer, int32_t id) {
    for (size_t set = 0; set < AG__COUNT(tokenizer->added); set++)
        for (size_t i = 0; i < tokenizer->added[set].tokens.count; i++)
            if (tokenizer->added[set].tokens.items[i].id == id) return &tokenizer->added[set].tokens.items[i];
    return NULL;
}

void ag_tokenizer_destroy(ag_tokenizer *tokenizer) {
    if (!tokenizer) return;
    for (size_t i = 0; i < AG__COUNT(tokenizer->added); i++) {
        free(tokenizer->added[i].tokens.items);
        ag__table_free(&tokenizer->added[i].trie);
    }
    for (size_t i = 0; i < tokenizer->n_patterns; i++)
        pcre2_code_free(tokenizer->patterns[i].code);
    for (size_t i = 0; i < tokenizer->files.count; i++) {
        free(tokenizer->files.items[i].text);
        free(tokenizer->files.items[i].original);
    }
    ag__dictionary_free(&tokenizer->bpe.vocabulary);
    ag__table_free(&tokenizer->bpe.merges);
    ag__arena_free(&tokenizer->chat.template.arena);
    ag__arena_free(&tokenizer->chat.tool_template.arena);
    ag__arena_free(&tokenizer->arena);
    free(tokenizer->named_tokens.items);
    free(tokenizer->files.items);
    free(tokenizer->before.items);
    free(tokenizer->after.items);
    free(tokenizer->stop_ids.items);
    free(tokenizer);
}

size_t ag_tokenizer_vocab_size(const ag_tokenizer *tokenizer) {
    return tokenizer->vocab_size;
}

const int32_t *ag_tokenizer_stop_ids(const ag_tokenizer *tokenizer, size_t *n_ids) {
    *n_ids = tokenizer->stop_ids.count;
    return tokenizer->stop_ids.items;
}

uint64_t ag__tokenizer_fingerprint(const ag_tokenizer *tokenizer) {
    uint64_t hash = 0;
    for (size_t id = 0; id < tokenizer->vocab_size; id++)
        hash = ag__hash_bytes(hash, tokenizer->pieces[id].data, tokenizer->pieces[id].length);
    return hash;
}

ag_status ag_tokenizer_decode(const ag_tokenizer *tokenizer, const int32_t *ids, size_t n_ids, char **text,
                              size_t *length) {
    ag__string bytes = {0}, repaired = {0};
    for (size_t i = 0; i < n_ids; i++)
        ag__span_append(&bytes, ag__token_bytes(tokenizer, ids[i]));
    ag__span whole = ag__span_of_string(&bytes);
    bool     drops = tokenizer->adds_space && whole.length > 0 && whole.data[0] == ' ';
    ag__append_repaired(&repaired, ag__span_slice(whole, drops, whole.length), true);
    repaired.failed |= bytes.failed;
    free(bytes.data);
    if (length) *length = repaired.length;
    return ag__string_finish(&repaired, text);
}
