/* GEMM over packed operands: the layers between the microkernel and the threads. */
#ifndef AG_CPU_GEMM_H
#define AG_CPU_GEMM_H

#include "cpu/prefetch.h"

enum { AG__MAX_REGIONS = 12 };

/* The left operand, as the microkernel reads it. */
typedef struct ag__left {
    const char *data;
    size_t      row_bytes, k_group_bytes;
    size_t      panel_rows, panel_bytes; /* rows come in panels */
} ag__left;

static inline size_t ag__gemm_k_groups(const ag__gemm_isa *gemm, size_t k) {
    return gemm->depth == 2 ? (k + 1) / 2 : k;
}

/* The room that an operand with n rows (left) or columns (right) takes once packed. */
size_t ag__gemm_packed_bytes(const ag__gemm_isa *gemm, size_t k, size_t n);

/* A[m][k] where it lies. It has the matmul's element type, and whole k-groups and tiles can be read. */
ag__left ag__gemm_left_in_place(const ag__gemm_isa *gemm, ag__rows a);
/* `from` is [m][k], or [k][m] if transposed. */
ag__left ag__gemm_pack_left(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t m,
                            size_t k);
ag__left ag__gemm_left_packed(const ag__gemm_isa *gemm, const void *packed, size_t k);
/* `from` is [k][n], or [n][k] if transposed. It is widened with zeros to n_padded columns. */
void ag__gemm_pack_right(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t k,
                         size_t n, size_t n_padded);

/* C[m][n] = A B + addend, on one thread. */
typedef struct ag__block {
    ag__left    a;
    const void *b; /* packed, with n as its n_padded */
    size_t      m, n, k;
    ag__rows    c, addend;
    /* What will be needed next. A few of its rows are prefetched before each tile. */
    const ag__region *ahead;
    size_t            n_ahead;
    /* If set, ahead[0] is the next left operand, transposed, and is packed as it arrives. Its lines lie so
     * far apart that few of them fit in a cache at once. */
    void     *pack_next_into;
    ag__dtype next_dtype;
} ag__block;

void ag__gemm_block(const ag__gemm_isa *gemm, const ag__block *block);

#endif
