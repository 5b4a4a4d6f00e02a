/* The builder's errors, ports and constants. */
#include "graph/builder.h"

#include "base/options.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

void *ag_builder_user(const ag_builder *b) {
    return b->user;
}

int64_t ag_builder_layer(const ag_builder *b) {
    return b->node ? b->node->layer : 0;
}

void ag_builder_fail(ag_builder *b, ag_status status, const char *format, ...) {
    char    message[sizeof b->func->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format ? format : "the node failed", arguments);
    va_end(arguments);
    ag__func_fail(b->func, status == AG_OK ? AG_ERR_INVALID : status, "%s", message);
}

bool ag__builder_has_name(ag_builder *b, const char *function, const char *name) {
    if (!name) ag__func_fail(b->func, AG_ERR_INVALID, "%s: the name is NULL", function);
    return b->func->status == AG_OK && name;
}

bool ag__builder_options(ag_builder *b, const void *given, void *options, size_t size_bytes,
                         const char *type) {
    ag_status status = ag__options_read(given, options, size_bytes, type);
    if (status != AG_OK) ag__func_fail(b->func, status, "%s", ag_last_error());
    return b->func->status == AG_OK;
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
