/* One thread's GEMM on whole dense operands. */
#ifndef AG_CPU_GEMM_H
#define AG_CPU_GEMM_H

#include "cpu/isa/matmul.h"

/* The room that an operand with n rows (left) or columns (right) takes once packed. */
static inline size_t ag__gemm_packed_bytes(const ag__gemm_isa *gemm, size_t k, size_t n) {
    return gemm->packed_bytes(k, n);
}

/* A[m][k] where it lies. It has the matmul's element type, and whole k-groups and tiles can be read. */
static inline ag__left ag__gemm_left_in_place(const ag__gemm_isa *gemm, ag__rows a) {
    return (ag__left){a.data, a.pitch_bytes, gemm->tile_rows, gemm->tile_rows * a.pitch_bytes, false};
}

/* `from` is [m][k], or [k][m] if transposed. */
static inline ag__left ag__gemm_pack_left(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed,
                                          size_t m, size_t k) {
    return gemm->pack_left(&(ag__packing){to, {from, .transposed = transposed}, k, m, m, 0, k});
}

/* `from` is [k][n], or [n][k] if transposed. It is widened with zeros to n_padded columns. */
static inline void ag__gemm_pack_right(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed,
                                       size_t k, size_t n, size_t n_padded) {
    gemm->pack_right(&(ag__packing){to, {from, .transposed = transposed}, k, n, n_padded, 0, k});
}

static inline void ag__gemm_block(const ag__gemm_isa *gemm, const ag__block *block) {
    gemm->multiply(block);
}

#endif
