/* An instruction set's matmuls. Each packs its operands in a form of its own, which callers only pass on. */
#ifndef AG_CPU_ISA_MATMUL_H
#define AG_CPU_ISA_MATMUL_H

#include "cpu/prefetch.h"

enum {
    AG__MAX_REGIONS = 12,
    AG__CHUNK_ROWS  = 32 /* the most rows of a transposed left operand in blocks that are packed at once */
};

/* ---- GEMM: C[m][n] = A[m][k] B[k][n] + addend ---- */

/* Packs the steps from first_k to end_k of A[n][k] or B[k][n]. Threads may pack different steps at once, if
 * they part at multiples of 32. */
typedef struct ag__packing {
    void       *to;
    ag__operand from;
    size_t      k, n, n_padded; /* B is widened with zeros to n_padded columns */
    size_t      first_k, end_k;
} ag__packing;

/* A, as a GEMM reads it. Its rows come in panels. */
typedef struct ag__left {
    const char *data;
    size_t      row_bytes, panel_rows, panel_bytes;
    bool        is_panel; /* a panel is [k][rows], and not [rows][k] */
} ag__left;

/* One thread's work at a time. */
typedef struct ag__block {
    ag__left a;
    const ag__packing
               *unpacked; /* in place of `a`, if it is not transposed: rows are packed as they are due */
    const void *b;        /* packed, with n as its n_padded */
    size_t      m, n, k;
    size_t      sweep_cols; /* all rows pass over about this many columns before the next; 0 is all */
    ag__rows    c, addend;  /* the addend may be absent, or be c */
    /* What will be needed next, starting with the next A. None is empty. Each tile prefetches a few rows. */
    const ag__region *ahead;
    size_t            n_ahead;
    /* If set, ahead[0] is this transposed left operand, which is packed as it arrives. Its lines lie so
     * far apart that few of them fit in a cache at once. */
    ag__packing *next;
} ag__block;

struct ag__gemm_isa {
    /* A dense A of this type can be read where it lies, if k is a multiple of `depth` and m of `tile_rows`.
     */
    ag__dtype dtype;
    size_t    depth, tile_rows, tile_cols;
    size_t (*packed_bytes)(size_t k, size_t n); /* of an A with n rows, or a B with n columns */
    ag__left (*pack_left)(const ag__packing *packing);
    void (*pack_right)(const ag__packing *packing);
    void (*multiply)(const ag__block *block);
    double (*spin)(
        size_t n_rounds); /* multiplies in registers, and returns the FLOPs done. Floating point only. */
};

/* ---- The same for a few columns, as dot products. A is not transposed, and is read where it lies. ---- */

/* Memory sets the speed, and a Zen 3 core gets half as much again from several distant streams as from one.
 * So A's rows are cut into equal runs that are read side by side. A band is one row of each run. */
enum { AG__DOT_STREAMS = 8 };

static inline size_t ag__count_bands(size_t m) {
    return ag__ceil_div(m, AG__DOT_STREAMS);
}

typedef struct ag__dots {
    ag__operand a;
    const void *b; /* packed */
    size_t      m, n, k;
    ag__rows    c, addend;
    size_t      first_band, end_band; /* this call's part */
} ag__dots;

struct ag__dots_isa {
    size_t (*packed_bytes)(size_t k, size_t n);
    void (*pack)(void *to, ag__rows b, size_t k, size_t n);
    void (*multiply)(const ag__dots *dots);
};

#endif
