#include "text/tokenizer/bpe.h"

#include <stdlib.h>

/* A word is a doubly linked list. A symbol that has merged into its left neighbour has no token. */
struct ag__symbol {
    int32_t id, previous, next; /* -1 at the ends */
};

ag_status ag__ids_append(ag__ids *ids, const int32_t *items, size_t count) {
    if (count == 0) return AG_OK;
    if (!ag__grow(&ids->items, &ids->capacity, ids->count + count, sizeof *items)) return AG__NO_MEMORY();
    memcpy(ids->items + ids->count, items, count * sizeof *items);
    ids->count += count;
    return AG_OK;
}

/* The 68 bytes that Latin-1 does not print take the characters from U+0100 on, in order. */
static int32_t byte_character(unsigned char byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

void ag__byte_level_spell(ag__string *spelling, ag__span bytes) {
    for (size_t i = 0; i < bytes.length; i++)
        ag__append_character(spelling, byte_character((unsigned char)bytes.data[i]));
}

void ag__byte_level_read(ag__string *bytes, ag__span spelling) {
    size_t length_before = bytes->length;
    for (size_t at = 0; at < spelling.length;) {
        int32_t       c    = ag__span_next(spelling, &at);
        unsigned char byte = (unsigned char)(c <= 0x120 ? c : c == 0x143 ? 0xAD : c - 0x121 + 0x7F);
        if (byte_character(byte) != c) {
            bytes->length = length_before;
            ag__span_append(bytes, spelling);
            return;
        }
        ag__string_append(bytes, &byte, 1);
    }
}

int32_t ag__bpe_find(const ag__bpe *bpe, ag__span spelling) {
    const ag__entry *entry = ag__dictionary_find(&bpe->vocabulary, spelling);
    return entry ? (int32_t)entry->value : AG__NO_TOKEN;
}

static bool has_fallback(const ag__bpe *bpe, ag__span character) {
    for (size_t i = 0; i < character.length; i++)
        if (bpe->byte_ids[(unsigned char)character.data[i]] == AG__NO_TOKEN) return false;
    return true;
}

/* One symbol for each byte or character; `symbols` has room for one a byte. With no unknown token, what
 * the vocabulary lacks is left out, as the tokenizers package does. */
static int32_t split_symbols(const ag__bpe *bpe, ag__span word, struct ag__symbol *symbols) {
    int32_t count        = 0;
    bool    owes_unknown = false;
    for (size_t at = 0; at < word.length;) {
        size_t start = at;
        if (bpe->is_byte_level)
            at++;
        else
            ag__span_next(word, &at);
        ag__span character = ag__span_slice(word, start, at);
        int32_t  id        = bpe->is_byte_level ? bpe->byte_ids[(unsigned char)word.data[start]]
                                                : ag__bpe_find(bpe, character);
        if (id == AG__NO_TOKEN && has_fallback(bpe, character)) {
            for (size_t i = start; i < at; i++)
                symbols[count++].id = bpe->byte_ids[(unsigned char)word.data[i]];
            continue;
        }
        if (owes_unknown && (id != AG__NO_TOKEN || !bpe->fuses_unknown))
            symbols[count++].id = bpe->unknown_id;
        if (id != AG__NO_TOKEN) symbols[count++].id = id;
        owes_unknown = id == AG__NO_TOKEN && bpe->unknown_id != AG__NO_TOKEN;
    }
    if (owes_unknown) symbols[count++].id = bpe->unknown_id;
    return count;
}

static const uint64_t *merge_at(const ag__bpe *bpe, const struct ag__symbol *symbols, int32_t left) {
    if (left < 0 || symbols[left].id == AG__NO_TOKEN || symbols[left].next < 0) return NULL;
    return ag__table_find(&bpe->merges, ag__pair_key(symbols[left].id, symbols[symbols[left].next].id));
}

static bool offer_merge(const ag__bpe *bpe, ag__bpe_scratch *scratch, int32_t left) {
    const uint64_t *merge = merge_at(bpe, scratch->symbols.items, left);
    return !merge || ag__heap_push(&scratch->queue, *merge, (uint64_t)left);
}

/* Applies merges, the lowest rank first and then the leftmost. */
static bool merge_symbols(const ag__bpe *bpe, ag__bpe_scratch *scratch, int32_t count) {
    struct ag__symbol *symbols = scratch->symbols.items;
    scratch->queue.count       = 0;
    for (int32_t i = 0; i < count; i++) {
        symbols[i].previous = i - 1;
        symbols[i].next     = i + 1 < count ? i + 1 : -1;
        if (!offer_merge(bpe, scratch, i - 1)) return false;
    }
    while (scratch->queue.count > 0) {
        ag__heap_item   offer = ag__heap_pop(&scratch->queue);
        int32_t         left  = (int32_t)offer.value;
        const uint64_t *merge = merge_at(bpe, symbols, left);
        if (!merge || (uint32_t)*merge != (uint32_t)offer.key) continue; /* overtaken by a neighbour's */
        struct ag__symbol *right = &symbols[symbols[left].next];
        symbols[left].id         = (int32_t)(uint32_t)*merge;
        symbols[left].next       = right->next;
        right->id                = AG__NO_TOKEN;
        if (right->next >= 0) symbols[right->next].previous = left;
        if (!offer_merge(bpe, scratch, symbols[left].previous) || !offer_merge(bpe, scratch, left))
            return false;
    }
    return true;
}

static int32_t whole_word(const ag__bpe *bpe, ag__span word, ag__string *spelling) {
    if (!bpe->is_byte_level) return ag__bpe_find(bpe, word);
    spelling->length = 0;
    ag__byte_level_spell(spelling, word);
    return ag__bpe_find(bpe, ag__span_of_string(spelling));
}

ag_status ag__bpe_encode(const ag__bpe *bpe, ag__span word, ag__bpe_scratch *scratch, ag__ids *ids) {
    if (word.length > INT32_MAX)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "a word is longer than the limit of 2 GB");
    int32_t whole = bpe->prefers_whole_words ? whole_word(bpe, word, &scratch->spelling) : AG__NO_TOKEN;
    if (scratch->spelling.failed) return AG__NO_MEMORY();
    if (whole != AG__NO_TOKEN) return ag__ids_append(ids, &whole, 1);

    if (!ag__grow(&scratch->symbols.items, &scratch->symbols.capacity, word.length,
                  sizeof(struct ag__symbol)))
        return AG__NO_MEMORY();
    const struct ag__symbol *symbols = scratch->symbols.items;
    int32_t                  count   = split_symbols(bpe, word, scratch->symbols.items);
    if (!merge_symbols(bpe, scratch, count)) return AG__NO_MEMORY();
    for (int32_t at = count > 0 ? 0 : -1; at >= 0; at = symbols[at].next)
        AG__TRY(ag__ids_append(ids, &symbols[at].id, 1));
    return AG_OK;
}

void ag__bpe_scratch_free(ag__bpe_scratch *scratch) {
    free(scratch->symbols.items);
    free(scratch->queue.items);
    free(scratch->spelling.data);
}
