/* The builder's primitive ops. */
#include "graph/builder.h"

#include <math.h>

ag_val ag_add(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__add(b->func, x.id, y.id)};
}

ag_val ag_sub(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__sub(b->func, x.id, y.id)};
}

ag_val ag_mul(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__mul(b->func, x.id, y.id)};
}

ag_val ag_div(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__binary(b->func, AG__OP_DIV, x.id, y.id)};
}

ag_val ag_scale(ag_builder *b, ag_val x, double factor) {
    if (!isfinite(factor)) ag__func_fail(b->func, AG_ERR_INVALID, "a factor must be finite");
    return (ag_val){ag__scale(b->func, x.id, factor)};
}

ag_val ag_pow(ag_builder *b, ag_val x, double exponent) {
    if (!isfinite(exponent)) ag__func_fail(b->func, AG_ERR_INVALID, "an exponent must be finite");
    return (ag_val){ag__pow(b->func, x.id, exponent)};
}

ag_val ag_exp(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_EXP, x.id)};
}

ag_val ag_sigmoid(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_SIGMOID, x.id)};
}

ag_val ag_tanh(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_TANH, x.id)};
}

ag_val ag_silu(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_SILU, x.id)};
}

ag_val ag_gelu(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_GELU, x.id)};
}

ag_val ag_gelu_tanh(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_GELU_TANH, x.id)};
}

ag_val ag_log(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_LOG, x.id)};
}

ag_val ag_relu(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_RELU, x.id)};
}

ag_val ag_abs(ag_builder *b, ag_val x) {
    return (ag_val){ag__unary(b->func, AG__OP_ABS, x.id)};
}

ag_val ag_activation(ag_builder *b, const char *name, ag_val x) {
    static const struct {
        const char *name;
        ag_val (*apply)(ag_builder *b, ag_val x);
    } KNOWN[] = {{"silu", ag_silu},          {"swish", ag_silu},          {"gelu", ag_gelu},
                 {"gelu_new", ag_gelu_tanh}, {"gelu_fast", ag_gelu_tanh}, {"gelu_pytorch_tanh", ag_gelu_tanh},
                 {"relu", ag_relu}};
    if (!ag__builder_has_name(b, "ag_activation", name)) return (ag_val){0};
    for (size_t i = 0; i < AG__COUNT(KNOWN); i++)
        if (strcmp(name, KNOWN[i].name) == 0) return KNOWN[i].apply(b, x);
    return (ag_val){
        ag__func_fail(b->func, AG_ERR_UNSUPPORTED,
                      "the activation \"%.200s\" is not supported; the choices are silu, swish, gelu, "
                      "gelu_new, gelu_fast, gelu_pytorch_tanh and relu",
                      name)};
}

ag_val ag_maximum(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__binary(b->func, AG__OP_MAXIMUM, x.id, y.id)};
}

ag_val ag_minimum(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__binary(b->func, AG__OP_MINIMUM, x.id, y.id)};
}

ag_val ag_clamp(ag_builder *b, ag_val x, double low, double high) {
    if (!(low <= high))
        ag__func_fail(b->func, AG_ERR_INVALID, "ag_clamp: the bounds %g and %g are not in order", low, high);
    ag__id lower = ag__scalar(b->func, low);
    return (ag_val){ag__ternary(b->func, AG__OP_CLAMP, x.id, lower, ag__scalar(b->func, high))};
}

ag_val ag_select(ag_builder *b, ag_val condition, ag_val x, ag_val y) {
    return (ag_val){ag__ternary(b->func, AG__OP_SELECT, condition.id, x.id, y.id)};
}

ag_val ag_mean(ag_builder *b, ag_val x, size_t axis) {
    return (ag_val){ag__along(b->func, AG__OP_REDUCE_MEAN, x.id, axis)};
}

ag_val ag_sum(ag_builder *b, ag_val x, size_t axis) {
    return (ag_val){ag__along(b->func, AG__OP_REDUCE_SUM, x.id, axis)};
}

ag_val ag_softmax(ag_builder *b, ag_val x, size_t axis) {
    return (ag_val){ag__along(b->func, AG__OP_SOFTMAX, x.id, axis)};
}

ag_val ag_matmul(ag_builder *b, ag_val x, ag_val y) {
    return (ag_val){ag__matmul(b->func, x.id, false, y.id, false)};
}

ag_val ag_reshape(ag_builder *b, ag_val x, size_t n, size_t c, size_t h, size_t w) {
    return (ag_val){ag__reshape(b->func, x.id, ag__shape4(n, c, h, w))};
}

ag_val ag_transpose(ag_builder *b, ag_val x, size_t axis_a, size_t axis_b) {
    return (ag_val){ag__swap_axes(b->func, x.id, axis_a, axis_b)};
}

ag_val ag_slice(ag_builder *b, ag_val x, size_t axis, size_t begin, size_t size) {
    return (ag_val){ag__slice(b->func, x.id, axis, begin, size)};
}

ag_val ag_concat(ag_builder *b, ag_val x, ag_val y, size_t axis) {
    return (ag_val){ag__concat(b->func, (ag__id[]){x.id, y.id}, 2, axis)};
}
