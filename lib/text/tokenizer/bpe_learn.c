/* Each pair knows where it has stood, so a merge touches only those places. */
#include "text/tokenizer/bpe_learn.h"

#include <stdlib.h>

typedef struct symbol {
    int32_t id, previous, next; /* within its word; -1 at the ends */
    int32_t word;
} symbol;

typedef struct pair {
    int32_t  left, right;
    uint64_t count;
    ag__ids  places; /* of its left symbol; some may since have changed */
} pair;

typedef struct learner {
    const ag__dictionary *words;
    AG__LIST(symbol) symbols;
    AG__LIST(pair) pairs;
    ag__table pair_numbers; /* from a pair's ids to its index plus one */
    ag__heap  queue;        /* by falling count, as it was when the pair was queued */
    size_t    n_queued;
} learner;

static pair *find_pair(learner *l, int32_t left, int32_t right) {
    uint64_t *number = ag__table_insert(&l->pair_numbers, ag__pair_key(left, right));
    if (!number) return NULL;
    if (*number == 0) {
        pair *added = AG__PUSH(&l->pairs);
        if (!added) return NULL;
        *added  = (pair){.left = left, .right = right};
        *number = l->pairs.count;
    }
    return &l->pairs.items[*number - 1];
}

/* Counts the pair that starts at `place`, if there is one, in or out. */
static ag_status count_pair(learner *l, int32_t place, bool is_in) {
    const symbol *symbols = l->symbols.items;
    if (place < 0 || symbols[place].next < 0) return AG_OK;
    pair *found = find_pair(l, symbols[place].id, symbols[symbols[place].next].id);
    if (!found) return AG__NO_MEMORY();
    uint64_t weight = l->words->entries.items[symbols[place].word].value;
    found->count += is_in ? weight : 0 - weight;
    return is_in ? ag__ids_append(&found->places, &place, 1) : AG_OK;
}

static ag_status spell_words(learner *l) {
    for (size_t word = 0; word < l->words->entries.count; word++) {
        ag__span text = l->words->entries.items[word].text;
        for (size_t i = 0; i < text.length; i++) {
            int32_t place = (int32_t)l->symbols.count;
            symbol *added = AG__PUSH(&l->symbols);
            if (!added) return AG__NO_MEMORY();
            *added = (symbol){(unsigned char)text.data[i], i > 0 ? place - 1 : -1,
                              i + 1 < text.length ? place + 1 : -1, (int32_t)word};
            AG__TRY(count_pair(l, added->previous, true));
        }
    }
    return AG_OK;
}

static ag_status enqueue(learner *l, const pair *candidate) {
    if (candidate->count < 2) return AG_OK;
    bool ok = ag__heap_push(&l->queue, ~candidate->count, ag__pair_key(candidate->left, candidate->right));
    return ok ? AG_OK : AG__NO_MEMORY();
}

/* Counts only fall once a pair is queued, so one whose count is still true is the commonest. */
static ag_status pop_commonest(learner *l, pair **commonest) {
    for (; l->n_queued < l->pairs.count; l->n_queued++)
        AG__TRY(enqueue(l, &l->pairs.items[l->n_queued]));
    while (l->queue.count > 0) {
        ag__heap_item item = ag__heap_pop(&l->queue);
        *commonest         = find_pair(l, (int32_t)(item.value >> 32), (int32_t)(uint32_t)item.value);
        if (!*commonest) return AG__NO_MEMORY();
        if ((*commonest)->count == ~item.key) return AG_OK;
        AG__TRY(enqueue(l, *commonest));
    }
    *commonest = NULL;
    return AG_OK;
}

static ag_status merge_places(learner *l, const pair *merged, int32_t id) {
    symbol *symbols = l->symbols.items;
    for (size_t i = 0; i < merged->places.count; i++) {
        int32_t place = merged->places.items[i], right = symbols[place].next;
        if (symbols[place].id != merged->left || right < 0 || symbols[right].id != merged->right) continue;
        AG__TRY(count_pair(l, symbols[place].previous, false));
        AG__TRY(count_pair(l, place, false));
        AG__TRY(count_pair(l, right, false));
        symbols[place].id   = id;
        symbols[place].next = symbols[right].next;
        symbols[right].id   = AG__NO_TOKEN;
        if (symbols[place].next >= 0) symbols[symbols[place].next].previous = place;
        AG__TRY(count_pair(l, symbols[place].previous, true));
        AG__TRY(count_pair(l, place, true));
    }
    return AG_OK;
}

static ag_status add_token(ag__learned_bpe *learned, const pair *merged, int32_t *id) {
    ag__string bytes = {0};
    ag__span_append(&bytes, learned->tokens.entries.items[merged->left].text);
    ag__span_append(&bytes, learned->tokens.entries.items[merged->right].text);
    const ag__entry *token =
        bytes.failed ? NULL : ag__dictionary_insert(&learned->tokens, ag__span_of_string(&bytes));
    free(bytes.data);
    if (!token) return AG__NO_MEMORY();
    *id = (int32_t)(token - learned->tokens.entries.items);
    return ag__ids_append(&learned->merges, (int32_t[]){merged->left, merged->right}, 2);
}

static ag_status learn(learner *l, size_t n_tokens, ag__learned_bpe *learned) {
    for (int byte = 0; byte < 256; byte++)
        if (!ag__dictionary_insert(&learned->tokens, (ag__span){&(char){(char)byte}, 1}))
            return AG__NO_MEMORY();
    AG__TRY(spell_words(l));
    while (learned->tokens.entries.count < n_tokens) {
        pair   *commonest;
        int32_t id;
        AG__TRY(pop_commonest(l, &commonest));
        if (!commonest) break;
        AG__TRY(add_token(learned, commonest, &id));
        pair merged       = *commonest; /* the list of pairs moves as it grows */
        commonest->places = (ag__ids){0};
        ag_status status  = merge_places(l, &merged, id);
        free(merged.places.items);
        AG__TRY(status);
    }
    return AG_OK;
}

ag_status ag__bpe_learn(const ag__dictionary *words, size_t n_tokens, ag__learned_bpe *learned) {
    learner   l      = {.words = words};
    ag_status status = learn(&l, n_tokens, learned);
    for (size_t i = 0; i < l.pairs.count; i++)
        free(l.pairs.items[i].places.items);
    free(l.pairs.items);
    free(l.symbols.items);
    free(l.queue.items);
    ag__table_free(&l.pair_numbers);
    return status;
}
