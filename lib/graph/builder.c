/* The builder's ports, config and primitives. */
#include "graph/builder.h"

#include <math.h>

void *ag_builder_user(const ag_builder *b) {
    return b->user;
}

bool ag__builder_has_name(ag_builder *b, const char *function, const char *name) {
    if (!name) ag__func_fail(b->func, AG_ERR_INVALID, "%s: the name is NULL", function);
    return b->func->status == AG_OK && name;
}

/* ---- The config ---- */

static const cJSON *setting(ag_builder *b, const char *key) {
    if (!ag__builder_has_name(b, "config", key) || !b->graph) return NULL;
    const cJSON *item = cJSON_GetObjectItemCaseSensitive(b->graph->settings, key);
    return cJSON_IsNull(item) ? NULL : item;
}

size_t ag_config_size(ag_builder *b, const char *key) {
    const cJSON *item  = setting(b, key);
    double       value = item && cJSON_IsNumber(item) ? item->valuedouble : 0;
    if (value >= 1 && value <= INT32_MAX && value == floor(value)) return (size_t)value;
    if (key)
        ag__func_fail(b->func, AG_ERR_INVALID, "the config's \"%s\" %s", key,
                      item ? "must be a positive integer" : "is missing");
    return 1; /* safe to divide by */
}

double ag_config_number(ag_builder *b, const char *key, double fallback) {
    const cJSON *item = setting(b, key);
    if (item && cJSON_IsNumber(item)) return item->valuedouble;
    if (item) ag__func_fail(b->func, AG_ERR_INVALID, "the config's \"%s\" must be a number", key);
    return fallback;
}

int ag_config_flag(ag_builder *b, const char *key) {
    const cJSON *item = setting(b, key);
    if (item && !cJSON_IsBool(item))
        ag__func_fail(b->func, AG_ERR_INVALID, "the config's \"%s\" must be true or false", key);
    return cJSON_IsTrue(item);
}

/* ---- Ports ---- */

const ag__port *ag__find_port(const ag__ports *ports, const char *name) {
    for (size_t i = 0; i < ports->count; i++)
        if (strcmp(ports->items[i].name, name) == 0) return &ports->items[i];
    return NULL;
}

ag_val ag_input(ag_builder *b, const char *name) {
    if (!ag__builder_has_name(b, "ag_input", name)) return (ag_val){0};
    const ag__port *port = *name ? ag__find_port(&b->func->inputs, name) : NULL;
    return (ag_val){port ? port->value
                         : ag__func_fail(b->func, AG_ERR_INVALID, "there is no input \"%s\"", name)};
}

void ag_output(ag_builder *b, const char *name, ag_val value) {
    if (!ag__builder_has_name(b, "ag_output", name)) return;
    if (ag__find_port(&b->func->outputs, name))
        ag__func_fail(b->func, AG_ERR_INVALID, "output \"%s\" is given twice", name);
    ag__output(b->func, name, value.id, AG__F32);
}

ag_val ag_scalar(ag_builder *b, double value) {
    if (!isfinite(value)) ag__func_fail(b->func, AG_ERR_INVALID, "a constant must be finite");
    return (ag_val){ag__emit(
        b->func, (ag__op){.code = AG__OP_CONST, .shape = ag__shape4(1, 1, 1, 1), .attrs.number = value})};
}

size_t ag_dim(ag_builder *b, ag_val x, size_t axis) {
    if (x.id && x.id < b->func->ops.count && axis < 4) return ag__op_at(b->func, x.id)->shape.dim[axis];
    ag__func_fail(b->func, AG_ERR_INVALID, "ag_dim: %s",
                  axis < 4 ? "no value of this kernel" : "the axes are 0 to 3");
    return 1;
}

/* ---- Primitives ---- */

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
