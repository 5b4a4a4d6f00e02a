#include "ir/expand.h"

#include "ir/attention.h"
#include "ir/gelu.h"
#include "ir/int8.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_CHANNELS = 65536 };

/* In this file `op` is an op of the source whose operands are already values of `to`. */

/* A power of two to divide `count` terms by, so that their sum overflows no sooner than their mean. It stops
 * at 2^14, whose inverse is the smallest normal number in fp16. */
static double sum_headroom(size_t count) {
    return fmin(exp2(ceil(log2((double)count))), 0x1p14);
}

/* ---- Linear layers ---- */

/* A matmul keeps its layer's name, for messages about overflow. */
static ag__id named(ag__func *to, const ag__op *op, ag__id result) {
    if (result) to->ops.items[result].name = op->name;
    return result;
}

/* [1,R,1,C] as the matrix [1,1,R,C], and back. */
static ag__id as_matrix(ag__func *to, ag__id x) {
    ag__shape shape = ag__shape_of(to, x);
    return ag__reshape(to, x, ag__shape4(1, 1, shape.dim[1], shape.dim[3]));
}

static ag__id layer_matmul(ag__func *to, const ag__op *op, ag__id x, bool transpose_x, ag__id y,
                           bool transpose_y) {
    x = as_matrix(to, x);
    return ag__reshape(to, named(to, op, ag__matmul(to, x, transpose_x, as_matrix(to, y), transpose_y)),
                       op->shape);
}

static const uint16_t *transposed_in_f16(ag__func *to, const ag__op *weight) {
    enum { TILE = 32 };
    size_t    rows = weight->shape.dim[1], cols = weight->shape.dim[3];
    uint16_t *data = ag__arena_alloc(&to->arena, rows * cols, sizeof *data);
    for (size_t first = 0; data && first < rows; first += TILE)
        for (size_t col = 0; col < cols; col++)
            for (size_t row = first; row < ag__min(first + TILE, rows); row++)
                data[col * rows + row] =
                    ag__float_to_f16(ag__dtype_get(weight->data, weight->data_dtype, row * cols + col));
    return data;
}

static const uint16_t *dequantized_in_f16(ag__func *to, const ag__op *weight, bool transposed) {
    size_t    rows = weight->shape.dim[1], cols = weight->shape.dim[3];
    size_t    row_bytes = ag__stored_bytes(weight->data_format, AG__F32, cols);
    float    *values    = ag__arena_alloc(&to->arena, cols, sizeof *values);
    uint16_t *data      = values ? ag__arena_alloc(&to->arena, rows * cols, sizeof *data) : NULL;
    for (size_t row = 0; data && row < rows; row++) {
        ag__dequantize(values, (const char *)weight->data + row * row_bytes, weight->data_format, cols);
        for (size_t col = 0; col < cols; col++)
            data[transposed ? col * rows + row : row * cols + col] = ag__float_to_f16(values[col]);
    }
    return data;
}

/* The scales multiply the activations, so that the engine streams the integers straight into the matmul. */
static ag__id int8_linear(ag__func *to, const ag__op *op, bool transposed) {
    ag__id values = ag__op_at(to, op->operands[0])->operands[0],
           scales = ag__op_at(to, op->operands[0])->operands[1];
    if (transposed) return layer_matmul(to, op, values, true, ag__mul(to, op->operands[1], scales), false);
    return ag__mul(to, layer_matmul(to, op, values, false, op->operands[1], false), scales);
}

static ag__id linear(ag__func *to, const ag__op *op, bool transposed, bool bakes_int8) {
    if (ag__int8_input_of(to, op->operands[0])) return int8_linear(to, op, transposed);
    ag__op weight = *ag__op_at(to, op->operands[0]);
    if (weight.data_format && bakes_int8)
        return named(
            to, op,
            ag__binary(to, AG__OP_CONV, op->operands[1], ag__int8_conv_weight(to, &weight, transposed)));
    if (weight.code != AG__OP_CONST || !weight.data)
        return layer_matmul(to, op, op->operands[0], transposed, op->operands[1], false);
    if (transposed || weight.data_format) {
        weight.data =
            weight.data_format ? dequantized_in_f16(to, &weight, transposed) : transposed_in_f16(to, &weight);
        weight.data_format = AG__DENSE;
        weight.data_dtype  = AG__F16;
        if (!weight.data) return ag__func_fail(to, AG_ERR_MEMORY, "out of memory");
    }
    weight.shape = ag__shape4(op->shape.dim[1], ag__shape_of(to, op->operands[1]).dim[1], 1, 1);
    return named(to, op, ag__binary(to, AG__OP_CONV, op->operands[1], ag__emit(to, weight)));
}

/* ---- RMSNorm and LayerNorm ---- */

/* A norm's values are [1,G,1,N] for the whole token, or [1,H,G,N] for each head. */
typedef struct norm {
    size_t    group;
    ag__shape shape, gain_shape;
    ag__id    unit;        /* x / rms */
    ag__id    inverse_rms; /* one for each group and token */
} norm;

/* Sums are proven on axis 1 and on the last axis. */
static ag__id group_sum(ag__func *to, const norm *n, ag__id x) {
    if (n->shape.dim[2] == 1 && n->shape.dim[1] == n->group) return ag__along(to, AG__OP_REDUCE_SUM, x, 1);
    ag__id sum = ag__along(to, AG__OP_REDUCE_SUM, ag__swap_axes(to, x, 2, 3), 3);
    return ag__reshape(to, sum, ag__shape4(1, n->shape.dim[1], 1, n->shape.dim[3]));
}

static ag__id group_mean(ag__func *to, const norm *n, ag__id x) {
    double headroom = sum_headroom(n->group);
    return ag__scale(to, group_sum(to, n, ag__scale(to, x, 1 / headroom)), headroom / (double)n->group);
}

static ag__id gain_of(ag__func *to, const ag__op *op, const norm *n) {
    ag__id gain = ag__reshape(to, op->operands[1], n->gain_shape);
    return op->attrs.gain_offset != 0 ? ag__add(to, gain, ag__scalar(to, op->attrs.gain_offset)) : gain;
}

static ag__id square(ag__func *to, ag__id x) {
    return ag__mul(to, x, x);
}

/* A plain sum of squares overflows fp16 once the vector is 256 long. So a rough length is taken first,
 * from x / 256, and gives a factor k that brings a long vector to a length of 64 and multiplies a short
 * one by 16. The norm of k x is then the norm of x, with epsilon times k^2. */
static norm normalise(ag__func *to, const ag__op *op) {
    ag__shape x_shape = ag__shape_of(to, op->operands[0]);
    norm      n       = {.group = ag__shape_of(to, op->operands[1]).dim[1], .shape = x_shape};
    n.gain_shape      = ag__shape4(1, n.group, 1, 1);
    if (n.group != x_shape.dim[1]) {
        n.shape      = ag__shape4(1, x_shape.dim[1] / n.group, n.group, x_shape.dim[3]);
        n.gain_shape = ag__shape4(1, 1, n.group, 1);
    }
    ag__id x = ag__reshape(to, op->operands[0], n.shape);
    if (op->attrs.centered) x = ag__sub(to, x, group_mean(to, &n, x));
    ag__id rough = group_sum(to, &n, square(to, ag__scale(to, x, 0x1p-8)));
    ag__id k     = ag__scale(to, ag__pow(to, ag__add(to, rough, ag__scalar(to, 0x1p-12)), -0.5), 0.25);

    ag__id scaled  = ag__mul(to, x, k);
    ag__id squares = group_sum(to, &n, square(to, scaled));
    ag__id epsilon = square(to, ag__scale(to, k, sqrt((double)n.group * op->attrs.number)));
    ag__id r       = ag__scale(to, ag__pow(to, ag__add(to, squares, epsilon), -0.5), sqrt((double)n.group));
    n.unit         = ag__mul(to, scaled, r);
    n.inverse_rms  = ag__mul(to, k, r);
    return n;
}

static ag__id rms_norm(ag__func *to, const ag__op *op) {
    norm n = normalise(to, op);
    return ag__reshape(to, ag__mul(to, n.unit, gain_of(to, op, &n)), op->shape);
}

/* dx = (g - unit mean(g unit)) / rms, with g = gain dy. LayerNorm subtracts mean(g) too. */
static ag__id rms_norm_dx(ag__func *to, const ag__op *op) {
    norm   n          = normalise(to, op);
    ag__id dy         = ag__reshape(to, op->operands[2], n.shape);
    ag__id g          = ag__mul(to, dy, gain_of(to, op, &n));
    ag__id along_unit = ag__scale(to, group_sum(to, &n, ag__mul(to, g, n.unit)), 1 / (double)n.group);
    if (op->attrs.centered) g = ag__sub(to, g, group_mean(to, &n, g));
    ag__id dx = ag__mul(to, ag__sub(to, g, ag__mul(to, n.unit, along_unit)), n.inverse_rms);
    return ag__reshape(to, dx, op->shape);
}

static ag__id rms_norm_dgain(ag__func *to, const ag__op *op) {
    norm   n   = normalise(to, op);
    ag__id sum = ag__mul(to, ag__reshape(to, op->operands[2], n.shape), n.unit);
    sum        = ag__along(to, AG__OP_REDUCE_SUM, sum, 3);
    if (n.gain_shape.dim[1] != n.group || n.shape.dim[1] != n.group)
        sum = ag__along(to, AG__OP_REDUCE_SUM, sum, 1);
    return ag__reshape(to, sum, op->shape);
}

/* ---- The rest ---- */

/* The halves are cut on axis 2: a slice on the last axis has a ceiling of 4094 on some chips. */
static ag__id rope(ag__func *to, const ag__op *op) {
    size_t half = ag__shape_of(to, op->operands[1]).dim[1], n_tokens = op->shape.dim[3];
    size_t head_dim = ag__rope_head_dim(op, op->shape.dim[1], half);
    ag__id x =
        ag__reshape(to, op->operands[0], ag__shape4(1, op->shape.dim[1] / head_dim, head_dim, n_tokens));
    ag__id cosine = as_matrix(to, op->operands[1]);
    ag__id sine   = ag__scale(to, as_matrix(to, op->operands[2]), op->attrs.number);
    ag__id low    = ag__slice(to, x, 2, 0, half);
    ag__id high   = ag__slice(to, x, 2, half, half);

    ag__id parts[3];
    parts[0]       = ag__mul(to, low, cosine);
    parts[0]       = ag__sub(to, parts[0], ag__mul(to, high, sine));
    parts[1]       = ag__mul(to, high, cosine);
    parts[1]       = ag__add(to, parts[1], ag__mul(to, low, sine));
    size_t n_parts = 2;
    if (head_dim > 2 * half) parts[n_parts++] = ag__slice(to, x, 2, 2 * half, head_dim - 2 * half);
    return ag__reshape(to, ag__concat(to, parts, n_parts, 2), op->shape);
}

static ag__id attention_gradient(ag__func *to, const ag__op *op) {
    ag__id gradients[3];
    ag__attention_decompose_backward(to, op, (ag__attention_masks){0}, op->operands[3], gradients);
    return gradients[op->code - AG__OP_ATTENTION_DQ];
}

/* silu'(x) = s + x s (1 - s), with s = sigmoid(x) */
static ag__id silu_slope(ag__func *to, ag__id x) {
    ag__id s          = ag__unary(to, AG__OP_SIGMOID, x);
    ag__id complement = ag__sub(to, ag__scalar(to, 1), s);
    return ag__add(to, s, ag__mul(to, ag__mul(to, x, s), complement));
}

/* tanh(x) = 2 sigmoid(2 x) - 1 */
static ag__id hyperbolic_tangent(ag__func *to, ag__id x) {
    ag__id twice = ag__scale(to, ag__unary(to, AG__OP_SIGMOID, ag__scale(to, x, 2)), 2);
    return ag__sub(to, twice, ag__scalar(to, 1));
}

/* Only the exponent -0.5 is proven, so small whole powers become multiplications. */
static ag__id power(ag__func *to, ag__id x, double exponent) {
    if (exponent == 1) return x;
    if (exponent == 2 || exponent == 3 || exponent == 4) return ag__mul(to, power(to, x, exponent - 1), x);
    return ag__pow(to, x, exponent);
}

static ag__id mean(ag__func *to, ag__id x, size_t axis) {
    size_t count    = ag__shape_of(to, x).dim[axis];
    double headroom = sum_headroom(count);
    ag__id sum      = ag__along(to, AG__OP_REDUCE_SUM, ag__scale(to, x, 1 / headroom), axis);
    return ag__scale(to, sum, headroom / (double)count);
}

static ag__id refuse(ag__func *to, const ag__op *op) {
    return ag__func_fail(to, AG_ERR_UNSUPPORTED, "%s(%s) has no form that is proven on the ANE [unproven-op]",
                         ag__op_name(op->code), ag__shape_text(&op->shape).text);
}

static ag__id expand_op(ag__func *to, const ag__op *op, bool bakes_int8) {
    ag__id x = op->operands[0], y = op->operands[1];
    if (op->attrs.has_layout) return refuse(to, op); /* lowering decomposes it, with masks from the host */
    switch (op->code) {
    case AG__OP_COPY: return x;
    case AG__OP_DIV: return ag__mul(to, x, ag__pow(to, y, -1));
    case AG__OP_POW: return power(to, x, op->attrs.number);
    case AG__OP_TANH: return hyperbolic_tangent(to, x);
    case AG__OP_SILU: return ag__mul(to, x, ag__unary(to, AG__OP_SIGMOID, x));
    case AG__OP_SILU_SLOPE: return silu_slope(to, x);
    case AG__OP_GELU:
    case AG__OP_GELU_SLOPE:
    case AG__OP_GELU_TANH:
    case AG__OP_GELU_TANH_SLOPE: return ag__gelu_decompose(to, op->code, x);
    case AG__OP_REDUCE_MEAN: return mean(to, x, op->attrs.axis);
    case AG__OP_ROUND_TO_INT8: return ag__emit(to, *op);
    case AG__OP_RESHAPE: return ag__reshape(to, x, op->shape);
    case AG__OP_LINEAR: return linear(to, op, false, bakes_int8);
    case AG__OP_LINEAR_DX: return linear(to, op, true, bakes_int8);
    case AG__OP_LINEAR_DW: return layer_matmul(to, op, y, false, x, true);
    case AG__OP_RMS_NORM: return rms_norm(to, op);
    case AG__OP_RMS_NORM_DX: return rms_norm_dx(to, op);
    case AG__OP_RMS_NORM_DGAIN: return rms_norm_dgain(to, op);
    case AG__OP_ROPE: return rope(to, op);
    case AG__OP_ATTENTION: return ag__attention_decompose(to, op, (ag__attention_masks){0});
    case AG__OP_ATTENTION_DQ:
    case AG__OP_ATTENTION_DK:
    case AG__OP_ATTENTION_DV: return attention_gradient(to, op);
    default: return ag__op_is(op->code, AG__PROVEN) ? ag__emit(to, *op) : refuse(to, op);
    }
}

static ag__id expand_value(ag__func *to, const ag__func *from, ag__id value, ag__id *map, bool bakes_int8) {
    if (map[value] || to->status != AG_OK) return map[value];
    ag__op op = *ag__op_at(from, value);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = expand_value(to, from, op.operands[i], map, bakes_int8);
    size_t first_new = to->ops.count;
    map[value]       = to->status == AG_OK ? expand_op(to, &op, bakes_int8) : 0;
    for (size_t id = first_new; id < to->ops.count; id++) /* so that a message can name the layer */
        if (!to->ops.items[id].name) to->ops.items[id].name = op.name;
    return map[value];
}

/* ---- Ports ---- */

/* [1,rows,1,width] is the proven form. Where the rows are too many for that, the axes stay. */
static ag__shape port_shape(const ag__shape *shape, size_t width) {
    if (ag__shape_rows(shape) <= MAX_CHANNELS) return ag__shape4(1, ag__shape_rows(shape), 1, width);
    ag__shape padded            = *shape;
    padded.dim[padded.rank - 1] = width;
    return padded;
}

typedef struct port_name {
    char text[24];
} port_name;

/* Ports bind in the order of their names, so all numbers have as many digits. */
static port_name name_port(char letter, size_t index, size_t count) {
    port_name name;
    snprintf(name.text, sizeof name.text, count > 100 ? "%c%04zu" : "%c%02zu", letter, index);
    return name;
}

static void expand_inputs(ag__func *to, const ag__func *from, ag__id *map) {
    for (size_t i = 0; i < from->inputs.count; i++) {
        const ag__port *port  = &from->inputs.items[i];
        ag__shape       shape = ag__shape_of(from, port->value), padded = port_shape(&shape, port->pitch);
        if (port->dtype == AG__I8)
            padded = ag__shape4(1, 1, ag__shape_rows(&shape), port->pitch); /* as reported */
        ag__id x         = ag__input(to, name_port('i', i, from->inputs.count).text, padded, port->dtype);
        x                = ag__slice(to, x, padded.rank - 1, 0, ag__shape_width(&shape));
        map[port->value] = ag__reshape(to, x, shape);
    }
}

static bool is_port(const ag__func *func, ag__id value) {
    for (size_t i = 0; i < func->outputs.count; i++)
        if (func->outputs.items[i].value == value) return true;
    return ag__op_at(func, value)->n_operands == 0;
}

static void expand_outputs(ag__func *to, const ag__func *from, ag__id *map, bool bakes_int8) {
    for (size_t i = 0; i < from->outputs.count; i++) {
        const ag__port *port  = &from->outputs.items[i];
        ag__shape       shape = ag__shape_of(from, port->value);
        size_t          width = ag__shape_width(&shape);
        ag__id          y =
            ag__reshape(to, expand_value(to, from, port->value, map, bakes_int8), port_shape(&shape, width));
        if (port->pitch > width) {
            ag__op zeros    = {.code = AG__OP_CONST, .shape = port_shape(&shape, port->pitch - width)};
            ag__id parts[2] = {y, ag__emit(to, zeros)};
            y               = ag__concat(to, parts, 2, zeros.shape.rank - 1);
        }
        while (to->status == AG_OK && is_port(to, y))
            y = ag__mul(to, y, ag__scalar(to, 1));
        ag__output(to, name_port('o', i, from->outputs.count).text, y, port->dtype);
    }
}

/* Copies the ops that the outputs need in the order in which they stand. */
static void copy_in_order(ag__func *to, const ag__func *from, ag__id *map) {
    bool *is_live = ag__arena_alloc(&to->arena, from->ops.count, sizeof *is_live);
    if (!is_live) ag__func_fail(to, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; is_live && i < from->outputs.count; i++)
        is_live[from->outputs.items[i].value] = true;
    for (size_t id = from->ops.count; is_live && id-- > 1;)
        for (size_t i = 0; is_live[id] && i < from->ops.items[id].n_operands; i++)
            is_live[from->ops.items[id].operands[i]] = true;
    for (ag__id id = 1; is_live && id < from->ops.count; id++)
        if (is_live[id]) ag__func_copy_value(to, from, id, map);
    to->keeps_order = true;
}

/* Fills `to` with the ops that `from`'s outputs need. `map` is zeroed, and as long as `from`. */
static void prune(ag__func *to, ag__func *from, ag__id *map) {
    to->arena   = from->arena;
    from->arena = (ag__arena){0};
    for (size_t i = 0; i < from->inputs.count; i++) {
        const ag__port *port = &from->inputs.items[i];
        map[port->value]     = ag__input(to, port->name, ag__shape_of(from, port->value), port->dtype);
    }
    if (from->keeps_order) copy_in_order(to, from, map);
    for (size_t i = 0; i < from->outputs.count; i++) {
        const ag__port *port = &from->outputs.items[i];
        ag__output(to, port->name, ag__func_copy_value(to, from, port->value, map), port->dtype);
    }
}

static ag_status expand(const ag__func *func, bool bakes_int8, ag__func **out) {
    *out = NULL;
    AG__TRY(ag__func_status(func));
    ag__func *draft  = NULL;
    ag__id   *map    = calloc(func->ops.count, sizeof *map);
    ag_status status = map ? ag__func_create(func->name, &draft) : AG__NO_MEMORY();
    if (status == AG_OK) {
        draft->merges_equal_ops = true;
        expand_inputs(draft, func, map);
        draft->keeps_order = func->keeps_order;
        for (ag__id id = 1; func->keeps_order && id < func->ops.count; id++)
            expand_value(draft, func, id, map, bakes_int8);
        expand_outputs(draft, func, map, bakes_int8);
        status = ag__func_status(draft);
    }
    free(map);
    map = NULL;
    if (status == AG_OK) {
        map    = calloc(draft->ops.count, sizeof *map);
        status = map ? ag__func_create(func->name, out) : AG__NO_MEMORY();
    }
    if (status == AG_OK) {
        prune(*out, draft, map);
        status = ag__func_status(*out);
    }
    free(map);
    ag__func_destroy(draft);
    if (status == AG_OK) return AG_OK;
    ag__func_destroy(*out);
    *out = NULL;
    return status;
}

ag_status ag__expand(const ag__func *func, ag__func **out) {
    return expand(func, false, out);
}

ag_status ag__expand_with_int8(const ag__func *func, ag__func **out) {
    return expand(func, true, out);
}
