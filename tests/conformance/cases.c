#include "conformance/cases.h"

#define OP(id, text) .code = AG__OP_##id, .operands = (text)
#define SIZES(...) .sweep = ((const size_t[]){__VA_ARGS__, 0})
#define LAYER_NORM .attrs = {.number = 1e-5, .centered = 1}
#define HEADS(n_heads, n_sequences) .attrs = {.heads = (n_heads), .batch = (n_sequences)}

#define OPTIONS(n_heads, ...) .attrs = {.heads = (n_heads), .batch = 1, __VA_ARGS__}
#define PACKED(n_heads, ...) OPTIONS(n_heads, .has_layout = 1, __VA_ARGS__)

/* Either side of each vector (4, 8, 16), of each tile's width (up to 3 vectors) and of its height. */
static const size_t VECTORS[] = {1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 0};
static const size_t TILES[]   = {1,  2,  4,  5,  6,  7,  8,  9,  12, 13, 15, 16, 17, 23,
                                 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97, 0};
/* Attention takes 32 queries at a time. */
static const size_t SEQUENCES[] = {1, 2, 15, 31, 32, 33, 65, 0};

const op_case CASES[] = {
    {OP(INPUT, "> (3,n)"), .sweep = VECTORS},
    {OP(CONST, "> (3,17)"), .attrs.number = -2.5},
    {OP(CONST, "> []"), .attrs.number = 0.1},

    {OP(COPY, "(2,n)"), .sweep = VECTORS},
    {OP(COPY, "(2,19)!")},
    {OP(ADD, "(2,n) (2,n)"), SIZES(1, 17, 511, 512, 513)},
    {OP(ADD, "[n] []"), SIZES(16385)},
    {OP(ADD, "(3,n) (3,1)"), SIZES(577, 1537)},
    {OP(ADD, "[2,1,3,1,5] [4,1,2,1]")},
    {OP(SUB, "(1,n) (3,n)"), .sweep = VECTORS},
    {OP(SUB, "(3,9)= (3,9)")},
    {OP(MUL, "(3,1) (1,n)"), .sweep = VECTORS},
    {OP(MUL, "(2,19)! (2,19)")},
    {OP(MUL, "[] []")},
    {OP(DIV, "(2,n) (2,n)"), .sweep = VECTORS},
    {OP(DIV, "(2,19) (2,19)!")},
    {OP(POW, "(2,n)+"), .attrs.number = -0.5, .sweep = VECTORS},
    {OP(POW, "(2,19)+"), .attrs.number = 0.5},
    {OP(POW, "(2,19)+"), .attrs.number = 1.75},
    {OP(POW, "(2,19)"), .attrs.number = 0},
    {OP(POW, "(2,19)"), .attrs.number = 1},
    {OP(POW, "(2,19)!"), .attrs.number = 2},
    {OP(POW, "(2,19)"), .attrs.number = 3},
    {OP(POW, "(2,19)"), .attrs.number = 4},
    {OP(POW, "(2,19)"), .attrs.number = -1},
    {OP(EXP, "(2,n)"), .sweep = VECTORS},
    {OP(EXP, "(2,19)!")},
    {OP(SIGMOID, "(2,n)"), .sweep = VECTORS},
    {OP(SIGMOID, "(2,19)!")},
    {OP(TANH, "(9,n)"), .sweep = VECTORS},
    {OP(TANH, "(2,19)!")},
    {OP(SILU, "(2,n)"), .sweep = VECTORS},
    {OP(SILU, "(2,19)!")},
    {OP(SILU_SLOPE, "(4,n)"), .sweep = VECTORS},
    {OP(SILU_SLOPE, "(2,19)!")},
    {OP(GELU, "(4,n)"), .sweep = VECTORS},
    {OP(GELU, "(8,33)*")},
    {OP(GELU, "(2,19)!")},
    {OP(GELU_SLOPE, "(4,n)"), .sweep = VECTORS},
    {OP(GELU_SLOPE, "(8,33)*")},
    {OP(GELU_SLOPE, "(2,19)!")},
    {OP(GELU_TANH, "(4,n)"), .sweep = VECTORS},
    {OP(GELU_TANH, "(8,33)*")},
    {OP(GELU_TANH, "(2,19)!")},
    {OP(GELU_TANH_SLOPE, "(4,n)"), .sweep = VECTORS},
    {OP(GELU_TANH_SLOPE, "(8,33)*")},
    {OP(GELU_TANH_SLOPE, "(2,19)!")},
    {OP(LOG, "(9,n)+"), .sweep = VECTORS},
    {OP(LOG, "(2,19)!")},
    {OP(RELU, "(2,n)"), .sweep = VECTORS},
    {OP(RELU, "(2,19)!")},
    {OP(ROUND_TO_INT8, "(70,n)"), .sweep = VECTORS},
    {OP(ABS, "(2,n)"), .sweep = VECTORS},
    {OP(ABS, "(2,19)!")},
    {OP(MAXIMUM, "(3,n) (3,1)"), .sweep = VECTORS},
    {OP(MAXIMUM, "(18,1)! (1,18)!")},
    {OP(MINIMUM, "(1,n) (3,n)"), .sweep = VECTORS},
    {OP(MINIMUM, "(18,1)! (1,18)!")},
    {OP(CLAMP, "(3,n) (1,n) (3,1)+"), .sweep = VECTORS},
    {OP(CLAMP, "(2,19)! (1,1) (1,1)=")},
    {OP(SELECT, "(3,n) (1,n) (3,1)"), .sweep = VECTORS},
    {OP(SELECT, "(1,9) (3,9) (3,9)=")},
    {OP(SELECT, "(18,1)! (1,18)! (18,18)")},

    {OP(RESHAPE, "(6,10) > [2,3,5,2]")},
    {OP(RESHAPE, "(6,10) > [4,15]")},
    {OP(RESHAPE, "(1,1) > []")},
    {OP(TRANSPOSE, "(17,n)"), .attrs.index = {0, 3, 2, 1}, .sweep = VECTORS},
    {OP(TRANSPOSE, "[2,3,4,5,6]"), .attrs.index = {3, 0, 4, 2, 1}},
    {OP(SLICE, "[2,5,4,19] > [1,2,3,17]"), .attrs.index = {1, 3, 0, 2}},
    {OP(CONCAT, "(2,n) (1,n) (3,n)"), .attrs.axis = 1, SIZES(1, 17)},
    {OP(CONCAT, "(3,n) (3,1)= (3,5)"), .attrs.axis = 3, .sweep = VECTORS},

    {OP(REDUCE_SUM, "(5,n)"), .attrs.axis = 3, .sweep = VECTORS},
    {OP(REDUCE_SUM, "(5,n)"), .attrs.axis = 1, SIZES(3, 17, 255, 256, 257)},
    {OP(REDUCE_SUM, "(n,7)"), .attrs.axis = 1, SIZES(1, 700)},
    {OP(REDUCE_SUM, "(7,n)"), .attrs.axis = 3, SIZES(4099)},
    {OP(REDUCE_SUM, "[2,3,4,5]"), .attrs.axis = 2},
    {OP(REDUCE_MEAN, "(5,n)"), .attrs.axis = 3, .sweep = VECTORS},
    {OP(REDUCE_MEAN, "(5,n)"), .attrs.axis = 1, SIZES(3, 17, 257)},
    {OP(REDUCE_MEAN, "[2,3,4,5]"), .attrs.axis = 2},
    {OP(REDUCE_MAX, "(5,n)"), .attrs.axis = 3, SIZES(1, 17, 257)},
    {OP(REDUCE_MAX, "[2,3,4,5]"), .attrs.axis = 1},
    {OP(SOFTMAX, "(3,n)"), .attrs.axis = 3, .sweep = VECTORS},
    {OP(SOFTMAX, "(3,n)"), .attrs.axis = 1, SIZES(1, 17, 255, 256, 257)},
    {OP(SOFTMAX, "(5,19)*"), .attrs.axis = 3},
    {OP(SOFTMAX, "(5,19)*"), .attrs.axis = 1},
    {OP(SOFTMAX, "[2,3,4,5]"), .attrs.axis = 0},

    {OP(MATMUL, "[2,1,5,n] [3,n,9]"), SIZES(1, 2, 17)},
    {OP(MATMUL, "[2,n,5] [2,n,9]"), .attrs.transpose_x = 1, SIZES(1, 2, 17)},
    {OP(MATMUL, "[5,7] [2,n,7]"), .attrs.transpose_y = 1, SIZES(1, 2, 17)},
    {OP(MATMUL, "[2,7,n] [9,7]"), .attrs = {.transpose_x = 1, .transpose_y = 1}, SIZES(1, 2, 17)},
    {OP(MATMUL, "[5,7]= [7,9]")},
    {OP(MATMUL, "[5,7] [7,9]=")},
    {OP(MATMUL, "[1,1] [1,1]")},
    {OP(CONV, "(7,n) [9,7,1,1]"), SIZES(1, 17)},
    {OP(CONV, "[2,7,3,5] [9,7,1,1]")},

    {OP(LINEAR, "(n,6) (6,5)"), .sweep = TILES},
    {OP(LINEAR, "(9,5) (5,n)"), .sweep = TILES},
    {OP(LINEAR, "(24,n) (n,17)"), .sweep = VECTORS},
    {OP(LINEAR, "(9,n) (n,1)"), .sweep = VECTORS},
    {OP(LINEAR, "(70,n) (n,1)"), SIZES(513)},             /* one token, in several tasks */
    {OP(LINEAR, "(8,n) (n,5)"), SIZES(1280, 1281, 2561)}, /* k goes in parts, in fp32 and in bf16 */
    {OP(LINEAR, "(33,n) (n,2)"), SIZES(1281)},
    {OP(LINEAR, "(3,2) (2,n)"), SIZES(1535, 1536, 1537)}, /* each thread gets its own tokens */
    {OP(LINEAR, "(2,1024) (1024,n)"), SIZES(129)},        /* more than one block of packed columns */
    {OP(LINEAR_DX, "(6,n) (6,5)"), .sweep = TILES},
    {OP(LINEAR_DX, "(n,9) (n,17)"), .sweep = VECTORS},
    {OP(LINEAR_DX, "(n,9) (n,1)"), SIZES(1, 17, 2561)},
    {OP(LINEAR_DW, "(n,6) (9,6)"), .sweep = TILES},
    {OP(LINEAR_DW, "(17,n) (8,n)"), .sweep = VECTORS},
    {OP(LINEAR_DW, "(3,n) (5,n)"), SIZES(1281, 1536, 2561)}, /* at 1536 each thread sums its own tokens */

    {OP(RMS_NORM, "(7,n) (7,1)"), .attrs.number = 1e-5, SIZES(1, 15, 16, 17, 255, 256, 257, 801)},
    {OP(RMS_NORM, "(3n,1) (n,1)"), .attrs.number = 1e-5, .sweep = VECTORS},
    {OP(RMS_NORM, "(96,n)* (32,1)"), .attrs.number = 1e-6, SIZES(65)},
    {OP(RMS_NORM, "(6,5) (3,1)"), .attrs.number = 0},
    {OP(RMS_NORM_DX, "(7,n) (7,1) (7,n)"), .attrs.number = 1e-5, SIZES(1, 15, 16, 17, 255, 256, 257, 801)},
    {OP(RMS_NORM_DX, "(96,n)* (32,1) (96,n)"), .attrs.number = 1e-6, SIZES(1, 65)},
    {OP(RMS_NORM_DX, "(10,5) (5,1) (10,5)"), .attrs.number = 0},
    {OP(RMS_NORM_DX, "(3,5) (1,1) (3,5)"), .attrs.number = 1},
    {OP(RMS_NORM_DGAIN, "(7,n) (7,1) (7,n)"), .attrs.number = 1e-5, SIZES(1, 15, 16, 17, 255, 256, 257, 801)},
    {OP(RMS_NORM_DGAIN, "(96,n)* (32,1) (96,n)"), .attrs.number = 1e-6, SIZES(1, 65)},
    {OP(RMS_NORM_DGAIN, "(9,5) (3,1) (9,5)"), .attrs.number = 0},
    {OP(RMS_NORM_DGAIN, "(3,5)+ (1,1) (3,5)+"), .attrs.number = 1},
    {OP(RMS_NORM, "(6,n) (3,1)"), .attrs = {.number = 1e-5, .gain_offset = 1}, SIZES(1, 17)},
    {OP(RMS_NORM_DX, "(14,17) (7,1) (14,17)"), .attrs = {.number = 1e-5, .gain_offset = 1}},
    {OP(RMS_NORM, "(14,n)+ (7,1)"), LAYER_NORM, SIZES(1, 15, 17, 257)},
    {OP(RMS_NORM, "(n,1) (n,1)"), LAYER_NORM, SIZES(1, 7, 16, 33)},
    {OP(RMS_NORM_DX, "(14,n)+ (7,1) (14,n)"), LAYER_NORM, SIZES(1, 15, 17, 257)},
    {OP(RMS_NORM_DX, "(9,5)* (9,1) (9,5)+"), LAYER_NORM},
    {OP(RMS_NORM_DGAIN, "(14,n)+ (7,1) (14,n)"), LAYER_NORM, SIZES(1, 15, 17, 257)},
    {OP(ROPE, "(21,n) (2,n) (2,n)"), .attrs = {.number = 1, .heads = 3}, SIZES(1, 16, 33)},
    {OP(ROPE, "(12,n) (3,n) (3,n)"), .attrs.number = 1, .sweep = VECTORS},
    {OP(ROPE, "(4n,1) (n,1) (n,1)"), .attrs.number = -1, .sweep = VECTORS},
    {OP(ROPE, "(4,n) (1,n) (1,n)"), .attrs.number = 1, SIZES(577, 1537)},

    {OP(ATTENTION, "(12,2n) (6,2n) (6,2n)"), HEADS(4, 2), .sweep = SEQUENCES},
    {OP(ATTENTION, "(n,9) (n,9) (n,9)"), HEADS(1, 1), SIZES(1, 2, 7, 16, 33, 64)},
    {OP(ATTENTION, "(12,9)= (4,9)+ (4,9)*"), HEADS(3, 1)},
    {OP(ATTENTION_DQ, "(12,2n) (6,2n) (6,2n) (12,2n)"), HEADS(4, 2), .sweep = SEQUENCES},
    {OP(ATTENTION_DQ, "(n,9) (n,9) (n,9) (n,9)"), HEADS(1, 1), SIZES(1, 2, 7, 16, 33, 64)},
    {OP(ATTENTION_DK, "(12,2n) (6,2n) (6,2n) (12,2n)"), HEADS(4, 2), .sweep = SEQUENCES},
    {OP(ATTENTION_DK, "(n,9) (n,9) (n,9) (n,9)"), HEADS(1, 1), SIZES(1, 2, 7, 16, 33, 64)},
    {OP(ATTENTION_DV, "(18,2n) (6,2n) (6,2n) (18,2n)"), HEADS(6, 2), .sweep = SEQUENCES},
    {OP(ATTENTION_DV, "(n,9) (n,9) (n,9) (n,9)"), HEADS(1, 1), SIZES(1, 2, 7, 16, 33, 64)},
    {OP(ATTENTION, "(12,n) (6,n) (6,n)"), OPTIONS(4, .window = 19, .number = 0.7, .soft_cap = 2),
     SIZES(18, 20, 97)},
    {OP(ATTENTION_DQ, "(12,n) (6,n) (6,n) (12,n)"), OPTIONS(4, .window = 19, .number = 0.7, .soft_cap = 2),
     SIZES(97)},
    {OP(ATTENTION_DK, "(12,n) (6,n) (6,n) (12,n)"), OPTIONS(4, .window = 1), SIZES(35)},
    {OP(ATTENTION_DV, "(12,n) (6,n) (6,n) (12,n)"), OPTIONS(4, .window = 40, .soft_cap = 2), SIZES(97)},
    {OP(ATTENTION, "(12,n) (6,n) (6,n) (4,n)p"), PACKED(4, .window = 0), SIZES(1, 31, 33, 150)},
    {OP(ATTENTION, "(12,n) (6,n) (6,n) (4,n)p"), PACKED(4, .window = 9, .soft_cap = 2), SIZES(33, 150)},
    {OP(ATTENTION_DQ, "(12,n) (6,n) (6,n) (12,n) (4,n)p"), PACKED(4, .window = 0), SIZES(1, 31, 33, 150)},
    {OP(ATTENTION_DK, "(12,n) (6,n) (6,n) (12,n) (4,n)p"), PACKED(4, .window = 9, .soft_cap = 2),
     SIZES(33, 150)},
    {OP(ATTENTION_DV, "(12,n) (6,n) (6,n) (12,n) (4,n)p"), PACKED(4, .window = 0), SIZES(33, 150)},
    {OP(CACHED_ATTENTION, "(12,n) (6,n) (6,n) (6,120) (6,120) (4,n)d"), PACKED(4, .capacity = 40),
     .sweep = SEQUENCES, .limit = 33},
    {OP(CACHED_ATTENTION, "(17,n) (17,n) (17,n) (17,24) (17,24) (4,n)d"), PACKED(1, .capacity = 8),
     SIZES(1, 5), .limit = 0},
    {OP(CACHED_ATTENTION, "(17,n) (17,n) (17,n) (17,24) (17,24) (4,n)d"), PACKED(1, .capacity = 8),
     SIZES(1, 5), .limit = 8},
    {OP(CACHED_ATTENTION, "(12,n) (6,n) (6,n) (6,72) (6,72) (4,n)d"),
     PACKED(4, .capacity = 24, .window = 20, .soft_cap = 2), SIZES(1, 5, 81), .limit = 61},
    {OP(ATTENTION_MASK, "(4,n)p > (n,n)"), .attrs.window = 9, SIZES(1, 70)},
    {OP(ATTENTION_MASK, "(4,n)d > (n,72)"), .attrs = {.capacity = 24, .window = 20}, SIZES(1, 35),
     .limit = 61},

    {OP(GATHER, "(5,n) (1,17)i"), .sweep = VECTORS, .limit = 5},
    {OP(GATHER, "(5,9) (1,n)i"), SIZES(1, 15, 16, 33), .limit = 5},
    {OP(SCATTER, "(n,17) (1,17)i > (7,n)"), SIZES(1, 17, 63, 64, 65), .limit = 5},
    {OP(SCATTER, "(65,n) (1,n)i > (600,65)"), SIZES(33), .limit = 600},
    {OP(LOG_SUM_EXP, "(7,n)"), SIZES(1, 15, 16, 17, 511, 512, 513)},
    {OP(LOG_SUM_EXP, "(n,257)*"), SIZES(1, 129)},
    {OP(LOSS, "(7,n) (1,n) (1,n)t"), SIZES(1, 17), .limit = 7},
    {OP(LOSS_DX, "(7,n) (1,n)+ (1,n)t (1,1)"), .sweep = VECTORS, .limit = 7},
    {OP(LOSS_DX, "(130,n) (1,n)+ (1,n)t (1,1)"), SIZES(257), .limit = 130},
    {OP(DEQUANTIZE, "(3,n)"), SIZES(1, 33)},
    {OP(PEAK, "(3,n)"), .sweep = VECTORS},
    {OP(PEAK, "(2,19)!")},
    {OP(LOSS_DX, "(7,n) (1,n)+ (1,n)t (1,n)"), SIZES(2, 33), .limit = 7},
    {OP(GATHER_COLUMNS, "(n,9) (1,17)i"), SIZES(1, 33), .limit = 9},
    {OP(SCATTER_COLUMNS, "(n,17) (1,17)i > (n,9)"), SIZES(1, 33), .limit = 9},
    {OP(CACHE_WRITE, "(17,n) (4,n)d > (17,120)"), .attrs.capacity = 40, SIZES(1, 2, 17), .limit = 0},
    {OP(CACHE_WRITE, "(5,n) (4,n)d > (5,24)"), .attrs.capacity = 8, SIZES(4, 30), .limit = 20},
};
const size_t N_CASES = AG__COUNT(CASES);

const variant VARIANTS[] = {
    {.name = "dense fp32"},
    {"padded bf16", {AG__BF16, AG__BF16, AG__BF16}, .padding = 3},
    {"padded fp16", {AG__F16, AG__F16, AG__F16}, .padding = 1},
    {"padded fp32, with an addend", .padding = 5, .result = ADDED_TO},
    {"slices of mixed types", {AG__BF16, AG__F32, AG__F16}, .operands = SLICED},
    {"transposed views", .operands = TRANSPOSED},
    {"accumulated", .padding = 1, .result = ACCUMULATED},
    {"a constant, with an addend", {AG__F16, AG__BF16, AG__BF16}, .operands = CONSTANT, .result = ADDED_TO},
};
const size_t N_VARIANTS = AG__COUNT(VARIANTS);

/* One rounding in fp32, and in bf16. In bf16 mode any temporary may be rounded once. */
#define FP32 0x1p-24
#define BF16 0x1p-8

tolerance tolerance_of(ag__opcode code, ag__cpu_mode mode) {
    double    stored = mode == AG__CPU_BF16 ? BF16 : 0;
    tolerance t      = {.cancels = true};
    switch (code) {
    case AG__OP_POW: /* up to three roundings */
    case AG__OP_ROPE: t = (tolerance){4 * FP32, .cancels = code == AG__OP_ROPE}; break;
    case AG__OP_EXP: /* a series within 2.5e-7, and its roundings */
    case AG__OP_SIGMOID:
    case AG__OP_LOG:
    case AG__OP_SILU: t = (tolerance){5e-7, .cancels = false}; break;
    case AG__OP_TANH: t = (tolerance){2e-6, .cancels = false}; break;    /* the same, over tanh(0.25) */
    case AG__OP_SOFTMAX: t = (tolerance){2e-5, .cancels = false}; break; /* an exponent near 100 is rounded */
    case AG__OP_SILU_SLOPE: /* a few roundings and a series, or a short sum */
    case AG__OP_GELU:
    case AG__OP_GELU_SLOPE:
    case AG__OP_GELU_TANH:
    case AG__OP_GELU_TANH_SLOPE:
    case AG__OP_RMS_NORM:
    case AG__OP_RMS_NORM_DX:
    case AG__OP_RMS_NORM_DGAIN:
    case AG__OP_SCATTER:
    case AG__OP_SCATTER_COLUMNS:
    case AG__OP_LOG_SUM_EXP:
    case AG__OP_LOSS_DX: t.relative = 2e-6; break;
    case AG__OP_REDUCE_MEAN:
    case AG__OP_REDUCE_SUM: t.relative = 1e-5; break; /* sqrt(4099) roundings, at three deviations */
    case AG__OP_MATMUL:                               /* the same; in bf16 both operands are rounded too */
    case AG__OP_CONV:
    case AG__OP_LINEAR:
    case AG__OP_LINEAR_DX:
    case AG__OP_LINEAR_DW: t.relative = 1e-5 + 3 * stored; break;
    case AG__OP_ATTENTION: /* two or three such matmuls, with an exponential between them */
    case AG__OP_ATTENTION_DQ:
    case AG__OP_ATTENTION_DK:
    case AG__OP_ATTENTION_DV:
    case AG__OP_CACHED_ATTENTION: t.relative = 1e-5 + 12 * stored; break;
    default: t = (tolerance){FP32, .cancels = false}; /* moves, or rounds once */
    }
    t.relative += stored;
    return t;
}
