/* Software prefetch. Rows of a tile are too short for the hardware's prefetcher, and a line that
 * another core holds takes longer to get than one from main memory. */
#ifndef AG_CPU_PREFETCH_H
#define AG_CPU_PREFETCH_H

#include "cpu/isa/isa.h"

enum { AG__LINE_BYTES = 64 };

typedef struct ag__region {
    const char *data;
    size_t      pitch_bytes, row_bytes, n_rows;
    bool        is_written;
} ag__region;

/* Of an absent matrix it is empty. */
static inline ag__region ag__region_of(ag__rows rows, size_t n_rows, size_t n_cols, bool is_written) {
    return (ag__region){rows.data, rows.pitch_bytes, n_cols * ag__dtype_bytes(rows.dtype),
                        rows.data ? n_rows : 0, is_written};
}

/* Of an operand's part, counted as the matmul sees it. */
static inline ag__region ag__region_of_operand(const ag__operand *x, size_t n_rows, size_t n_cols) {
    size_t height = x->transposed ? n_cols : n_rows, width = x->transposed ? n_rows : n_cols;
    if (x->format == AG__DENSE) return ag__region_of(x->rows, height, width, false);
    size_t n_values = ag__block_values(x->format), block_bytes = ag__block_bytes(x->format);
    size_t first = x->first_col / n_values, end = ag__ceil_div(x->first_col + width, n_values);
    return (ag__region){x->rows.data + first * block_bytes, x->rows.pitch_bytes, (end - first) * block_bytes,
                        height, false};
}

static inline const char *ag__line_of(const char *byte) {
    return byte - (uintptr_t)byte % AG__LINE_BYTES;
}

static inline void ag__prefetch_to_write(const char *line) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(line)); /* the built-in is a plain prefetch without -mprfchw */
#else
    __builtin_prefetch(line, 1);
#endif
}

static inline void ag__prefetch_row(const ag__region *region, size_t row) {
    const char *line = region->data + row * region->pitch_bytes, *end = line + region->row_bytes;
    line = ag__line_of(line);
    if (region->is_written)
        for (; line < end; line += AG__LINE_BYTES)
            ag__prefetch_to_write(line);
    else
        for (; line < end; line += AG__LINE_BYTES)
            __builtin_prefetch(line);
}

static inline void ag__prefetch_line(const char *line, bool is_written) {
    if (is_written)
        ag__prefetch_to_write(line);
    else
        __builtin_prefetch(line);
}

static inline void ag__prefetch(ag__rows rows, size_t n_rows, size_t n_cols, bool is_written) {
    ag__region region = ag__region_of(rows, n_rows, n_cols, is_written);
    for (size_t row = 0; row < region.n_rows; row++)
        ag__prefetch_row(&region, row);
}

#endif
