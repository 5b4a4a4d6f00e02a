/* Quantized matrices of MLX. Each group of a row is scale * q + bias. The integers q of a row are packed with
 * no gaps, the lowest bit first. Our blocks have the same form for 32 values at a time, so the integers carry
 * over as they are, and a group's scale and bias are repeated in each of its blocks. */
#include "model/weights.h"

#include <math.h>

enum { RELEASE_BLOCKS = 1 << 16 };

/* ---- The config ---- */

static ag_status check_mode(const cJSON *settings) {
    const char *mode = "affine";
    AG__TRY(ag__json_string(settings, "mode", &mode));
    if (strcmp(mode, "affine") == 0) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "MLX's quantization mode \"%.100s\" is not supported. Use a 4-bit or 8-bit folder of the "
                    "default mode, \"affine\"",
                    mode);
}

/* The bits and the group size of each matrix follow from its shapes, so only the modes are read. */
ag_status ag__mlx_take_settings(cJSON *config, bool *is_quantized) {
    const cJSON *settings = ag__json_get(config, "quantization"), *of_layer;
    if (!settings) settings = ag__json_get(config, "quantization_config");
    *is_quantized = ag__json_get(settings, "bits") && ag__json_get(settings, "group_size") &&
                    !ag__json_get(settings, "quant_method");
    if (!*is_quantized) return AG_OK;
    AG__TRY(check_mode(settings));
    cJSON_ArrayForEach (of_layer, settings) {
        AG__TRY(check_mode(of_layer));
    }
    cJSON_DeleteItemFromObjectCaseSensitive(config, "quantization");
    cJSON_DeleteItemFromObjectCaseSensitive(config, "quantization_config");
    return AG_OK;
}

/* ---- Matrices ---- */

bool ag__mlx_is_packed(const ag__stored_tensor *tensor) {
    return tensor->foreign_dtype && strcmp(tensor->foreign_dtype, AG__PACKED_DTYPE) == 0;
}

static bool has_rows(const ag__stored_tensor *tensor, size_t rows) {
    return tensor->rank == 2 && tensor->shape[0] == rows && tensor->shape[1] > 0;
}

static bool is_real(const ag__stored_tensor *tensor) {
    return !tensor->foreign_dtype && tensor->dtype != AG__I32;
}

static ag_status check_shapes(const ag__param *param, ag__mlx_matrix m, size_t *bits, size_t *group_blocks) {
    if (!m.scales || !m.biases) return AG__FAIL(AG_ERR_FILE, "its \"scales\" or \"biases\" are missing");
    size_t row_blocks = param->cols / AG__BLOCK_VALUES;
    if (!param->is_matrix || param->cols % AG__BLOCK_VALUES || !has_rows(m.integers, param->rows) ||
        m.integers->shape[1] % row_blocks || m.integers->shape[1] / row_blocks > 8)
        return AG__FAIL(AG_ERR_FILE, "it does not hold [%zu,%zu] integers of at most 8 bits", param->rows,
                        param->cols);
    if (!is_real(m.scales) || !is_real(m.biases) || !has_rows(m.scales, param->rows) ||
        !has_rows(m.biases, param->rows) || m.scales->shape[1] != m.biases->shape[1] ||
        row_blocks % m.scales->shape[1])
        return AG__FAIL(AG_ERR_FILE,
                        "it needs a real scale and bias for each group of a multiple of %d values",
                        AG__BLOCK_VALUES);
    *bits         = m.integers->shape[1] / row_blocks; /* 32 values fill that many words */
    *group_blocks = row_blocks / m.scales->shape[1];
    return AG_OK;
}

/* Eight values fill `bits` bytes. */
static inline void unpack(uint8_t q[AG__BLOCK_VALUES], const uint8_t *packed, size_t bits) {
    for (size_t first = 0; first < AG__BLOCK_VALUES; first += 8, packed += bits) {
        uint64_t word = 0;
        memcpy(&word, packed, bits);
        for (size_t i = 0; i < 8; i++)
            q[first + i] = (uint8_t)(word >> i * bits & ((1u << bits) - 1));
    }
}

static inline void pack_nibbles(uint8_t nibbles[16], const uint8_t q[AG__BLOCK_VALUES]) {
    for (size_t i = 0; i < 16; i++)
        nibbles[i] = (uint8_t)((q[i] & 15) | q[i + 16] << 4);
}

static ag__block_format format_for(size_t bits) {
    return bits <= 4 ? AG__Q4_1 : bits == 5 ? AG__Q5_1 : AG__AFFINE8;
}

static inline void repack(void *to, const uint8_t *packed, size_t bits, uint16_t scale, uint16_t offset) {
    uint8_t q[AG__BLOCK_VALUES];
    unpack(q, packed, bits);
    if (format_for(bits) == AG__Q4_1) {
        ag__q4_1 *block = to;
        *block          = (ag__q4_1){.scale = scale, .offset = offset};
        pack_nibbles(block->nibbles, q);
    } else if (format_for(bits) == AG__Q5_1) {
        ag__q5_1 *block = to;
        *block          = (ag__q5_1){.scale = scale, .offset = offset};
        pack_nibbles(block->nibbles, q);
        for (size_t i = 0; i < AG__BLOCK_VALUES; i++)
            block->high[i / 8] |= (uint8_t)(q[i] >> 4 << i % 8);
    } else {
        ag__affine8 *block = to;
        *block             = (ag__affine8){.scale = scale, .offset = offset};
        memcpy(block->q, q, sizeof q);
    }
}

/* The two usual widths are constants here, so that their loops unroll. */
static void repack_group(char *to, const uint8_t *packed, size_t n_blocks, size_t bits, uint16_t scale,
                         uint16_t offset) {
    for (size_t i = 0; i < n_blocks; i++, to += ag__block_bytes(format_for(bits)), packed += 4 * bits) {
        if (bits == 4)
            repack(to, packed, 4, scale, offset);
        else if (bits == 8)
            repack(to, packed, 8, scale, offset);
        else
            repack(to, packed, bits, scale, offset);
    }
}

static void release(const ag__stored_tensor *tensor) {
    ag__mapped_pages_release(tensor->data, ag__stored_tensor_count(tensor) * ag__dtype_bytes(tensor->dtype));
}

ag_status ag__mlx_load_matrix(ag__param *param, ag__mlx_matrix m) {
    size_t bits, group_blocks, released = 0;
    AG__TRY(check_shapes(param, m, &bits, &group_blocks));
    param->format = format_for(bits);
    param->dtype  = AG__F32;
    param->data   = ag__pages_alloc(ag__param_bytes(param, ag__param_size(param)));
    if (!param->data) return AG__NO_MEMORY();
    const uint8_t *packed = m.integers->data;
    for (size_t group = 0, n_groups = ag__stored_tensor_count(m.scales); group < n_groups; group++) {
        float  scale = ag__dtype_get(m.scales->data, m.scales->dtype, group);
        float  bias  = ag__dtype_get(m.biases->data, m.biases->dtype, group);
        size_t first = group * group_blocks, end = first + group_blocks;
        if (!(fabsf(scale) <= 65504 && fabsf(bias) <= 65504))
            return AG__FAIL(AG_ERR_FILE, "row %zu has a scale or bias that is not finite in fp16",
                            group / m.scales->shape[1]);
        repack_group((char *)param->data + first * ag__block_bytes(param->format), packed + first * 4 * bits,
                     group_blocks, bits, ag__float_to_f16(scale), ag__float_to_f16(bias));
        if (end - released < RELEASE_BLOCKS && group + 1 < n_groups) continue;
        ag__mapped_pages_release(packed + released * 4 * bits, (end - released) * 4 * bits);
        released = end;
    }
    release(m.scales);
    release(m.biases);
    return AG_OK;
}
