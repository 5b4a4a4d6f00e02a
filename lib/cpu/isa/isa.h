/* What an instruction set provides: single-threaded inner loops. They are written once, in the .inc
 * files beside this one, over each set's vec_*.h. Sums are fp32, whatever the element types. */
#ifndef AG_CPU_ISA_H
#define AG_CPU_ISA_H

#include "base/blocks.h"
#include "ir/ir.h"

/* A matrix whose rows are contiguous. */
typedef struct ag__rows {
    char     *data;
    size_t    pitch_bytes;
    ag__dtype dtype;
} ag__rows;

static inline char *ag__element(ag__rows rows, size_t row, size_t col) {
    return rows.data + row * rows.pitch_bytes + col * ag__dtype_bytes(rows.dtype);
}

/* The part from (row, col) on. An absent matrix stays absent. */
static inline ag__rows ag__rows_from(ag__rows rows, size_t row, size_t col) {
    if (rows.data) rows.data = ag__element(rows, row, col);
    return rows;
}

/* A matmul's operand: dense, or in blocks. */
typedef struct ag__operand {
    ag__rows         rows; /* as it is stored. With blocks, `data` is the start of a row */
    bool             transposed;
    ag__block_format format;
    size_t           first_col; /* with blocks, the stored column that it starts at: a multiple of 32 */
} ag__operand;

/* The part from (row, col) on, counted as the matmul sees it. */
static inline ag__operand ag__operand_from(ag__operand x, size_t row, size_t col) {
    size_t stored_row = x.transposed ? col : row, stored_col = x.transposed ? row : col;
    x.rows = ag__rows_from(x.rows, stored_row, x.format == AG__DENSE ? stored_col : 0);
    x.first_col += x.format == AG__DENSE ? 0 : stored_col;
    return x;
}

/* The matmuls are in matmul.h. */
typedef struct ag__gemm_isa ag__gemm_isa;
typedef struct ag__dots_isa ag__dots_isa;

/* ---- Element-wise programs ---- */

enum { AG__REGISTER_BYTES = 1024 };

/* Instruction i leaves its result in register i. An INPUT loads operand x. SiLU and its slope take
 * y = sigmoid(x). */
typedef struct ag__instruction {
    ag__opcode code;
    float      number;
    uint8_t    x, y, z;
    int16_t    stored_in; /* an operand, or -1 */
} ag__instruction;

typedef struct ag__strided {
    ag__rows rows;
    size_t   step_bytes; /* from column to column; it and the pitch may be 0 */
    bool     adds;       /* in place of storing */
} ag__strided;

/* ---- The rest ---- */

enum { AG__NORM_COLS = 256, AG__QUERY_BLOCK = 32 };

/* One group of channels, on at most AG__NORM_COLS tokens. */
typedef struct ag__norm {
    ag__rows     x, dy, addend, out; /* out is y or dx; in the backward pass it may be absent */
    const float *gain;
    float       *dgain; /* gets the partial sum over these tokens; may be NULL */
    size_t       n_rows, n_cols;
    float        epsilon, gain_offset;
    bool         is_centered; /* LayerNorm */
} ag__norm;

/* A key that some of a block's queries do not see. Bit j is set if query j does. */
typedef struct ag__masked_key {
    uint32_t key, seen_by;
} ag__masked_key;

/* One token's query heads that share a key head, on some of the cache's columns. */
typedef struct ag__cached_heads {
    float *vectors; /* [n_heads][head_dim] */
    float *weights; /* [n_heads][n_keys], in rows that are padded to whole blocks of queries */
    size_t n_heads, head_dim, n_keys, weights_pitch;
} ag__cached_heads;

typedef struct ag__adamw {
    float gradient_scale, beta1, beta2, epsilon;
    float decay_factor;    /* 1 - learning rate x decay */
    float step_size;       /* learning rate / (1 - beta1^t) */
    float bias_correction; /* 1 / sqrt(1 - beta2^t) */
} ag__adamw;

typedef struct ag__adamw_arrays {
    float *weights, *first, *second;
} ag__adamw_arrays;

/* The same in 5 bytes a value for bf16 weights, or 4 for fp16: see optimizer.inc. */
typedef struct ag__lean_arrays {
    ag__dtype dtype;
    uint16_t *weights, *moments;
    int8_t   *remainders; /* for bf16: what the weight differs by, in 256ths of its last bit */
    uint32_t  seed;       /* value i is rounded by a hash of seed + i */
} ag__lean_arrays;

typedef struct ag__isa {
    const char         *name;
    const ag__gemm_isa *gemm_f32, *gemm_bf16; /* the second is NULL without a bf16 dot product */
    /* For weights in blocks, with the activations rounded to integers. NULL where that gains nothing. */
    const ag__gemm_isa *gemm_integer[AG__N_BLOCK_FORMATS];
    const ag__dots_isa *dots_f32, *dots_integer; /* for dense weights, and for blocks */
    /* Copies stored rows of a dense or a block matrix into a dense one of any type. */
    void (*unpack)(ag__rows to, const ag__operand *from, size_t n_rows, size_t n_cols);

    void (*convert)(void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype, size_t count);
    void (*transpose)(ag__rows to, ag__rows from, size_t n_rows, size_t n_cols); /* of `from` */
    /* The workspace has AG__REGISTER_BYTES for each instruction. */
    void (*elementwise)(const ag__instruction *code, size_t length, const ag__strided *operands,
                        size_t n_rows, size_t n_cols, void *workspace);

    void (*add)(float *sums, const float *x, size_t count);
    void (*scale)(float *x, float factor, size_t count);
    float (*sum)(const float *x, size_t count);
    double (*sum_squares)(const float *x, size_t count);
    float (*abs_max)(const float *x, size_t count); /* the largest magnitude; NaN counts as infinity */
    void (*softmax)(float *x, size_t count);
    void (*log_sum_exp)(float *out, ag__rows x, size_t n_rows, size_t n_cols); /* of each column */
    /* out[row][col] = exp(x[row][col] - shift[col]) factor[col] */
    void (*scaled_exp)(ag__rows out, ag__rows x, const float *shift, const float *factor, size_t n_rows,
                       size_t n_cols);

    void (*norm)(const ag__norm *norm);
    void (*norm_backward)(const ag__norm *norm);
    /* One head, of 2 x half rows. */
    void (*rope)(ag__rows out, ag__rows x, ag__rows cosine, ag__rows sine, float sign, size_t half,
                 size_t n_cols);

    /* Attention's forms of the two GEMMs. The first takes [k][AG__QUERY_BLOCK] as a packed B. */
    const ag__gemm_isa *strips_f32, *strips_bf16;
    /* weights = vectors keys, and vectors = weights values^T. The cache is [head_dim][n_keys]. */
    void (*cached_scores)(const ag__cached_heads *heads, ag__rows keys);
    void (*cached_sums)(const ag__cached_heads *heads, ag__rows values);
    /* x = exp(x - shift), where the shift is the largest x, but finite. Returns their sum. */
    float (*shifted_exp)(float *x, size_t count, float *shift);
    /* On [n_keys][AG__QUERY_BLOCK] scores. The probabilities replace the scores, and go to `copy` too, in
     * bf16, unless that is the scores. */
    void (*masked_softmax)(float *scores, ag__rows copy, size_t n_keys, const ag__masked_key *masked,
                           size_t n_masked, float scale);
    /* ds = scale p (dp - sum(p dp)), in the same layout or in place of dp, times the slopes unless they are
     * NULL */
    void (*softmax_backward)(ag__rows ds, const float *p, const float *dp, const float *slopes, size_t n_keys,
                             float scale);
    /* x = tanh(scale x). `slopes`, unless NULL, gets 1 - tanh^2. */
    void (*scaled_tanh)(float *x, float *slopes, float scale, size_t count);

    /* `copy`, unless it is absent, is a row that gets the new weights too. */
    void (*adamw)(const ag__adamw *settings, ag__adamw_arrays arrays, const float *gradient, ag__rows copy,
                  size_t count);
    void (*lean_adamw)(const ag__adamw *settings, ag__lean_arrays arrays, const float *gradient,
                       ag__rows copy, size_t count);
    void (*lean_pack)(ag__lean_arrays to, ag__adamw_arrays from, size_t count);
    void (*lean_unpack)(ag__adamw_arrays to, ag__lean_arrays from, size_t count);
} ag__isa;

extern const ag__isa ag__isa_portable, ag__isa_neon, ag__isa_neondot, ag__isa_neonbf16;
extern const ag__isa ag__isa_avx2, ag__isa_avx512, ag__isa_avx512bf16;

/* The sets that this processor has, best first, and then NULL. */
const ag__isa *ag__isa_at(size_t index);

#endif
