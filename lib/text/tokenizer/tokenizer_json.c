/* Reads the model and the added tokens of a tokenizer.json, the format of the tokenizers package. */
#include "text/tokenizer/encoder.h"
#include "text/tokenizer/regex.h"
#include "text/tokenizer/tokenizer_steps.h"

#include <stdlib.h>

#define MALFORMED(...) AG__FAIL(AG_ERR_FILE, __VA_ARGS__)

static ag_status check_model(const cJSON *model) {
    const char *type = "BPE", *prefix = "", *suffix = "";
    double      dropout = 0;
    if (!cJSON_IsObject(model)) return MALFORMED("there is no \"model\": this is not a tokenizer.json");
    AG__TRY(ag__json_string(model, "type", &type));
    if (strcmp(type, "BPE") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the model type \"%s\" is not supported: only BPE", type);
    AG__TRY(ag__json_string(model, "continuing_subword_prefix", &prefix));
    AG__TRY(ag__json_string(model, "end_of_word_suffix", &suffix));
    AG__TRY(ag__json_number(model, "dropout", &dropout));
    if (!*prefix && !*suffix && dropout == 0) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "a model with \"%s\" is not supported: only plain BPE",
                    *prefix   ? "continuing_subword_prefix"
                    : *suffix ? "end_of_word_suffix"
                              : "dropout");
}

/* The tree is ours, so its strings are restored in place; each is read once. */
static ag__span take_string(char *string) {
    return (ag__span){string, ag__json_restore_nul(string)};
}

static ag_status read_vocabulary(ag_tokenizer *tokenizer, const cJSON *vocab) {
    const cJSON *item;
    if (!cJSON_IsObject(vocab)) return MALFORMED("\"vocab\" must be an object, as a BPE model's is");
    cJSON_ArrayForEach (item, vocab) {
        size_t id;
        if (!ag__json_as_size(item, &id) || id >= AG__MAX_VOCAB_SIZE)
            return MALFORMED("the id of \"%.80s\" must be a whole number below %d", item->string,
                             AG__MAX_VOCAB_SIZE);
        ag__entry *entry = ag__dictionary_insert(&tokenizer->bpe.vocabulary, take_string(item->string));
        if (!entry) return AG__NO_MEMORY();
        entry->value          = id;
        tokenizer->vocab_size = ag__max(tokenizer->vocab_size, id + 1);
    }
    return AG_OK;
}

/* A merge is written "left right" or ["left", "right"]. */
static bool split_merge(const cJSON *merge, ag__span *left, ag__span *right) {
    if (cJSON_IsString(merge)) {
        ag__span text  = take_string(merge->valuestring);
        size_t   space = ag__span_find(text, 0, ag__span_of(" "));
        if (space == SIZE_MAX) return false;
        *left  = ag__span_slice(text, 0, space);
        *right = ag__span_slice(text, space + 1, text.length);
        return ag__span_find(*right, 0, ag__span_of(" ")) == SIZE_MAX;
    }
    const cJSON *first = cJSON_IsArray(merge) ? merge->child : NULL, *second = first ? first->next : NULL;
    if (!second || second->next || !cJSON_IsString(first) || !cJSON_IsString(second)) return false;
    *left  = take_string(first->valuestring);
    *right = take_string(second->valuestring);
    return true;
}

static ag_status read_merge(ag__bpe *bpe, const cJSON *merge, uint64_t rank, ag__string *joined) {
    ag__span parts[3];
    int32_t  ids[3];
    if (!split_merge(merge, &parts[0], &parts[1]))
        return MALFORMED("merges[%zu] is %s that is not a pair of tokens", (size_t)rank,
                         ag__json_kind(merge));
    joined->length = 0;
    ag__span_append(joined, parts[0]);
    ag__span_append(joined, parts[1]);
    if (joined->failed) return AG__NO_MEMORY();
    parts[2] = ag__span_of_string(joined);
    for (int i = 0; i < 3; i++) {
        ids[i] = ag__bpe_find(bpe, parts[i]);
        if (ids[i] == AG__NO_TOKEN)
            return MALFORMED("merges[%zu] needs the token \"%.*s\", which is not in the vocabulary",
                             (size_t)rank, (int)ag__min(parts[i].length, 80), parts[i].data);
    }
    uint64_t *value = ag__table_insert(&bpe->merges, ag__pair_key(ids[0], ids[1]));
    if (!value) return AG__NO_MEMORY();
    *value = rank << 32 | (uint64_t)ids[2];
    return AG_OK;
}

static ag_status read_merges(ag__bpe *bpe, const cJSON *merges) {
    if (!cJSON_IsArray(merges)) return MALFORMED("\"merges\" must be a list, as a BPE model's is");
    ag__string joined = {0};
    ag_status  status = AG_OK;
    uint64_t   rank   = 0;
    for (const cJSON *merge = merges->child; merge && status == AG_OK; merge = merge->next)
        status = read_merge(bpe, merge, rank++, &joined);
    free(joined.data);
    return status;
}

static ag_status find_byte_tokens(ag__bpe *bpe, bool falls_back) {
    ag__string spelling = {0};
    for (int byte = 0; byte < 256; byte++) {
        spelling.length = 0;
        if (bpe->is_byte_level)
            ag__byte_level_spell(&spelling, (ag__span){&(char){(char)byte}, 1});
        else
            ag__string_printf(&spelling, "<0x%02X>", byte);
        bool is_wanted      = bpe->is_byte_level || falls_back;
        bpe->byte_ids[byte] = is_wanted ? ag__bpe_find(bpe, ag__span_of_string(&spelling)) : AG__NO_TOKEN;
        if (bpe->is_byte_level && falls_back && bpe->byte_ids[byte] == AG__NO_TOKEN && !spelling.failed) {
            free(spelling.data);
            return AG__FAIL(AG_ERR_UNSUPPORTED, "byte_fallback is not supported in a byte-level model");
        }
    }
    free(spelling.data);
    return spelling.failed ? AG__NO_MEMORY() : AG_OK;
}

static ag_status read_model(ag_tokenizer *tokenizer, const cJSON *model) {
    ag__bpe    *bpe        = &tokenizer->bpe;
    const char *unknown    = NULL;
    bool        falls_back = false;
    AG__TRY(ag__json_string(model, "unk_token", &unknown));
    AG__TRY(ag__json_bool(model, "byte_fallback", &falls_back));
    AG__TRY(ag__json_bool(model, "fuse_unk", &bpe->fuses_unknown));
    AG__TRY(ag__json_bool(model, "ignore_merges", &bpe->prefers_whole_words));
    AG__TRY(read_vocabulary(tokenizer, ag__json_get(model, "vocab")));
    AG__TRY(read_merges(bpe, ag__json_get(model, "merges")));
    bpe->unknown_id = unknown ? ag__bpe_find(bpe, ag__span_of(unknown)) : AG__NO_TOKEN;
    if (unknown && bpe->unknown_id == AG__NO_TOKEN && !bpe->is_byte_level && !falls_back)
        return MALFORMED("the unk_token \"%.80s\" is not in the vocabulary", unknown);
    return find_byte_tokens(bpe, falls_back);
}

static ag_status add_to_set(ag__added_set *set, ag__added_token token, ag__span matched) {
    int32_t node = 0;
    for (size_t i = 0; i < matched.length; i++) {
        uint64_t *next = ag__table_insert(&set->trie, ag__pair_key(node, (unsigned char)matched.data[i]));
        if (!next) return AG__NO_MEMORY();
        if (*next == 0) *next = set->trie.count;
        node = (int32_t)*next;
    }
    uint64_t        *index = ag__table_insert(&set->trie, ag__pair_key(node, AG__TRIE_END));
    ag__added_token *slot  = index ? AG__PUSH(&set->tokens) : NULL;
    if (!slot) return AG__NO_MEMORY();
    *slot                                             = token;
    *index                                            = set->tokens.count - 1;
    set->starts_token[(unsigned char)matched.data[0]] = true;
    return AG_OK;
}

/* Could a cut that ag__last_cut allows fall inside the token, or in the space that it takes? A token that is
 * normalized may spell a space as a mark. */
static bool spans_a_cut(const ag_tokenizer *tokenizer, const ag__added_token *token) {
    ag__span text           = token->content;
    bool     follows_letter = false;
    for (size_t at = 0; at < text.length;) {
        if (follows_letter && ag__span_starts_with(ag__span_from(text, at), ag__span_of(AG__SPACE_MARK)))
            return true;
        follows_letter = ag__is_letter(ag__span_next(text, &at));
    }
    return (token->takes_right_space && follows_letter) || ag__last_cut(tokenizer, text, 0) > 0 ||
           (token->is_single_word && ag__is_white_space(ag__span_next(text, &(size_t){0})));
}

/* As in the tokenizers package, a token has the model's id or else the next one, whatever "id" says. */
static ag_status read_added_token(ag_tokenizer *tokenizer, ag__encoder *encoder, const cJSON *item,
                                  ag__dictionary *new_tokens) {
    const char     *content       = "";
    ag__added_token token         = {.is_special = cJSON_IsTrue(ag__json_get(item, "special"))};
    bool            is_normalized = !token.is_special;
    AG__TRY(ag__json_string(item, "content", &content));
    AG__TRY(ag__json_bool(item, "single_word", &token.is_single_word));
    AG__TRY(ag__json_bool(item, "normalized", &is_normalized));
    AG__TRY(ag__json_bool(item, "lstrip", &token.takes_left_space));
    AG__TRY(ag__json_bool(item, "rstrip", &token.takes_right_space));
    if (!*content || strlen(content) > AG__MAX_ADDED_TOKEN_BYTES)
        return MALFORMED("an added token must have a \"content\" of 1 to %d bytes",
                         AG__MAX_ADDED_TOKEN_BYTES);

    char *copy = ag__arena_string(&tokenizer->arena, content, strlen(content));
    if (!copy) return AG__NO_MEMORY();
    token.content = take_string(copy);
    token.id      = ag__bpe_find(&tokenizer->bpe, token.content);
    if (token.id == AG__NO_TOKEN) {
        const ag__entry *entry = ag__dictionary_insert(new_tokens, token.content);
        if (!entry) return AG__NO_MEMORY();
        token.id =
            (int32_t)(tokenizer->bpe.vocabulary.entries.count + (size_t)(entry - new_tokens->entries.items));
    }
    tokenizer->vocab_size = ag__max(tokenizer->vocab_size, (size_t)token.id + 1);
    if (spans_a_cut(tokenizer, &token)) tokenizer->cuts_at_spaces = false;

    ag__span matched = token.content;
    if (is_normalized) AG__TRY(ag__normalize(encoder, &matched, AG__TEXT_STARTS));
    return add_to_set(&tokenizer->added[is_normalized], token, matched);
}

static ag_status read_added_tokens(ag_tokenizer *tokenizer, const cJSON *list) {
    if (list && !cJSON_IsArray(list)) return MALFORMED("\"added_tokens\" must be a list");
    ag__encoder    encoder    = {.tokenizer = tokenizer};
    ag__dictionary new_tokens = {0};
    ag_status      status     = AG_OK;
    for (const cJSON *item = list ? list->child : NULL; item && status == AG_OK; item = item->next)
        status = read_added_token(tokenizer, &encoder, item, &new_tokens);
    ag__dictionary_free(&new_tokens);
    ag__encoder_free(&encoder);
    return status;
}

/* Collects the characters that a token has before a space mark, as the inside of a character class. */
static void note_word_joins(ag__span token, ag__string *joiners, bool *has_letter) {
    ag__span mark = ag__span_of(AG__SPACE_MARK);
    for (size_t at = 0; (at = ag__span_find(token, at, mark)) != SIZE_MAX; at += mark.length) {
        size_t start = at;
        if (at == 0 || ag__span_ends_with(ag__span_slice(token, 0, at), mark)) continue;
        *has_letter |= ag__is_letter(ag__span_previous(token, &start));
        ag__regex_quote(ag__span_slice(token, start, at), joiners);
    }
}

/* A SentencePiece model takes a whole text as one word. Splitting it first, wherever no token can span the
 * gap, gives the same ids in linear time. Gemma's vocabulary has one token that spans a space. */
static ag_status split_between_words(ag_tokenizer *tokenizer) {
    enum { MAX_CLASS_BYTES = 4096 };
    const ag__bpe *bpe = &tokenizer->bpe;
    if (!(tokenizer->marks_spaces || ag__normalizes_spaces(tokenizer)) || tokenizer->n_patterns > 0 ||
        bpe->is_byte_level || bpe->prefers_whole_words ||
        ag__bpe_find(bpe, ag__span_of(AG__SPACE_MARK)) == AG__NO_TOKEN)
        return AG_OK;
    ag__string regex      = {0};
    bool       has_letter = false;
    ag__string_printf(&regex, "(?<![" AG__SPACE_MARK);
    for (size_t i = 0; i < bpe->vocabulary.entries.count && regex.length <= MAX_CLASS_BYTES; i++)
        note_word_joins(bpe->vocabulary.entries.items[i].text, &regex, &has_letter);
    bool is_useful = regex.length <= MAX_CLASS_BYTES;
    ag__string_printf(&regex, "])" AG__SPACE_MARK);
    ag_status status = regex.failed ? AG__NO_MEMORY() : AG_OK;
    if (status == AG_OK && is_useful) {
        tokenizer->cuts_at_spaces = !has_letter;
        status                    = ag__tokenizer_add_pattern(tokenizer, regex.data,
                                                              (ag__pattern){.behavior = AG__SPLIT_MERGED_WITH_NEXT});
    }
    free(regex.data);
    return status;
}

static ag_status set_piece(ag_tokenizer *tokenizer, size_t id, ag__string *bytes) {
    const char *copy =
        bytes->failed ? NULL
                      : ag__arena_string(&tokenizer->arena, ag__span_of_string(bytes).data, bytes->length);
    tokenizer->pieces[id] = (ag__span){copy, bytes->length};
    bytes->length         = 0;
    return copy ? AG_OK : AG__NO_MEMORY();
}

static ag_status make_pieces(ag_tokenizer *tokenizer) {
    const ag__bpe *bpe = &tokenizer->bpe;
    if (tokenizer->vocab_size == 0) return MALFORMED("the vocabulary is empty");
    tokenizer->pieces = ag__arena_alloc(&tokenizer->arena, tokenizer->vocab_size, sizeof *tokenizer->pieces);
    if (!tokenizer->pieces) return AG__NO_MEMORY();
    ag__string bytes  = {0};
    ag_status  status = AG_OK;
    for (size_t i = 0; i < bpe->vocabulary.entries.count && status == AG_OK; i++) {
        const ag__entry *entry = &bpe->vocabulary.entries.items[i];
        if (bpe->is_byte_level)
            ag__byte_level_read(&bytes, entry->text);
        else
            ag__span_replace(&bytes, entry->text, ag__span_of(AG__SPACE_MARK), ag__span_of(" "));
        status = set_piece(tokenizer, entry->value, &bytes);
    }
    for (int byte = 0; byte < 256 && status == AG_OK; byte++) {
        if (bpe->byte_ids[byte] == AG__NO_TOKEN) continue;
        ag__string_append(&bytes, &(char){(char)byte}, 1);
        status = set_piece(tokenizer, (size_t)bpe->byte_ids[byte], &bytes);
    }
    free(bytes.data);
    for (size_t set = 0; set < 2; set++)
        for (size_t i = 0; i < tokenizer->added[set].tokens.count; i++) {
            const ag__added_token *token = &tokenizer->added[set].tokens.items[i];
            if (!tokenizer->pieces[token->id].data) tokenizer->pieces[token->id] = token->content;
        }
    return status;
}

static ag_status read_root(ag_tokenizer *tokenizer, const cJSON *root) {
    const cJSON *model = ag__json_get(root, "model");
    AG__TRY(check_model(model));
    AG__TRY(ag__tokenizer_read_steps(tokenizer, root));
    AG__TRY(read_model(tokenizer, model));
    AG__TRY(split_between_words(tokenizer));
    AG__TRY(read_added_tokens(tokenizer, ag__json_get(root, "added_tokens")));
    AG__TRY(make_pieces(tokenizer));
    return ag__tokenizer_read_post_processor(tokenizer, root);
}

ag_status ag__tokenizer_read(ag_tokenizer *tokenizer, const char *path, cJSON *root) {
    ag_status status = read_root(tokenizer, root);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", path);
}
