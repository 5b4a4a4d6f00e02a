#include "ir/infer.h"

#include "ir/attention.h"

static bool is_activation(const ag__shape *shape) {
    return shape->rank == 4 && shape->dim[0] == 1 && shape->dim[2] == 1;
}

static bool are_activations(const ag__op *op, const ag__shape *in) {
    for (size_t i = 0; i < op->n_operands; i++)
        if (!is_activation(&in[i])) return false;
    return true;
}

static const char NOT_ACTIVATIONS[] = "each operand must be [1,C,1,N]";

static const char *give(ag__op *op, size_t channels, size_t columns) {
    op->shape = ag__shape4(1, channels, 1, columns);
    return NULL;
}

static const char *infer_given(ag__op *op, const ag__shape *in) {
    (void)op, (void)in;
    return NULL;
}

static const char *infer_first(ag__op *op, const ag__shape *in) {
    op->shape = in[0];
    return NULL;
}

static const char *infer_scalar(ag__op *op, const ag__shape *in) {
    (void)in;
    return give(op, 1, 1);
}

/* NumPy's rule, on all but the last `n_excluded` axes of shapes aligned at their ends. */
static bool broadcast(ag__shape *out, const ag__shape *a, const ag__shape *b, size_t n_excluded) {
    ag__shape result = {.rank = ag__max(a->rank, b->rank)};
    for (size_t from_end = n_excluded + 1; from_end <= result.rank; from_end++) {
        size_t x = from_end <= a->rank ? a->dim[a->rank - from_end] : 1;
        size_t y = from_end <= b->rank ? b->dim[b->rank - from_end] : 1;
        if (x != y && x != 1 && y != 1) return false;
        result.dim[result.rank - from_end] = ag__max(x, y);
    }
    *out = result;
    return true;
}

static const char *infer_broadcast(ag__op *op, const ag__shape *in) {
    op->shape = in[0];
    for (size_t i = 1; i < op->n_operands; i++)
        if (!broadcast(&op->shape, &op->shape, &in[i], 0))
            return "the extents on each axis must be equal, or one of them 1";
    return NULL;
}

static const char *infer_reshape(ag__op *op, const ag__shape *in) {
    return ag__shape_size(&op->shape) == ag__shape_size(in) ? NULL
                                                            : "the number of elements must stay the same";
}

static const char *infer_transpose(ag__op *op, const ag__shape *in) {
    unsigned seen = 0;
    op->shape     = *in;
    for (size_t axis = 0; axis < in->rank; axis++) {
        size_t source = op->attrs.index[axis];
        if (source >= in->rank || (seen >> source & 1)) return "the permutation must name each axis once";
        seen |= 1u << source;
        op->shape.dim[axis] = in->dim[source];
    }
    return NULL;
}

static const char *infer_slice(ag__op *op, const ag__shape *in) {
    if (op->shape.rank != in->rank) return "the slice must have the operand's rank";
    for (size_t axis = 0; axis < in->rank; axis++)
        if (ag__size_add(op->attrs.index[axis], op->shape.dim[axis]) > in->dim[axis])
            return "the slice reaches past the end";
    return NULL;
}

static const char *infer_softmax(ag__op *op, const ag__shape *in) {
    op->shape = *in;
    return op->attrs.axis < in->rank ? NULL : "there is no such axis";
}

static const char *infer_reduce(ag__op *op, const ag__shape *in) {
    const char *fault = infer_softmax(op, in);
    if (!fault) op->shape.dim[op->attrs.axis] = 1;
    return fault;
}

static const char *infer_concat(ag__op *op, const ag__shape *in) {
    const char *fault = infer_softmax(op, in);
    size_t      axis  = op->attrs.axis;
    for (size_t i = 1; i < op->n_operands && !fault; i++) {
        ag__shape others = in[i];
        others.dim[axis] = in[0].dim[axis];
        if (!ag__shape_equal(&others, &in[0])) return "the other axes must agree";
        op->shape.dim[axis] = ag__size_add(op->shape.dim[axis], in[i].dim[axis]);
    }
    return fault;
}

static const char *infer_matmul(ag__op *op, const ag__shape *in) {
    if (in[0].rank < 2 || in[1].rank < 2) return "each operand needs two axes or more";
    const size_t *x = &in[0].dim[in[0].rank - 2], *y = &in[1].dim[in[1].rank - 2];
    bool          flip_x = op->attrs.transpose_x, flip_y = op->attrs.transpose_y;
    if (x[!flip_x] != y[flip_y]) return "the inner sizes differ";
    if (!broadcast(&op->shape, &in[0], &in[1], 2)) return "the leading axes must be equal, or one of them 1";
    op->shape.dim[op->shape.rank - 2] = x[flip_x];
    op->shape.dim[op->shape.rank - 1] = y[!flip_y];
    return NULL;
}

static const char *infer_conv(ag__op *op, const ag__shape *in) {
    if (in[0].rank != 4 || in[1].rank != 4 || in[1].dim[2] != 1 || in[1].dim[3] != 1)
        return "the input must be [n,in,h,w] and the weight [out,in,1,1]";
    op->shape        = in[0];
    op->shape.dim[1] = in[1].dim[0];
    return in[0].dim[1] == in[1].dim[1] ? NULL : "the input channels differ";
}

static const char *infer_linear(ag__op *op, const ag__shape *in) {
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (in[0].dim[3] != in[1].dim[1]) return "the input must have as many channels as the weight has columns";
    return give(op, in[0].dim[1], in[1].dim[3]);
}

static const char *infer_linear_dx(ag__op *op, const ag__shape *in) {
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (in[0].dim[1] != in[1].dim[1]) return "the gradient must have as many channels as the weight has rows";
    return give(op, in[0].dim[3], in[1].dim[3]);
}

static const char *infer_linear_dw(ag__op *op, const ag__shape *in) {
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (in[0].dim[3] != in[1].dim[3]) return "the token counts differ";
    return give(op, in[1].dim[1], in[0].dim[1]);
}

static const char *infer_norm(ag__op *op, const ag__shape *in) {
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (in[1].dim[3] != 1 || in[0].dim[1] % in[1].dim[1]) return "the gain's length must divide the channels";
    if (op->n_operands == 3 && !ag__shape_equal(&in[0], &in[2]))
        return "the gradient must have the input's shape";
    if (!(op->attrs.number >= 0)) return "epsilon must not be negative";
    return infer_first(op, in);
}

static const char *infer_norm_dgain(ag__op *op, const ag__shape *in) {
    const char *fault = infer_norm(op, in);
    op->shape         = in[1];
    return fault;
}

static const char *infer_rope(ag__op *op, const ag__shape *in) {
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (!ag__shape_equal(&in[1], &in[2]) || in[0].dim[3] != in[1].dim[3]) return "the token counts differ";
    if (in[0].dim[1] % (op->attrs.heads ? op->attrs.heads : 2 * in[1].dim[1]))
        return "the head size must divide the channels";
    if (2 * in[1].dim[1] > ag__rope_head_dim(op, in[0].dim[1], in[1].dim[1]))
        return "more channels are rotated than a head has";
    return infer_first(op, in);
}

static const char *infer_attention(ag__op *op, const ag__shape *in) {
    size_t heads = op->attrs.heads, channels = in[0].dim[1], kv_channels = in[1].dim[1];
    if (!are_activations(op, in)) return NOT_ACTIVATIONS;
    if (!ag__shape_equal(&in[1], &in[2])) return "keys and values must have one shape";
    if (!heads || channels % heads) return "the number of heads must divide the query's channels";
    if (kv_channels % (channels / heads) || channels % kv_channels)
        return "keys must have whole heads, whose number divides the query's";
    if (in[0].dim[3] != in[1].dim[3]) return "the token counts differ";
    if (!op->attrs.batch || in[0].dim[3] % op->attrs.batch) return "the batch must divide the tokens";
    const ag__shape *layout = &in[op->n_operands - 1];
    if (op->attrs.has_layout &&
        (op->attrs.batch != 1 || layout->dim[1] != AG__LAYOUT_ROWS || layout->dim[3] != in[0].dim[3]))
        return "the layout does not match the tokens";
    if (op->n_operands - op->attrs.has_layout == 4 && !ag__shape_equal(&in[0], &in[3]))
        return "the gradient must have the query's shape";
    return infer_first(op, in);
}

static const char *infer_attention_kv(ag__op *op, const ag__shape *in) {
    const char *fault = infer_attention(op, in);
    op->shape         = in[1];
    return fault;
}

static const char *infer_cached_attention(ag__op *op, const ag__shape *in) {
    if (!op->attrs.has_layout || !op->attrs.capacity) return "a cache needs a layout and a capacity";
    if (!ag__shape_equal(&in[3], &in[4]) || in[3].dim[1] != in[1].dim[1] || in[3].dim[3] % op->attrs.capacity)
        return "the cache does not match the keys and the capacity";
    return infer_attention(op, in);
}

static const char *infer_gather(ag__op *op, const ag__shape *in) {
    return are_activations(op, in) ? give(op, in[0].dim[3], in[1].dim[3]) : NOT_ACTIVATIONS;
}

static const char *infer_dequantize(ag__op *op, const ag__shape *in) {
    return are_activations(op, in) ? infer_first(op, in) : NOT_ACTIVATIONS;
}

static const char *infer_gather_columns(ag__op *op, const ag__shape *in) {
    return are_activations(op, in) ? give(op, in[0].dim[1], in[1].dim[3]) : NOT_ACTIVATIONS;
}

static const char *infer_per_token(ag__op *op, const ag__shape *in) {
    return are_activations(op, in) ? give(op, 1, in[0].dim[3]) : NOT_ACTIVATIONS;
}

const char *ag__infer(ag__op *op, const ag__shape *operands) {
    static const char *(*const rules[])(ag__op *, const ag__shape *) = {
#define AG_OP(id, name, n_operands, infer, properties) infer,
#include "ir/ops.def"
#undef AG_OP
    };
    const char *fault = op->shape.rank > AG__MAX_RANK ? "the rank is above 5" : rules[op->code](op, operands);
    if (fault) return fault;
    size_t size = ag__shape_size(&op->shape);
    if (size == 0) return "an extent is 0";
    return size > (size_t)1 << 40 ? "the result has more than 2^40 elements" : NULL;
}
