#include "text/tokenizer/table.h"

#include "base/random.h"

#include <stdlib.h>

static bool enlarge(ag__table *table) {
    ag__table larger = {.count = table->count, .capacity = ag__max(16, 2 * table->capacity)};
    larger.slots     = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots) return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].key_plus_one)
            *ag__table_slot(&larger, table->slots[i].key_plus_one - 1) = table->slots[i];
    free(table->slots);
    *table = larger;
    return true;
}

uint64_t *ag__table_insert(ag__table *table, uint64_t key) {
    if (2 * (table->count + 1) > table->capacity && !enlarge(table)) return NULL;
    struct ag__slot *slot = ag__table_slot(table, key);
    table->count += slot->key_plus_one == 0;
    slot->key_plus_one = key + 1;
    return &slot->value;
}

void ag__table_free(ag__table *table) {
    free(table->slots);
    *table = (ag__table){0};
}

/* Texts whose hashes collide take consecutive keys. *key ends as the text's own, or the first free one. */
static ag__entry *probe(const ag__dictionary *dictionary, ag__span text, uint64_t *key) {
    *key = ag__hash_bytes(0, text.data, text.length) >> 1;
    for (const uint64_t *index; (index = ag__table_find(&dictionary->by_hash, *key)); ++*key)
        if (ag__span_equal(dictionary->entries.items[*index].text, text))
            return &dictionary->entries.items[*index];
    return NULL;
}

ag__entry *ag__dictionary_find(const ag__dictionary *dictionary, ag__span text) {
    uint64_t key;
    return probe(dictionary, text, &key);
}

ag__entry *ag__dictionary_insert(ag__dictionary *dictionary, ag__span text) {
    uint64_t   key;
    ag__entry *entry = probe(dictionary, text, &key);
    if (entry) return entry;
    const char *copy = ag__arena_string(&dictionary->arena, text.data, text.length);
    entry            = copy ? AG__PUSH(&dictionary->entries) : NULL;
    if (!entry) return NULL;
    entry->text     = (ag__span){copy, text.length};
    uint64_t *index = ag__table_insert(&dictionary->by_hash, key);
    if (!index) return NULL;
    *index = dictionary->entries.count - 1;
    return entry;
}

void ag__dictionary_free(ag__dictionary *dictionary) {
    free(dictionary->entries.items);
    ag__table_free(&dictionary->by_hash);
    ag__arena_free(&dictionary->arena);
    *dictionary = (ag__dictionary){0};
}
