/* Each MIL op in terms of the IR's primitives. An argument that is left out takes the default that
 * coremltools gives it; that the ANE wants it written is the checker's business. */
#include "mil/importer.h"

#include "mil/signature.h"

#include <math.h>

#define WRONG(im, ...) ag__func_fail((im)->func, AG_ERR_INVALID, __VA_ARGS__)
#define BEYOND_IR(im, ...) ag__func_fail((im)->func, AG_ERR_UNSUPPORTED, __VA_ARGS__)

/* ---- Arguments ---- */

static bool failed(const ag__importer *im) {
    return im->func->status != AG_OK;
}

static const ag__mil_node *argument(const ag__importer *im, const char *key) {
    return ag__mil_find(im->statement->arguments, key);
}

static ag__id tensor(ag__importer *im, const char *key) {
    return ag__import_operand(im, argument(im, key), key);
}

static void fail_on_argument(ag__importer *im, const char *key, const char *wanted) {
    const ag__mil_node *operand = argument(im, key), *value = ag__mil_constant(operand);
    if (!operand)
        WRONG(im, "argument %s is missing", key);
    else if (value ? value->first->kind == AG__MIL_BLOB : operand->decl != NULL)
        BEYOND_IR(im, "%s must be a constant that is written in the text", key);
    else
        WRONG(im, "%s must be %s", key, wanted);
}

static ag__mil_integers integers(ag__importer *im, const char *key) {
    ag__mil_integers numbers = {0};
    if (ag__mil_read_integers(argument(im, key), &numbers)) return numbers;
    fail_on_argument(im, key, "typed integers");
    return (ag__mil_integers){0};
}

/* One for each axis; an absent argument gives zeros. */
static ag__mil_integers per_axis(ag__importer *im, const char *key, size_t rank, bool optional) {
    if (optional && !argument(im, key)) return (ag__mil_integers){.count = rank};
    ag__mil_integers numbers = integers(im, key);
    if (numbers.count != rank) WRONG(im, "%s has %zu elements for %zu axes", key, numbers.count, rank);
    return numbers;
}

static double number(ag__importer *im, const char *key, double fallback) {
    if (argument(im, key) && !ag__mil_read_number(argument(im, key), &fallback))
        fail_on_argument(im, key, "one typed number");
    return fallback;
}

static bool flag(ag__importer *im, const char *key) {
    bool value = false;
    if (argument(im, key) && !ag__mil_read_flag(argument(im, key), &value))
        fail_on_argument(im, key, "a bool");
    return value;
}

static const char *string(ag__importer *im, const char *key, const char *fallback) {
    const char *text = ag__mil_read_string(argument(im, key));
    if (!text && (argument(im, key) || !fallback[0])) fail_on_argument(im, key, "a string");
    return text ? text : fallback;
}

static size_t axis_from(ag__importer *im, int64_t axis, size_t rank) {
    if (axis >= -(int64_t)rank && axis < (int64_t)rank)
        return (size_t)(axis < 0 ? axis + (int64_t)rank : axis);
    WRONG(im, "there is no axis %lld among %zu", (long long)axis, rank);
    return 0;
}

static size_t axis_argument(ag__importer *im, size_t rank) {
    return axis_from(im, integers(im, "axis").at[0], rank);
}

/* Bit n stands for axis n. An absent argument is all of them. */
static unsigned axes_argument(ag__importer *im, size_t rank) {
    if (!argument(im, "axes")) return (1u << rank) - 1;
    ag__mil_integers axes = integers(im, "axes");
    unsigned         set  = 0;
    for (size_t i = 0; i < axes.count; i++) {
        unsigned bit = 1u << axis_from(im, axes.at[i], rank);
        if (set & bit) WRONG(im, "axes names an axis twice");
        set |= bit;
    }
    return set;
}

/* ---- Shapes ---- */

static ag__id drop_axes(ag__importer *im, ag__id x, unsigned axes) {
    ag__shape from = ag__shape_of(im->func, x), to = {0};
    for (size_t axis = 0; axis < from.rank; axis++)
        if (!(axes >> axis & 1)) to.dim[to.rank++] = from.dim[axis];
    return axes ? ag__reshape(im->func, x, to) : x;
}

/* `axes` are the new ones, as numbered in the result. */
static ag__id add_axes(ag__importer *im, ag__id x, unsigned axes) {
    ag__shape from = ag__shape_of(im->func, x), to = {.rank = from.rank + (size_t)__builtin_popcount(axes)};
    if (to.rank > AG__MAX_RANK) return BEYOND_IR(im, "a tensor has at most %d axes", AG__MAX_RANK);
    for (size_t axis = 0, taken = 0; axis < to.rank; axis++)
        to.dim[axis] = axes >> axis & 1 ? 1 : from.dim[taken++];
    return axes ? ag__reshape(im->func, x, to) : x;
}

static ag__id import_reshape(ag__importer *im, ag__id x) {
    ag__mil_integers extents = integers(im, "shape");
    ag__shape        from = ag__shape_of(im->func, x), to = {.rank = extents.count};
    if (to.rank > AG__MAX_RANK) return BEYOND_IR(im, "a tensor has at most %d axes", AG__MAX_RANK);
    size_t *open = NULL;
    for (size_t axis = 0; axis < to.rank; axis++) {
        int64_t extent = extents.at[axis];
        if (extent == 0) return BEYOND_IR(im, "write out each extent that is 0 in shape");
        if (extent < -1 || (extent == -1 && open)) return WRONG(im, "shape may have one negative extent, -1");
        if (extent == -1) open = &to.dim[axis];
        to.dim[axis] = extent == -1 ? 1 : (size_t)extent;
    }
    if (open) *open = ag__max(1, ag__shape_size(&from) / ag__shape_size(&to));
    return ag__reshape(im->func, x, to);
}

static ag__id import_expand_dims(ag__importer *im, ag__id x) {
    return add_axes(im, x, axes_argument(im, ag__shape_of(im->func, x).rank + integers(im, "axes").count));
}

static ag__id import_squeeze(ag__importer *im, ag__id x) {
    ag__shape shape = ag__shape_of(im->func, x);
    unsigned  axes  = axes_argument(im, shape.rank);
    for (size_t axis = 0; axis < shape.rank; axis++)
        if (shape.dim[axis] != 1) axes &= ~(1u << axis);
    return drop_axes(im, x, axes);
}

static ag__id import_transpose(ag__importer *im, ag__id x) {
    size_t           rank = ag__shape_of(im->func, x).rank;
    ag__mil_integers perm = per_axis(im, "perm", rank, false);
    ag__op           op   = {.code = AG__OP_TRANSPOSE, .n_operands = 1, .operands = {x}};
    for (size_t axis = 0; axis < rank; axis++)
        op.attrs.index[axis] = axis_from(im, perm.at[axis], rank);
    return ag__emit(im->func, op);
}

static ag__id import_slice_by_size(ag__importer *im, ag__id x) {
    ag__shape        from  = ag__shape_of(im->func, x);
    ag__mil_integers begin = per_axis(im, "begin", from.rank, false);
    ag__mil_integers size  = per_axis(im, "size", from.rank, false);
    ag__op           op    = {.code = AG__OP_SLICE, .n_operands = 1, .operands = {x}, .shape = from};
    for (size_t axis = 0; axis < from.rank; axis++) {
        int64_t extent = (int64_t)from.dim[axis], first = begin.at[axis] + (begin.at[axis] < 0 ? extent : 0);
        int64_t count = size.at[axis] == -1 ? extent - first : size.at[axis];
        if (first < 0 || count < 1 || first + count > extent)
            return WRONG(im, "%lld elements from %lld do not lie within axis %zu of %s", (long long)count,
                         (long long)begin.at[axis], axis, ag__shape_text(&from).text);
        op.attrs.index[axis] = (size_t)first;
        op.shape.dim[axis]   = (size_t)count;
    }
    return ag__emit(im->func, op);
}

/* As in Python: a negative bound counts from the end, and one out of range is clamped. */
static size_t slice_bound(int64_t bound, size_t extent) {
    if (bound < 0) bound += (int64_t)extent;
    return bound < 0 ? 0 : ag__min((size_t)bound, extent);
}

static ag__id import_slice_by_index(ag__importer *im, ag__id x) {
    ag__shape        from       = ag__shape_of(im->func, x);
    ag__mil_integers begin      = per_axis(im, "begin", from.rank, false);
    ag__mil_integers end        = per_axis(im, "end", from.rank, false),
                     stride     = per_axis(im, "stride", from.rank, true);
    ag__mil_integers open_begin = per_axis(im, "begin_mask", from.rank, true);
    ag__mil_integers open_end   = per_axis(im, "end_mask", from.rank, true);
    ag__mil_integers squeeze    = per_axis(im, "squeeze_mask", from.rank, true);
    ag__op           op         = {.code = AG__OP_SLICE, .n_operands = 1, .operands = {x}, .shape = from};
    unsigned         dropped    = 0;
    for (size_t axis = 0; axis < from.rank; axis++) {
        size_t first = open_begin.at[axis] ? 0 : slice_bound(begin.at[axis], from.dim[axis]);
        size_t past  = open_end.at[axis] ? from.dim[axis] : slice_bound(end.at[axis], from.dim[axis]);
        if (squeeze.at[axis]) {
            past = first + 1;
            dropped |= 1u << axis;
        }
        if (argument(im, "stride") && stride.at[axis] != 1) return BEYOND_IR(im, "every stride must be 1");
        if (past <= first) return BEYOND_IR(im, "the slice is empty");
        op.attrs.index[axis] = first;
        op.shape.dim[axis]   = past - first;
    }
    return drop_axes(im, ag__emit(im->func, op), dropped);
}

/* Gives every part but the last itself. */
static ag__id import_split(ag__importer *im, ag__id x) {
    ag__shape from = ag__shape_of(im->func, x);
    size_t    axis = axis_argument(im, from.rank), extent = from.dim[axis], begin = 0;
    bool      even = !argument(im, "split_sizes");

    ag__mil_integers given   = integers(im, even ? "num_splits" : "split_sizes");
    size_t           n_parts = even ? (size_t)given.at[0] : given.count;
    if (n_parts == 0 || (even && extent % n_parts != 0))
        return WRONG(im, "%zu does not split into %zu equal parts", extent, n_parts);
    ag__id part = 0;
    for (size_t i = 0; i < n_parts && !failed(im); i++) {
        size_t size = even ? extent / n_parts : (size_t)given.at[i];
        if (size > extent - begin) return WRONG(im, "split_sizes do not add up to %zu", extent);
        if (part) ag__import_result(im, part);
        part = ag__slice(im->func, x, axis, begin, size);
        begin += size;
    }
    return begin == extent ? part : WRONG(im, "split_sizes do not add up to %zu", extent);
}

static ag__id join(ag__importer *im, const ag__id *values, size_t count, size_t axis) {
    return count == 1 ? values[0] : ag__concat(im->func, values, count, axis);
}

/* By doubling, so that the ops grow with the logarithm of the count. */
static ag__id repeat(ag__importer *im, ag__id x, size_t axis, int64_t count) {
    if (count == 1) return x;
    ag__id half = repeat(im, x, axis, count / 2);
    return join(im, (ag__id[]){half, half, x}, 2 + (size_t)count % 2, axis);
}

static ag__id import_tile(ag__importer *im, ag__id x) {
    size_t           rank = ag__shape_of(im->func, x).rank;
    ag__mil_integers reps = per_axis(im, "reps", rank, false);
    for (size_t axis = 0; axis < rank; axis++)
        x = reps.at[axis] < 1 ? WRONG(im, "reps must be positive") : repeat(im, x, axis, reps.at[axis]);
    return x;
}

static ag__id import_joining(ag__importer *im, bool stacks) {
    const ag__mil_node *values = argument(im, "values");
    if (flag(im, "interleave")) return BEYOND_IR(im, "interleave must be false");
    bool                is_list = values && values->kind == AG__MIL_PARENS;
    const ag__mil_node *first   = is_list ? values->first : values;
    size_t              count   = 1;
    for (const ag__mil_node *node = first; is_list && node && node->next; node = node->next)
        count++;
    ag__id *ids = ag__arena_alloc(&im->func->arena, count, sizeof *ids);
    if (!ids) return ag__func_fail(im->func, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++, first = first ? first->next : NULL)
        ids[i] = ag__import_operand(im, first, "values");
    size_t axis = axis_argument(im, ag__shape_of(im->func, ids[0]).rank + stacks);
    for (size_t i = 0; stacks && i < count; i++)
        ids[i] = add_axes(im, ids[i], 1u << axis);
    return join(im, ids, count, axis);
}

/* ---- Element-wise ---- */

static ag__id plus(ag__importer *im, ag__id x, double term) {
    return ag__add(im->func, x, ag__scalar(im->func, term));
}

static ag__id import_cast(ag__importer *im, ag__id x) {
    im->element = string(im, "dtype", "");
    return x;
}

static ag__id import_pow(ag__importer *im, ag__id x) {
    double exponent;
    ag__id y = tensor(im, "y");
    if (ag__mil_read_number(argument(im, "y"), &exponent) &&
        ag__shape_of(im->func, y).rank <= ag__shape_of(im->func, x).rank)
        return ag__pow(im->func, x, exponent);
    return BEYOND_IR(im, "the exponent must be one constant number");
}

static ag__id import_sqrt(ag__importer *im, ag__id x) {
    return ag__pow(im->func, x, 0.5);
}

static ag__id import_rsqrt(ag__importer *im, ag__id x) {
    return ag__pow(im->func, plus(im, x, number(im, "epsilon", 1e-12)), -0.5);
}

static ag__id import_square(ag__importer *im, ag__id x) {
    return ag__mul(im->func, x, x);
}

/* Both approximations are x sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u). */
static ag__id import_gelu(ag__importer *im, ag__id x) {
    ag__func   *f    = im->func;
    const char *mode = string(im, "mode", "EXACT");
    ag__id      u;
    if (strcmp(mode, "SIGMOID_APPROXIMATION") == 0)
        u = ag__scale(f, x, 1.702);
    else if (strcmp(mode, "TANH_APPROXIMATION") == 0)
        u = ag__mul(f, x,
                    plus(im, ag__scale(f, ag__mul(f, x, x), 0.044715 * sqrt(8 / M_PI)), sqrt(8 / M_PI)));
    else
        return im->values ? BEYOND_IR(im, "mode must be TANH_APPROXIMATION or SIGMOID_APPROXIMATION") : x;
    return ag__mul(f, x, ag__unary(f, AG__OP_SIGMOID, u));
}

/* ---- Reductions ---- */

static ag__id reduce_over(ag__importer *im, ag__opcode code, ag__id x, unsigned axes) {
    for (size_t axis = AG__MAX_RANK; axis-- > 0;)
        if (axes >> axis & 1) x = ag__along(im->func, code, x, axis);
    return x;
}

static ag__id mean_over(ag__importer *im, ag__id x, unsigned axes) {
    ag__id    sum  = reduce_over(im, AG__OP_REDUCE_SUM, x, axes);
    ag__shape from = ag__shape_of(im->func, x), to = ag__shape_of(im->func, sum);
    return ag__scale(im->func, sum, (double)ag__shape_size(&to) / (double)ag__shape_size(&from));
}

static ag__id import_reduce(ag__importer *im, ag__id x) {
    const char *op   = im->statement->op;
    unsigned    axes = axes_argument(im, ag__shape_of(im->func, x).rank);
    if (ag__mil_is_one_of(op, "reduce_sum_square reduce_l2_norm")) x = ag__mul(im->func, x, x);
    ag__opcode code = strcmp(op, "reduce_max") == 0 ? AG__OP_REDUCE_MAX : AG__OP_REDUCE_SUM;
    x = strcmp(op, "reduce_mean") == 0 ? mean_over(im, x, axes) : reduce_over(im, code, x, axes);
    if (strcmp(op, "reduce_l2_norm") == 0) x = ag__pow(im->func, x, 0.5);
    return flag(im, "keep_dims") ? x : drop_axes(im, x, axes);
}

static ag__id import_softmax(ag__importer *im, ag__id x) {
    size_t rank = ag__shape_of(im->func, x).rank;
    size_t axis = argument(im, "axis") ? axis_argument(im, rank) : axis_from(im, -1, rank);
    return ag__along(im->func, AG__OP_SOFTMAX, x, axis);
}

/* gamma and beta have the normalised axes alone. */
static ag__id import_layer_norm(ag__importer *im, ag__id x) {
    ag__func *f    = im->func;
    size_t    rank = ag__shape_of(f, x).rank;
    unsigned  axes = axes_argument(im, rank), others = ~axes & ((1u << rank) - 1);
    ag__id    centred  = ag__sub(f, x, mean_over(im, x, axes));
    ag__id    variance = mean_over(im, ag__mul(f, centred, centred), axes);
    ag__id    y = ag__mul(f, centred, ag__pow(f, plus(im, variance, number(im, "epsilon", 1e-5)), -0.5));
    if (argument(im, "gamma")) y = ag__mul(f, y, add_axes(im, tensor(im, "gamma"), others));
    if (argument(im, "beta")) y = ag__add(f, y, add_axes(im, tensor(im, "beta"), others));
    return y;
}

/* ---- Matmuls ---- */

static ag__id raise_to_rank(ag__importer *im, ag__id x, size_t rank) {
    size_t present = ag__shape_of(im->func, x).rank;
    return present < rank ? add_axes(im, x, (1u << (rank - present)) - 1) : x;
}

/* A vector is a row on the left and a column on the right, and loses that axis afterwards. */
static ag__id matmul(ag__importer *im, ag__id x, bool transpose_x, ag__id y, bool transpose_y) {
    size_t x_rank = ag__shape_of(im->func, x).rank, y_rank = ag__shape_of(im->func, y).rank;
    size_t rank = ag__max(2, ag__max(x_rank, y_rank));
    if (x_rank == 0 || y_rank == 0) return WRONG(im, "a scalar is no matrix");
    x             = raise_to_rank(im, x, rank);
    y             = raise_to_rank(im, y, rank);
    ag__id result = ag__matmul(im->func, x, transpose_x && x_rank > 1, y, transpose_y || y_rank == 1);
    return drop_axes(im, result, (x_rank == 1 ? 1u << (rank - 2) : 0) | (y_rank == 1 ? 1u << (rank - 1) : 0));
}

static ag__id import_matmul(ag__importer *im, ag__id x) {
    ag__id y = tensor(im, "y");
    return matmul(im, x, flag(im, "transpose_x"), y, flag(im, "transpose_y"));
}

static ag__id import_linear(ag__importer *im, ag__id x) {
    ag__id y = matmul(im, x, false, tensor(im, "weight"), true);
    return argument(im, "bias") ? ag__add(im->func, y, tensor(im, "bias")) : y;
}

static bool all_are(ag__importer *im, const char *key, int64_t value) {
    ag__mil_integers numbers = argument(im, key) ? integers(im, key) : (ag__mil_integers){0};
    while (numbers.count && numbers.at[numbers.count - 1] == value)
        numbers.count--;
    return numbers.count == 0;
}

static ag__id import_conv(ag__importer *im, ag__id x) {
    ag__id    weight = tensor(im, "weight");
    ag__shape kernel = ag__shape_of(im->func, weight);
    bool      padded = strcmp(string(im, "pad_type", "valid"), "custom") == 0 && !all_are(im, "pad", 0);
    if (kernel.rank != 4 || kernel.dim[2] * kernel.dim[3] != 1 || padded || !all_are(im, "strides", 1) ||
        !all_are(im, "groups", 1))
        return BEYOND_IR(im, "the kernel must be 1x1, with strides 1, no padding and one group");
    ag__id y = ag__binary(im->func, AG__OP_CONV, x, weight);
    if (!argument(im, "bias")) return y;
    return ag__add(im->func, y,
                   ag__reshape(im->func, tensor(im, "bias"), ag__shape4(1, kernel.dim[0], 1, 1)));
}

static ag__id import_attention(ag__importer *im) {
    ag__id    query  = tensor(im, "query");
    ag__shape shape  = ag__shape_of(im->func, query);
    ag__id    scaled = ag__scale(im->func, query, 1 / sqrt((double)ag__shape_width(&shape)));
    ag__id    scores = matmul(im, scaled, false, tensor(im, "key"), true);
    if (argument(im, "attn_mask")) scores = ag__add(im->func, scores, tensor(im, "attn_mask"));
    size_t last    = axis_from(im, -1, ag__shape_of(im->func, scores).rank);
    ag__id weights = ag__along(im->func, AG__OP_SOFTMAX, scores, last);
    return matmul(im, weights, false, tensor(im, "value"), false);
}

/* ---- Dispatch ---- */

static const struct {
    const char *ops;
    ag__id (*import)(ag__importer *im, ag__id x);
} ops_of_x[] = {
    {"reshape", import_reshape},
    {"expand_dims", import_expand_dims},
    {"squeeze", import_squeeze},
    {"transpose", import_transpose},
    {"slice_by_size", import_slice_by_size},
    {"slice_by_index", import_slice_by_index},
    {"split", import_split},
    {"tile", import_tile},
    {"cast", import_cast},
    {"pow", import_pow},
    {"sqrt", import_sqrt},
    {"rsqrt", import_rsqrt},
    {"square", import_square},
    {"gelu", import_gelu},
    {"reduce_sum reduce_max reduce_mean reduce_sum_square reduce_l2_norm", import_reduce},
    {"softmax", import_softmax},
    {"layer_norm", import_layer_norm},
    {"matmul", import_matmul},
    {"linear", import_linear},
    {"conv", import_conv},
};

static const ag__opcode unary_ops[]  = {AG__OP_COPY, AG__OP_EXP, AG__OP_SIGMOID, AG__OP_TANH, AG__OP_SILU};
static const ag__opcode binary_ops[] = {AG__OP_ADD, AG__OP_SUB, AG__OP_MUL, AG__OP_DIV};

/* When only types are being checked, an op that the IR lacks passes for one with the same shape rule. */
static const char *stand_in_for(const char *op) {
    if (ag__mil_is_one_of(op, "relu abs log inverse clip sin cos erf")) return "identity";
    if (ag__mil_is_one_of(op, "maximum minimum pow")) return "add";
    return strcmp(op, "reduce_min") == 0 ? "reduce_sum" : op;
}

static ag__id last_result(ag__importer *im, const char *op) {
    for (size_t i = 0; i < AG__COUNT(ops_of_x); i++) {
        if (!ag__mil_is_one_of(op, ops_of_x[i].ops)) continue;
        ag__id x = tensor(im, "x");
        return x ? ops_of_x[i].import(im, x) : 0;
    }
    for (size_t i = 0; i < AG__COUNT(unary_ops); i++)
        if (strcmp(op, ag__op_name(unary_ops[i])) == 0)
            return ag__unary(im->func, unary_ops[i], tensor(im, "x"));
    for (size_t i = 0; i < AG__COUNT(binary_ops); i++) {
        if (strcmp(op, ag__op_name(binary_ops[i])) != 0) continue;
        ag__id x = tensor(im, "x");
        return ag__binary(im->func, binary_ops[i], x, tensor(im, "y"));
    }
    if (ag__mil_is_one_of(op, "concat stack")) return import_joining(im, strcmp(op, "stack") == 0);
    if (strcmp(op, "scaled_dot_product_attention") == 0) return import_attention(im);
    if (ag__mil_op_standing(op) == AG__MIL_NO_SUCH_OP) return WRONG(im, "MIL has no such op");
    return BEYOND_IR(im, "anegrad cannot run this op");
}

void ag__import_op(ag__importer *im) {
    const char *op = im->statement->op;
    ag__import_result(im, last_result(im, im->values ? op : stand_in_for(op)));
}
