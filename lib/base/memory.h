/* Sizes, growing arrays, arenas and large blocks. */
#ifndef AG_BASE_MEMORY_H
#define AG_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AG__COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline size_t ag__min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t ag__max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t ag__ceil_div(size_t value, size_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline size_t ag__round_up(size_t value, size_t multiple) {
    return ag__ceil_div(value, multiple) * multiple;
}

/* Saturating arithmetic: an overflow gives SIZE_MAX, which no allocation or limit accepts. */
static inline size_t ag__size_mul(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t ag__size_add(size_t a, size_t b) {
    return a > SIZE_MAX - b ? SIZE_MAX : a + b;
}

/* A growing array. Zeroed is empty; free(list.items) ends it. */
#define AG__LIST(type)   \
    struct {             \
        type  *items;    \
        size_t count;    \
        size_t capacity; \
    }

/* Appends a zeroed item and returns it, or NULL when memory runs out. Earlier items may move. */
#define AG__PUSH(list)                                                                                  \
    (ag__grow(&(list)->items, &(list)->capacity, (list)->count + 1, sizeof(__typeof__(*(list)->items))) \
         ? &(list)->items[(list)->count++]                                                              \
         : NULL)

/* Makes room for `needed` items in the array that `items_pointer` points to, and zeroes the last. */
bool ag__grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_bytes);

/* Small zeroed allocations that never move and are freed together. Zeroed is empty. */
typedef struct ag__arena {
    struct ag__arena_block *newest;
} ag__arena;

void *ag__arena_alloc(ag__arena *arena, size_t count, size_t item_bytes); /* NULL when memory runs out */
char *ag__arena_string(ag__arena *arena, const char *text, size_t length);
void  ag__arena_free(ag__arena *arena);

/* Zeroed, page-aligned memory for tensors, on huge pages where the system has them. It takes up
 * room only once touched. NULL when memory runs out. */
void *ag__pages_alloc(size_t size_bytes);
void  ag__pages_free(void *pages); /* accepts NULL */

#endif
