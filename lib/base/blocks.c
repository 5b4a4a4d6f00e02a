#include "base/blocks.h"

#include "base/memory.h"

#include <math.h>
#include <strings.h>

_Static_assert(sizeof(ag__q8_0) == 34 && sizeof(ag__q4_0) == 18 && sizeof(ag__q4_1) == 20 &&
                   sizeof(ag__q5_0) == 22 && sizeof(ag__q5_1) == 24 && sizeof(ag__q4_k) == 144 &&
                   sizeof(ag__q5_k) == 176 && sizeof(ag__q6_k) == 210 && sizeof(ag__affine8) == 36,
               "a block has no padding");

typedef union any_block {
    ag__q8_0    q8_0;
    ag__q4_0    q4_0;
    ag__q4_1    q4_1;
    ag__q5_0    q5_0;
    ag__q5_1    q5_1;
    ag__q4_k    q4_k;
    ag__q5_k    q5_k;
    ag__q6_k    q6_k;
    ag__affine8 affine8;
} any_block;

static const char *const names[AG__N_BLOCK_FORMATS] = {"dense", "q8_0", "q4_0", "q4_1", "q5_0",
                                                       "q5_1",  "q4_k", "q5_k", "q6_k", "affine8"};

size_t ag__stored_bytes(ag__block_format format, ag__dtype dtype, size_t count) {
    if (format == AG__DENSE) return ag__size_mul(count, ag__dtype_bytes(dtype));
    return count == SIZE_MAX ? SIZE_MAX
                             : ag__size_mul(count / ag__block_values(format), ag__block_bytes(format));
}

const char *ag__block_format_name(ag__block_format format) {
    return names[format];
}

ag__block_format ag__block_format_named(const char *name) {
    for (ag__block_format format = AG__Q8_0; format < AG__N_BLOCK_FORMATS; format++)
        if (strcasecmp(name, names[format]) == 0) return format;
    return AG__DENSE;
}

/* ---- To fp32. An fp16 number times these small integers is exact, so a value is rounded once at most. ----
 */

/* The 32 integers of a Q4 or Q5 block. `high` is NULL for Q4. */
static void unpack(uint8_t *restrict q, const uint8_t *restrict nibbles, const uint8_t *restrict high) {
    for (size_t i = 0; i < 16; i++) {
        q[i]      = nibbles[i] & 15;
        q[i + 16] = nibbles[i] >> 4;
    }
    for (size_t i = 0; high && i < 32; i++)
        q[i] |= (uint8_t)((high[i / 8] >> i % 8 & 1) << 4);
}

static void centered(float *restrict to, const uint8_t *restrict q, size_t count, float scale, int zero) {
    for (size_t i = 0; i < count; i++)
        to[i] = scale * (float)(q[i] - zero);
}

static void affine(float *restrict to, const uint8_t *restrict q, float scale, float offset) {
    for (size_t i = 0; i < 32; i++)
        to[i] = scale * (float)q[i] + offset;
}

/* Q4_K, whose `high` is NULL, and Q5_K. */
static void dequantize_k(float *to, uint16_t scale, uint16_t min_scale, const uint8_t *groups,
                         const uint8_t *nibbles, const uint8_t *high) {
    for (size_t g = 0; g < 8; g++) {
        uint8_t q[32];
        for (size_t i = 0; i < 32; i++)
            q[i] = nibbles[32 * (g / 2) + i] >> 4 * (g % 2) & 15;
        for (size_t i = 0; high && i < 32; i++)
            q[i] |= (uint8_t)((high[i] >> g & 1) << 4);
        ag__k_factors factors = ag__k_group(groups, g);
        affine(to + 32 * g, q, ag__f16_to_float(scale) * (float)factors.scale,
               -(ag__f16_to_float(min_scale) * (float)factors.min));
    }
}

static void dequantize_q6_k(float *to, const ag__q6_k *block) {
    for (size_t g = 0; g < 16; g++) {
        size_t  h = g / 8, j = g % 8 / 2, first = 16 * (g % 2);
        uint8_t q[16];
        for (size_t i = 0; i < 16; i++)
            q[i] = (uint8_t)((block->nibbles[64 * h + 32 * (j % 2) + first + i] >> 4 * (j / 2) & 15) |
                             (block->high[32 * h + first + i] >> 2 * j & 3) << 4);
        centered(to + 16 * g, q, 16, ag__f16_to_float(block->scale) * (float)block->group_scales[g], 32);
    }
}

static void dequantize_block(float *restrict to, const any_block *restrict b, ag__block_format format) {
    uint8_t q[32];
    switch (format) {
    case AG__Q8_0: {
        float scale = ag__f16_to_float(b->q8_0.scale);
        for (size_t i = 0; i < 32; i++)
            to[i] = scale * (float)b->q8_0.q[i];
        break;
    }
    case AG__Q4_0:
        unpack(q, b->q4_0.nibbles, NULL);
        centered(to, q, 32, ag__f16_to_float(b->q4_0.scale), 8);
        break;
    case AG__Q4_1:
        unpack(q, b->q4_1.nibbles, NULL);
        affine(to, q, ag__f16_to_float(b->q4_1.scale), ag__f16_to_float(b->q4_1.offset));
        break;
    case AG__Q5_0:
        unpack(q, b->q5_0.nibbles, b->q5_0.high);
        centered(to, q, 32, ag__f16_to_float(b->q5_0.scale), 16);
        break;
    case AG__Q5_1:
        unpack(q, b->q5_1.nibbles, b->q5_1.high);
        affine(to, q, ag__f16_to_float(b->q5_1.scale), ag__f16_to_float(b->q5_1.offset));
        break;
    case AG__Q4_K:
        dequantize_k(to, b->q4_k.scale, b->q4_k.min_scale, b->q4_k.groups, b->q4_k.nibbles, NULL);
        break;
    case AG__Q5_K:
        dequantize_k(to, b->q5_k.scale, b->q5_k.min_scale, b->q5_k.groups, b->q5_k.nibbles, b->q5_k.high);
        break;
    case AG__Q6_K: dequantize_q6_k(to, &b->q6_k); break;
    case AG__AFFINE8:
        affine(to, b->affine8.q, ag__f16_to_float(b->affine8.scale), ag__f16_to_float(b->affine8.offset));
        break;
    case AG__DENSE:
    case AG__N_BLOCK_FORMATS: break;
    }
}

void ag__dequantize(float *to, const void *blocks, ag__block_format format, size_t count) {
    size_t n_values = ag__block_values(format), block_bytes = ag__block_bytes(format);
    for (size_t i = 0; i < count / n_values; i++) {
        any_block        aligned;
        const any_block *block = (const void *)((const char *)blocks + i * block_bytes);
        if ((uintptr_t)blocks % AG__BLOCK_ALIGN_BYTES)
            block = memcpy(&aligned, (const void *)block, block_bytes);
        dequantize_block(to + i * n_values, block, format);
    }
}

/* ---- From fp32 ---- */

/* The largest magnitude of 32 values. Their bits order as integers do, with NaN on top, and that vectorises.
 */
static float largest_magnitude(const float *x) {
    int32_t most = 0;
    for (size_t i = 0; i < 32; i++) {
        int32_t bits = (int32_t)(ag__float_bits(x[i]) & 0x7fffffff);
        most         = bits > most ? bits : most;
    }
    return ag__bits_float((uint32_t)most);
}

/* A scale so small that its reciprocal overflows is 0 in fp16, so any integers will do. */
static float reciprocal(float scale) {
    return fabsf(scale) > 0x1p-127f ? 1 / scale : 0;
}

static bool is_finite_f16(uint16_t half) {
    return (half & 0x7c00) != 0x7c00;
}

/* The largest magnitude becomes 127. Ties round away from zero. */
static bool quantize_q8_0(ag__q8_0 *restrict block, const float *restrict x) {
    float scale = largest_magnitude(x) / 127, factor = reciprocal(scale);
    block->scale = ag__float_to_f16(scale);
    if (!is_finite_f16(block->scale)) return false;
    for (size_t i = 0; i < 32; i++) {
        int twice   = (int)(x[i] * factor * 2); /* cut towards zero: odd if the fraction is a half or more */
        block->q[i] = (int8_t)(twice - twice / 2);
    }
    return true;
}

/* The first value of the largest magnitude becomes -8, whatever its sign. */
static bool quantize_q4_0(ag__q4_0 *restrict block, const float *restrict x) {
    float most = largest_magnitude(x);
    if (!isfinite(most)) return false;
    size_t at = 0;
    while (at < 31 && fabsf(x[at]) != most)
        at++;
    float scale = (most == 0 ? 0 : x[at]) / -8, factor = reciprocal(scale);
    block->scale = ag__float_to_f16(scale);
    uint8_t q[32];
    for (size_t i = 0; i < 32; i++) {
        float scaled  = x[i] * factor; /* rounded before the sum, as llama.cpp's portable builds do */
        int   rounded = (int)(scaled + 8.5f);
        q[i]          = (uint8_t)(rounded < 15 ? rounded : 15);
    }
    for (size_t i = 0; i < 16; i++)
        block->nibbles[i] = (uint8_t)(q[i] | q[i + 16] << 4);
    return is_finite_f16(block->scale);
}

bool ag__quantize(void *blocks, ag__block_format format, const float *from, size_t count) {
    for (size_t i = 0; i < count / AG__BLOCK_VALUES; i++) {
        const float *x = from + i * AG__BLOCK_VALUES;
        if (format == AG__Q8_0) {
            ag__q8_0 block;
            if (!quantize_q8_0(&block, x)) return false;
            memcpy((char *)blocks + i * sizeof block, &block, sizeof block);
        } else {
            ag__q4_0 block;
            if (!quantize_q4_0(&block, x)) return false;
            memcpy((char *)blocks + i * sizeof block, &block, sizeof block);
        }
    }
    return true;
}
