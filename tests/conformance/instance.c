/* Turns a row of the table into a function and its inputs. */
#include "base/random.h"
#include "conformance/cases.h"

#include <stdio.h>
#include <stdlib.h>

static ag__shape parse_shape(const char **text, size_t n) {
    ag__shape shape         = {0};
    bool      is_activation = **text == '(';
    for (char *end; !strchr("])", **text) && (*text)[1] != ']'; *text = end) {
        size_t extent = strtoul(*text + 1, &end, 10);
        if (*end == 'n') extent = (extent ? extent : 1) * n, end++;
        shape.dim[shape.rank++] = extent;
    }
    *text += shape.rank ? 1 : 2;
    return is_activation ? ag__shape4(1, shape.dim[0], 1, shape.dim[1]) : shape;
}

static double draw(instance *it, const op_case *c, char kind, size_t index) {
    static const double EXTREMES[] = {0,   -0.0, 1e-15, -1e-4, 0.25,  -0.25,  20,       -20,       87,
                                      -87, 89,   -104,  1e4,   65280, -65280, INFINITY, -INFINITY, NAN};
    switch (kind) {
    case '+': return 0.25 + 2 * ag__random_uniform(&it->seed);
    case '*': return 30 * ag__random_normal(&it->seed);
    case '!': return EXTREMES[index % AG__COUNT(EXTREMES)];
    case 'i': return (double)(ag__random(&it->seed) % c->limit);
    case 't': return index % 4 == 3 ? -1 : (double)(ag__random(&it->seed) % c->limit);
    case 'p':
    case 'd': return 0; /* drawn as a whole */
    default: return ag__random_normal(&it->seed);
    }
}

static ag__dtype next_dtype(const instance *it, const variant *v) {
    return v->dtypes[it->func->inputs.count % AG__COUNT(v->dtypes)];
}

static ag__id add_input(instance *it, const variant *v, ag__shape shape, char kind) {
    size_t index     = it->func->inputs.count;
    it->kinds[index] = kind;
    ag__id x         = ag__input(it->func, "x", shape, strchr("itpd", kind) ? AG__I32 : next_dtype(it, v));
    if (shape.rank) it->func->inputs.items[index].pitch += v->padding;
    return x;
}

static ag__id add_constant(instance *it, const op_case *c, ag__shape shape, char kind) {
    uint16_t *data = ag__arena_alloc(&it->func->arena, ag__shape_size(&shape), sizeof *data);
    REQUIRE(data);
    for (size_t i = 0; i < ag__shape_size(&shape); i++)
        data[i] = ag__float_to_f16((float)draw(it, c, kind, i));
    return ag__constant(it->func, shape, data, AG__F16);
}

static ag__id add_operand(instance *it, const op_case *c, const variant *v, ag__shape shape, char kind,
                          bool is_first) {
    if (kind == '=')
        return ag__emit(it->func, (ag__op){.code = AG__OP_CONST, .shape = shape, .attrs.number = 1.5});
    if (strchr("itpd", kind) || shape.rank < 2) return add_input(it, v, shape, kind);
    if (v->operands == CONSTANT && is_first) return add_constant(it, c, shape, kind);
    size_t    last = shape.rank - 1, other = shape.rank > 2 ? 1 : 0;
    ag__shape stored = shape;
    if (v->operands == TRANSPOSED) {
        stored.dim[last] = shape.dim[other], stored.dim[other] = shape.dim[last];
        return ag__swap_axes(it->func, add_input(it, v, stored, kind), other, last);
    }
    if (v->operands != SLICED) return add_input(it, v, shape, kind);
    stored.dim[other] += 1, stored.dim[last] += 3;
    ag__id x = ag__slice(it->func, add_input(it, v, stored, kind), other, 1, shape.dim[other]);
    return ag__slice(it->func, x, last, 1, shape.dim[last]);
}

instance instance_create(const op_case *c, size_t n, const variant *v) {
    instance it = {.seed = ag__hash_bytes(n, c->operands, strlen(c->operands))};
    snprintf(it.name, sizeof it.name, "%s %s with n = %zu, %s", ag__op_name(c->code), c->operands, n,
             v->name);
    assert_ok(ag__func_create("case", &it.func));
    ag__op op = {.code = c->code, .attrs = c->attrs};
    for (const char *text = c->operands; *text; text += *text == ' ') {
        if (*text == '>') {
            text += 2;
            op.shape = parse_shape(&text, n);
            break;
        }
        ag__shape shape = parse_shape(&text, n);
        char      kind  = ' ';
        if (*text && *text != ' ') kind = *text++;
        op.operands[op.n_operands] = add_operand(&it, c, v, shape, kind, op.n_operands == 0);
        op.n_operands++;
    }
    it.op = c->code == AG__OP_INPUT ? add_input(&it, v, op.shape, ' ') : ag__emit(it.func, op);

    ag__id    result = it.op;
    ag__shape shape  = ag__shape_of(it.func, result);
    if (v->result == ADDED_TO) result = ag__add(it.func, add_input(&it, v, shape, ' '), result);
    if (v->result == ACCUMULATED) result = ag__unary(it.func, AG__OP_COPY, result);
    ag__output(it.func, "y", result, next_dtype(&it, v));
    assert_ok(ag__func_status(it.func));
    if (shape.rank) it.func->outputs.items[0].pitch += v->padding;
    return it;
}

/* Runs of columns. Each starts a new tree, or branches off somewhere along the one before. */
static void draw_packed_layout(instance *it, double *layout, size_t width) {
    double *ends = layout, *positions = layout + width;
    size_t  path[width], depth        = 0;
    for (size_t column = 0; column < width; column++) {
        if (ag__random(&it->seed) % 19 == 0)
            depth = ag__random(&it->seed) % 3 ? ag__random(&it->seed) % (depth + 1) : 0;
        positions[column] = (double)depth;
        path[depth++]     = column;
        for (size_t i = 0; i < depth; i++)
            ends[path[i]] = (double)column + 1;
    }
}

/* Sequence 2 has one token, sequence 0 half of the rest and sequence 1 the others, but for a column of
 * padding. */
static void draw_decoder_layout(const op_case *c, double *layout, size_t width) {
    size_t ends[] = {1, (width + 1) / 2, width - (width > 3), width}, sequences[] = {2, 0, 1};
    for (size_t run = 0, column = 0; run < 4; run++)
        for (size_t first = column, n_cached = run < 3 ? c->limit * (3 - run) / 3 : 0; column < ends[run];
             column++) {
            layout[column]             = (double)ends[run];
            layout[width + column]     = (double)(n_cached + column - first);
            layout[2 * width + column] = run < 3 ? (double)sequences[run] : -1;
            layout[3 * width + column] = (double)n_cached;
        }
}

void instance_run(instance *it, const op_case *c) {
    it->reference = reference_create(it->func);
    for (size_t i = 0; i < it->func->inputs.count; i++) {
        const ag__port *port = &it->func->inputs.items[i];
        for (size_t j = 0; j < reference_size(&it->reference, port->value); j++)
            it->reference.values[port->value][j] = rounded_to(port->dtype, draw(it, c, it->kinds[i], j));
        size_t width = ag__shape_width(&ag__op_at(it->func, port->value)->shape);
        if (it->kinds[i] == 'p') draw_packed_layout(it, it->reference.values[port->value], width);
        if (it->kinds[i] == 'd') draw_decoder_layout(c, it->reference.values[port->value], width);
    }
    reference_run(&it->reference);
}

void instance_destroy(instance *it) {
    if (it->reference.func) reference_destroy(&it->reference);
    ag__func_destroy(it->func);
}
