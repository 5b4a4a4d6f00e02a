#include "ir/ir.h"

#include "ir/infer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static const struct {
    const char *name;
    size_t      n_operands;
    int         properties;
} OPS[] = {
#define AG_OP(id, name, n_operands, infer, properties) {name, n_operands, properties},
#include "ir/ops.def"
#undef AG_OP
};

const char *ag__op_name(ag__opcode code) {
    return OPS[code].name;
}

bool ag__op_is(ag__opcode code, int properties) {
    return (OPS[code].properties & properties) != 0;
}

/* ---- Shapes ---- */

bool ag__shape_equal(const ag__shape *a, const ag__shape *b) {
    return a->rank == b->rank && memcmp(a->dim, b->dim, a->rank * sizeof a->dim[0]) == 0;
}

size_t ag__shape_rows(const ag__shape *shape) {
    size_t rows = 1;
    for (size_t axis = 0; axis + 1 < shape->rank; axis++)
        rows = ag__size_mul(rows, shape->dim[axis]);
    return rows;
}

size_t ag__shape_width(const ag__shape *shape) {
    return shape->rank ? shape->dim[shape->rank - 1] : 1;
}

size_t ag__shape_size(const ag__shape *shape) {
    return ag__size_mul(ag__shape_rows(shape), ag__shape_width(shape));
}

ag__shape_string ag__shape_text(const ag__shape *shape) {
    ag__shape_string string = {"["};
    size_t           length = 1;
    for (size_t axis = 0; axis < ag__min(shape->rank, AG__MAX_RANK); axis++)
        length += (size_t)snprintf(string.text + length, sizeof string.text - length, axis ? ",%zu" : "%zu",
                                   shape->dim[axis]);
    string.text[length] = ']';
    return string;
}

/* ---- Functions ---- */

ag_status ag__func_create(const char *name, ag__func **out) {
    ag__func *func = *out = calloc(1, sizeof *func);
    ag__op   *null        = func ? AG__PUSH(&func->ops) : NULL;
    if (!null) {
        free(func);
        *out = NULL;
        return AG__NO_MEMORY();
    }
    snprintf(func->name, sizeof func->name, "%s", name);
    *null = (ag__op){.code = AG__OP_CONST, .shape = ag__shape4(1, 1, 1, 1)};
    return AG_OK;
}

void ag__func_destroy(ag__func *func) {
    if (!func) return;
    free(func->ops.items);
    free(func->inputs.items);
    free(func->outputs.items);
    ag__arena_free(&func->arena);
    free(func);
}

ag_status ag__func_status(const ag__func *func) {
    if (func->status == AG_OK) return AG_OK;
    return AG__FAIL(func->status, "%s%s%s", func->name, *func->name ? ": " : "", func->message);
}

ag__id ag__func_fail(ag__func *func, ag_status status, const char *format, ...) {
    if (func->status != AG_OK) return 0;
    func->status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(func->message, sizeof func->message, format, arguments);
    va_end(arguments);
    return 0;
}

/* As bytes, so that no new attribute can be overlooked. */
bool ag__attrs_equal(const ag__attrs *a, const ag__attrs *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

bool ag__op_equal(const ag__op *a, const ag__op *b) {
    return a->code == b->code && a->n_operands == b->n_operands &&
           memcmp(a->operands, b->operands, a->n_operands * sizeof a->operands[0]) == 0 &&
           ag__attrs_equal(&a->attrs, &b->attrs) && ag__shape_equal(&a->shape, &b->shape) &&
           a->data == b->data;
}

static bool ports_equal(const ag__ports *a, const ag__ports *b) {
    if (a->count != b->count) return false;
    for (size_t i = 0; i < a->count; i++) {
        const ag__port *x = &a->items[i], *y = &b->items[i];
        if (x->value != y->value || x->dtype != y->dtype || x->format != y->format || x->pitch != y->pitch)
            return false;
    }
    return true;
}

bool ag__func_equal(const ag__func *a, const ag__func *b) {
    if (a->ops.count != b->ops.count) return false;
    for (size_t id = 1; id < a->ops.count; id++)
        if (!ag__op_equal(&a->ops.items[id], &b->ops.items[id])) return false;
    return ports_equal(&a->inputs, &b->inputs) && ports_equal(&a->outputs, &b->outputs);
}

/* Multiply-adds for each element of the result. Attention's backward pass has four matmuls, twice
 * its forward pass; making the probabilities again is not counted. */
static double op_depth(const ag__func *func, const ag__op *op) {
    ag__shape x = ag__shape_of(func, op->operands[0]);
    switch (op->code) {
    case AG__OP_MATMUL: return (double)x.dim[x.rank - 1 - op->attrs.transpose_x];
    case AG__OP_CONV:
    case AG__OP_LINEAR_DX: return (double)x.dim[1];
    case AG__OP_LINEAR:
    case AG__OP_LINEAR_DW: return (double)x.dim[3];
    case AG__OP_ATTENTION:
    case AG__OP_CACHED_ATTENTION: return (double)x.dim[3] / (double)op->attrs.batch + 1;
    case AG__OP_ATTENTION_DQ: return 2 * ((double)x.dim[3] / (double)op->attrs.batch + 1);
    default: return 0;
    }
}

double ag__op_flops(const ag__func *func, const ag__op *op) {
    return 2 * op_depth(func, op) * (double)ag__shape_size(&op->shape);
}

double ag__func_flops(const ag__func *func) {
    double flops = 0;
    for (size_t id = 1; id < func->ops.count; id++)
        flops += ag__op_flops(func, &func->ops.items[id]);
    return flops;
}

/* ---- Making ops ---- */

static ag__id refuse(ag__func *func, const ag__op *op, const ag__shape *operands, const char *fault) {
    char   text[AG__MAX_OPERANDS * (sizeof(ag__shape_string) + 2)] = "";
    size_t length                                                  = 0;
    for (size_t i = 0; i < op->n_operands; i++)
        length += (size_t)snprintf(text + length, sizeof text - length, i ? ", %s" : "%s",
                                   ag__shape_text(&operands[i]).text);
    bool is_given = op->code == AG__OP_RESHAPE || op->code == AG__OP_SLICE || op->n_operands == 0;
    return ag__func_fail(func, AG_ERR_INVALID, "%s%s%s(%s)%s%s: %s", ag__op_name(op->code),
                         op->name ? " " : "", op->name ? op->name : "", text, is_given ? " to " : "",
                         is_given ? ag__shape_text(&op->shape).text : "", fault);
}

static ag__id find_equal(const ag__func *func, const ag__op *op) {
    if (!func->merges_equal_ops || op->code == AG__OP_INPUT) return 0;
    for (size_t id = 1; id < func->ops.count; id++)
        if (ag__op_equal(&func->ops.items[id], op)) return (ag__id)id;
    return 0;
}

ag__id ag__emit(ag__func *func, ag__op op) {
    if (func->status != AG_OK) return 0;
    const char *name = ag__op_name(op.code);
    if (ag__op_is(op.code, AG__VARIADIC) ? op.n_operands < 2 || op.n_operands > AG__MAX_OPERANDS
                                         : op.n_operands != OPS[op.code].n_operands + op.attrs.has_layout)
        return ag__func_fail(func, AG_ERR_INVALID, "%s cannot take %zu operands", name, op.n_operands);

    ag__shape operands[AG__MAX_OPERANDS] = {{0}};
    for (size_t i = 0; i < op.n_operands; i++) {
        if (op.operands[i] == 0 || op.operands[i] >= func->ops.count)
            return ag__func_fail(func, AG_ERR_INVALID, "%s: operand %zu is no value of this kernel", name,
                                 i + 1);
        operands[i] = ag__shape_of(func, op.operands[i]);
    }
    const char *fault = ag__infer(&op, operands);
    if (fault) return refuse(func, &op, operands, fault);

    ag__id equal = find_equal(func, &op);
    if (equal) return equal;
    ag__op *slot = AG__PUSH(&func->ops);
    if (!slot) return ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    *slot = op;
    return (ag__id)(func->ops.count - 1);
}

static void add_port(ag__func *func, ag__ports *ports, const char *name, ag__id value, ag__dtype dtype) {
    if (value == 0 || value >= func->ops.count)
        ag__func_fail(func, AG_ERR_INVALID, "port \"%s\" is given no value of this kernel", name);
    if (strlen(name) >= AG__NAME_BYTES)
        ag__func_fail(func, AG_ERR_UNSUPPORTED, "port \"%s\" has a name of more than %d bytes", name,
                      AG__NAME_BYTES - 1);
    if (func->status != AG_OK) return;
    ag__port *port = AG__PUSH(ports);
    if (!port) {
        ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
        return;
    }
    *port =
        (ag__port){.value = value, .dtype = dtype, .pitch = ag__shape_width(&func->ops.items[value].shape)};
    snprintf(port->name, sizeof port->name, "%s", name);
}

ag__id ag__input(ag__func *func, const char *name, ag__shape shape, ag__dtype dtype) {
    ag__id id = ag__emit(func, (ag__op){.code = AG__OP_INPUT, .shape = shape});
    add_port(func, &func->inputs, name, id, dtype);
    return func->status == AG_OK ? id : 0;
}

void ag__output(ag__func *func, const char *name, ag__id value, ag__dtype dtype) {
    add_port(func, &func->outputs, name, value, dtype);
}

ag__id ag__scalar(ag__func *func, double number) {
    return ag__emit(func, (ag__op){.code = AG__OP_CONST, .attrs.number = number});
}

ag__id ag__constant(ag__func *func, ag__shape shape, const void *borrowed_data, ag__dtype dtype) {
    return ag__emit(
        func, (ag__op){.code = AG__OP_CONST, .shape = shape, .data = borrowed_data, .data_dtype = dtype});
}

ag__id ag__unary(ag__func *func, ag__opcode code, ag__id x) {
    return ag__emit(func, (ag__op){.code = code, .n_operands = 1, .operands = {x}});
}

ag__id ag__binary(ag__func *func, ag__opcode code, ag__id x, ag__id y) {
    return ag__emit(func, (ag__op){.code = code, .n_operands = 2, .operands = {x, y}});
}

ag__id ag__ternary(ag__func *func, ag__opcode code, ag__id x, ag__id y, ag__id z) {
    return ag__emit(func, (ag__op){.code = code, .n_operands = 3, .operands = {x, y, z}});
}

ag__id ag__add(ag__func *func, ag__id x, ag__id y) {
    return ag__binary(func, AG__OP_ADD, x, y);
}

ag__id ag__sub(ag__func *func, ag__id x, ag__id y) {
    return ag__binary(func, AG__OP_SUB, x, y);
}

ag__id ag__mul(ag__func *func, ag__id x, ag__id y) {
    return ag__binary(func, AG__OP_MUL, x, y);
}

ag__id ag__scale(ag__func *func, ag__id x, double factor) {
    return factor == 1 ? x : ag__mul(func, x, ag__scalar(func, factor));
}

ag__id ag__pow(ag__func *func, ag__id x, double exponent) {
    return ag__emit(func,
                    (ag__op){.code = AG__OP_POW, .n_operands = 1, .operands = {x}, .attrs.number = exponent});
}

ag__id ag__along(ag__func *func, ag__opcode code, ag__id x, size_t axis) {
    return ag__emit(func, (ag__op){.code = code, .n_operands = 1, .operands = {x}, .attrs.axis = axis});
}

ag__id ag__reshape(ag__func *func, ag__id x, ag__shape shape) {
    if (x < func->ops.count && ag__op_at(func, x)->code == AG__OP_RESHAPE)
        x = ag__op_at(func, x)->operands[0];
    if (x && x < func->ops.count && ag__shape_equal(&ag__op_at(func, x)->shape, &shape)) return x;
    return ag__emit(func, (ag__op){.code = AG__OP_RESHAPE, .n_operands = 1, .operands = {x}, .shape = shape});
}

/* The shape of x, if it has that axis; otherwise an error is recorded. */
static bool shape_with_axis(ag__func *func, const ag__op *op, size_t axis, ag__shape *shape) {
    *shape = ag__shape_of(func, op->operands[0] < func->ops.count ? op->operands[0] : 0);
    if (axis < shape->rank) return true;
    ag__func_fail(func, AG_ERR_INVALID, "%s(%s): there is no axis %zu", ag__op_name(op->code),
                  ag__shape_text(shape).text, axis);
    return false;
}

ag__id ag__swap_axes(ag__func *func, ag__id x, size_t axis_a, size_t axis_b) {
    ag__op    op = {.code = AG__OP_TRANSPOSE, .n_operands = 1, .operands = {x}};
    ag__shape shape;
    if (!shape_with_axis(func, &op, ag__max(axis_a, axis_b), &shape)) return 0;
    for (size_t axis = 0; axis < shape.rank; axis++)
        op.attrs.index[axis] = axis == axis_a ? axis_b : axis == axis_b ? axis_a : axis;
    return ag__emit(func, op);
}

ag__id ag__slice(ag__func *func, ag__id x, size_t axis, size_t begin, size_t size) {
    ag__op op = {.code = AG__OP_SLICE, .n_operands = 1, .operands = {x}};
    if (!shape_with_axis(func, &op, axis, &op.shape)) return 0;
    if (x && x < func->ops.count && begin == 0 && size == op.shape.dim[axis]) return x;
    op.attrs.index[axis] = begin;
    op.shape.dim[axis]   = size;
    return ag__emit(func, op);
}

ag__id ag__concat(ag__func *func, const ag__id *values, size_t n_values, size_t axis) {
    if (n_values == 1) return values[0];
    ag__op op  = {.code = AG__OP_CONCAT, .attrs.axis = axis};
    size_t run = ag__max(1, ag__ceil_div(n_values, AG__MAX_OPERANDS)); /* values to an operand */
    for (size_t first = 0; first < n_values; first += run)
        op.operands[op.n_operands++] = ag__concat(func, values + first, ag__min(run, n_values - first), axis);
    return ag__emit(func, op);
}

ag__id ag__matmul(ag__func *func, ag__id x, bool transpose_x, ag__id y, bool transpose_y) {
    return ag__emit(func, (ag__op){.code       = AG__OP_MATMUL,
                                   .n_operands = 2,
                                   .operands   = {x, y},
                                   .attrs      = {.transpose_x = transpose_x, .transpose_y = transpose_y}});
}

ag__id ag__func_copy_value(ag__func *to, const ag__func *from, ag__id value, ag__id *map) {
    if (map[value] || to->status != AG_OK) return map[value];
    ag__op op = *ag__op_at(from, value);
    for (size_t i = 0; i < op.n_operands; i++)
        op.operands[i] = ag__func_copy_value(to, from, op.operands[i], map);
    return map[value] = ag__emit(to, op);
}
