#include "base/memory.h"

#include <anegrad/base.h>

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ARENA_BLOCK_BYTES = 16384, PAGE_BYTES = 4096, MAPPED_BYTES = 256 << 10, HUGE_PAGE_BYTES = 2 << 20 };

void ag_free(void *memory) {
    free(memory);
}

bool ag__grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_bytes) {
    char *items;
    memcpy(&items, items_pointer, sizeof items);
    if (needed > *capacity) {
        size_t larger     = ag__max(ag__max(needed, 8), ag__size_mul(*capacity, 2));
        size_t size_bytes = ag__size_mul(larger, item_bytes);
        if (size_bytes > PTRDIFF_MAX) return false;
        items = realloc(items, size_bytes);
        if (!items) return false;
        memcpy(items_pointer, &items, sizeof items);
        *capacity = larger;
    }
    if (needed) memset(items + (needed - 1) * item_bytes, 0, item_bytes);
    return true;
}

/* Zeroed memory. Large blocks are mapped, since malloc keeps those that are freed and touches all of one that
 * it uses again, and then no estimate of memory holds. Small ones stay where leak checkers see them. */
static void *block_alloc(size_t size_bytes) {
    if (size_bytes < MAPPED_BYTES) return calloc(1, size_bytes);
    void *block = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return block == MAP_FAILED ? NULL : block;
}

static void block_free(void *block, size_t size_bytes) {
    if (size_bytes < MAPPED_BYTES)
        free(block);
    else
        munmap(block, size_bytes);
}

struct ag__arena_block {
    struct ag__arena_block *older;
    size_t                  used_bytes, size_bytes;
    max_align_t             data[];
};

void *ag__arena_alloc(ag__arena *arena, size_t count, size_t item_bytes) {
    size_t size_bytes = ag__size_mul(count, item_bytes);
    if (size_bytes > PTRDIFF_MAX / 2) return NULL;
    size_bytes = ag__round_up(size_bytes, _Alignof(max_align_t));

    struct ag__arena_block *block = arena->newest;
    if (!block || block->size_bytes - block->used_bytes < size_bytes) {
        size_t room = ag__max(size_bytes, ARENA_BLOCK_BYTES);
        block       = block_alloc(sizeof *block + room);
        if (!block) return NULL;
        block->older      = arena->newest;
        block->size_bytes = room;
        arena->newest     = block;
    }
    void *memory = (char *)block->data + block->used_bytes;
    block->used_bytes += size_bytes;
    return memory;
}

char *ag__arena_string(ag__arena *arena, const char *text, size_t length) {
    char *copy = ag__arena_alloc(arena, ag__size_add(length, 1), 1);
    if (copy) memcpy(copy, text, length);
    return copy;
}

void ag__arena_free(ag__arena *arena) {
    while (arena->newest) {
        struct ag__arena_block *older = arena->newest->older;
        block_free(arena->newest, sizeof *older + arena->newest->size_bytes);
        arena->newest = older;
    }
}

/* The pages lie inside a larger block. This record of it is kept just before them. */
typedef struct outer_block {
    char  *start;
    size_t size_bytes;
} outer_block;

void *ag__pages_alloc(size_t size_bytes) {
    if (size_bytes > PTRDIFF_MAX / 2) return NULL;
    size_t      alignment = size_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : PAGE_BYTES;
    outer_block block     = {.size_bytes = size_bytes + alignment + sizeof block};
    block.start           = block_alloc(block.size_bytes);
    if (!block.start) return NULL;
    uintptr_t address = (uintptr_t)block.start;
    char     *pages   = block.start + (ag__round_up(address + sizeof block, alignment) - address);
    memcpy(pages - sizeof block, &block, sizeof block);
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE_BYTES) madvise(pages, size_bytes / alignment * alignment, MADV_HUGEPAGE);
#endif
    return pages;
}

void ag__pages_free(void *pages) {
    if (!pages) return;
    outer_block block;
    memcpy(&block, (char *)pages - sizeof block, sizeof block);
    block_free(block.start, block.size_bytes);
}
