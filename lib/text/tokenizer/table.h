/* Hash tables: from a number to a number, and from text to its place in a list. Zeroed is empty. */
#ifndef AG_TEXT_TABLE_H
#define AG_TEXT_TABLE_H

#include "base/memory.h"
#include "text/span.h"

typedef struct ag__table {
    struct ag__slot {
        uint64_t key_plus_one, value; /* 0 marks a free slot, so UINT64_MAX is no key */
    } * slots;
    size_t count, capacity; /* a power of two, at least twice the count */
} ag__table;

static inline uint64_t ag__pair_key(int32_t left, int32_t right) {
    return (uint64_t)left << 32 | (uint32_t)right;
}

static inline struct ag__slot *ag__table_slot(const ag__table *table, uint64_t key) {
    size_t at = (size_t)((key ^ key >> 29) * 0x9e3779b97f4a7c15u >> 32);
    for (;; at++) {
        struct ag__slot *slot = &table->slots[at & (table->capacity - 1)];
        if (slot->key_plus_one == key + 1 || slot->key_plus_one == 0) return slot;
    }
}

/* The key's value, or NULL. */
static inline const uint64_t *ag__table_find(const ag__table *table, uint64_t key) {
    if (table->count == 0) return NULL;
    const struct ag__slot *slot = ag__table_slot(table, key);
    return slot->key_plus_one ? &slot->value : NULL;
}

/* The key's value, which is 0 if the key is new. NULL when memory runs out. Other values may move. */
uint64_t *ag__table_insert(ag__table *table, uint64_t key);
void      ag__table_free(ag__table *table);

typedef struct ag__entry {
    ag__span text;
    uint64_t value;
} ag__entry;

typedef struct ag__dictionary {
    AG__LIST(ag__entry) entries; /* in the order of insertion */
    ag__table by_hash;
    ag__arena arena;
} ag__dictionary;

ag__entry *ag__dictionary_find(const ag__dictionary *dictionary, ag__span text);
/* Like ag__table_insert. The text is copied. */
ag__entry *ag__dictionary_insert(ag__dictionary *dictionary, ag__span text);
void       ag__dictionary_free(ag__dictionary *dictionary);

#endif
