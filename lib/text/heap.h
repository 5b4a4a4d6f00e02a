/* A binary heap that gives up its smallest key first. Zeroed is empty; free(heap.items) ends it. */
#ifndef AG_TEXT_HEAP_H
#define AG_TEXT_HEAP_H

#include "base/memory.h"

typedef struct ag__heap_item {
    uint64_t key, value; /* equal keys come out by their values */
} ag__heap_item;

typedef AG__LIST(ag__heap_item) ag__heap;

static inline bool ag__heap_before(ag__heap_item a, ag__heap_item b) {
    return a.key != b.key ? a.key < b.key : a.value < b.value;
}

static inline bool ag__heap_push(ag__heap *heap, uint64_t key, uint64_t value) {
    bool is_full = heap->count == heap->capacity;
    if (is_full && !ag__grow(&heap->items, &heap->capacity, heap->count + 1, sizeof *heap->items))
        return false;
    ag__heap_item item = {key, value};
    size_t        at   = heap->count++;
    for (; at > 0 && ag__heap_before(item, heap->items[(at - 1) / 2]); at = (at - 1) / 2)
        heap->items[at] = heap->items[(at - 1) / 2];
    heap->items[at] = item;
    return true;
}

static inline ag__heap_item ag__heap_pop(ag__heap *heap) {
    ag__heap_item first = heap->items[0], last = heap->items[--heap->count];
    size_t        at = 0;
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        if (child + 1 < heap->count && ag__heap_before(heap->items[child + 1], heap->items[child])) child++;
        if (!ag__heap_before(heap->items[child], last)) break;
        heap->items[at] = heap->items[child];
    }
    heap->items[at] = last;
    return first;
}

#endif
