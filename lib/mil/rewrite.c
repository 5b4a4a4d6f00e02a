#include "mil/rewriter.h"

#include "ir/expand.h"
#include "ir/int8.h"
#include "mil/patterns.h"

#include <stdlib.h>

enum { LONGEST_PADDED_SOFTMAX = 16384 };

unsigned ag__rewrites_for(const ag__chip *chip, unsigned faults) {
    static const unsigned REMEDIES[][2] = {
        {AG__FAULT_COARSE_SILU, AG__SILU_BY_EXP},
        {AG__FAULT_COARSE_SOFTMAX, AG__SOFTMAX_BY_EXP},
        {AG__FAULT_FIXED_POINT, AG__SCALE_ATTENTION | AG__SCALE_DW},
        {AG__FAULT_DROPS_PRODUCTS | AG__FAULT_OVERFLOW_TO_ZERO,
         AG__SCALE_ATTENTION | AG__SCALE_DW | AG__SCALE_MATMULS},
        {AG__FAULT_SCALAR_INPUT, AG__SCALARS_AS_ROWS},
        {AG__FAULT_SHORT_SUMS, AG__PAD_SUMS},
    };
    unsigned rewrites = chip ? AG__SPLIT_LONG_SUMS : 0;
    if (chip && ag__chip_has_notch(chip, AG__NOTCH_BYTES)) rewrites |= AG__SPLIT_AT_NOTCHES;
    for (size_t i = 0; i < AG__COUNT(REMEDIES); i++)
        if (faults & REMEDIES[i][0]) rewrites |= REMEDIES[i][1];
    return rewrites;
}

ag__id ag__pad_axis(ag__func *func, ag__id x, size_t axis, size_t extent, double filling) {
    ag__op padding          = {.code = AG__OP_CONST, .shape = ag__shape_of(func, x), .attrs.number = filling};
    padding.shape.dim[axis] = extent - padding.shape.dim[axis];
    return ag__concat(func, (ag__id[]){x, ag__emit(func, padding)}, 2, axis);
}

/* ---- SiLU and softmax ---- */

static bool is_part_of_silu(const ag__func *func, ag__id sigmoid) {
    for (ag__id id = sigmoid + 1; id < func->ops.count; id++)
        if (ag__silu_operand(func, ag__op_at(func, id)) == ag__op_at(func, sigmoid)->operands[0]) return true;
    return false;
}

/* numerator / (1 + exp(-x)). Below -11 the exponential is infinite in fp16, and the quotient is 0. */
static ag__id over_one_plus_exp(ag__func *to, ag__id numerator, ag__id x) {
    ag__id exponential = ag__unary(to, AG__OP_EXP, ag__scale(to, x, -1));
    return ag__binary(to, AG__OP_DIV, numerator, ag__add(to, exponential, ag__scalar(to, 1)));
}

static ag__id softmax(ag__rewriter *self, ag__id x, size_t axis) {
    ag__func *to    = self->to;
    ag__shape shape = ag__shape_of(to, x);
    if (ag__applies(self, AG__SOFTMAX_BY_EXP)) {
        ag__id e = ag__unary(to, AG__OP_EXP, ag__sub(to, x, ag__along(to, AG__OP_REDUCE_MAX, x, axis)));
        return ag__binary(to, AG__OP_DIV, e, ag__along(to, AG__OP_REDUCE_SUM, e, axis));
    }
    size_t length = shape.dim[axis], padded = 1;
    while (padded < length)
        padded *= 2;
    if (axis + 1 == shape.rank && padded > length && padded <= LONGEST_PADDED_SOFTMAX &&
        ag__applies(self, AG__PAD_SOFTMAX))
        x = ag__pad_axis(to, x, axis, padded, AG__MASKED);
    return ag__slice(to, ag__along(to, AG__OP_SOFTMAX, x, axis), axis, 0, length);
}

/* ---- Scalars ---- */

/* [1,1,1,width], by joining copies of the scalar, so that nothing is broadcast on the way. */
static ag__id as_row(ag__func *to, ag__id scalar, size_t width) {
    ag__id row = ag__reshape(to, scalar, ag__shape4(1, 1, 1, 1));
    for (size_t filled = 1, n_copies; filled < width; filled *= n_copies) {
        ag__id copies[AG__MAX_OPERANDS];
        for (n_copies = 0; n_copies < AG__MAX_OPERANDS && n_copies * filled < width; n_copies++)
            copies[n_copies] = row;
        row = ag__concat(to, copies, n_copies, 3);
    }
    return ag__slice(to, row, 3, 0, width);
}

/* ---- The walk ---- */

static ag__id rewrite_op(ag__rewriter *self, ag__id id) {
    ag__func     *to       = self->to;
    const ag__op *original = ag__op_at(self->from, id);
    ag__op        op       = *original;
    for (size_t i = 0; i < op.n_operands; i++) {
        op.operands[i] = self->map[original->operands[i]];
        if (op.shape.rank == 4 && ag__broadcasts_scalar_input(self->from, original, i) &&
            ag__applies(self, AG__SCALARS_AS_ROWS))
            op.operands[i] = as_row(to, op.operands[i], op.shape.dim[3]);
    }
    if (ag__is_scaled_int8_constant(self->from, original)) ag__applies(self, AG__INT8_REWRITES);
    ag__id gate = self->map[ag__silu_operand(self->from, original)];
    if (gate && ag__applies(self, AG__SILU_BY_EXP)) return over_one_plus_exp(to, gate, gate);
    if (op.code == AG__OP_SIGMOID && is_part_of_silu(self->from, id) && ag__applies(self, AG__SILU_BY_EXP))
        return over_one_plus_exp(to, ag__scalar(to, 1), op.operands[0]);
    if (op.code == AG__OP_SOFTMAX) return softmax(self, op.operands[0], op.attrs.axis);
    if (op.code == AG__OP_MATMUL || op.code == AG__OP_CONV) return ag__rewrite_matmul(self, original);
    return ag__emit(to, op);
}

static void copy_inputs(ag__func *to, const ag__func *from, ag__id *map) {
    for (size_t i = 0; i < from->inputs.count; i++) {
        const ag__port *port = &from->inputs.items[i];
        map[port->value]     = ag__input(to, port->name, ag__shape_of(from, port->value), port->dtype);
    }
}

/* The expansion keeps the order of the ports. */
static void find_weights(ag__rewriter *self, const ag__func *kernel) {
    for (ag__id id = 1; id < kernel->ops.count; id++) {
        const ag__op *op = ag__op_at(kernel, id);
        if (op->code != AG__OP_LINEAR && op->code != AG__OP_LINEAR_DX) continue;
        ag__id int8 = ag__int8_input_of(kernel, op->operands[0]);
        for (size_t i = 0; i < kernel->inputs.count; i++)
            if (kernel->inputs.items[i].value == (int8 ? int8 : ag__behind_views(kernel, op->operands[0])))
                self->is_weight[self->from->inputs.items[i].value] = true;
    }
}

static void rewrite_all(ag__rewriter *self) {
    self->to->merges_equal_ops = true;
    copy_inputs(self->to, self->from, self->map);
    for (ag__id id = 1; id < self->from->ops.count && self->to->status == AG_OK; id++) {
        if (self->map[id]) continue;
        size_t first_new = self->to->ops.count;
        self->map[id]    = rewrite_op(self, id);
        for (size_t i = first_new; i < self->to->ops.count; i++) /* so that a message can name the layer */
            self->to->ops.items[i].name = ag__op_at(self->from, id)->name;
    }
}

/* Makes the result of the ops that the outputs need, and hands it the constants. */
static ag_status finish(ag__rewriter *self, ag__func **out) {
    AG__TRY(ag__func_create(self->from->name, out));
    ag__id *map = calloc(self->to->ops.count, sizeof *map);
    if (!map) return AG__NO_MEMORY();
    copy_inputs(*out, self->to, map);
    for (size_t i = 0; i < self->from->outputs.count; i++) {
        const ag__port *port = &self->from->outputs.items[i];
        ag__output(*out, port->name, ag__func_copy_value(*out, self->to, self->map[port->value], map),
                   port->dtype);
    }
    free(map);
    (*out)->arena     = self->from->arena;
    self->from->arena = (ag__arena){0};
    return ag__func_status(*out);
}

static ag_status rewrite(ag__rewriter *self, const ag__func *kernel, ag__func **out) {
    self->map       = calloc(self->from->ops.count, sizeof *self->map);
    self->is_weight = calloc(self->from->ops.count, sizeof *self->is_weight);
    if (!self->map || !self->is_weight) return AG__NO_MEMORY();
    AG__TRY(ag__func_create(kernel->name, &self->to));
    find_weights(self, kernel);
    rewrite_all(self);
    AG__TRY(ag__func_status(self->to));
    return self->applied ? finish(self, out) : AG_OK;
}

ag_status ag__expand_and_rewrite(const ag__func *kernel, unsigned rewrites, ag__func **out,
                                 unsigned *applied) {
    ag__rewriter self      = {.wanted = rewrites};
    ag__func    *rewritten = NULL;
    ag_status status = (rewrites & AG__INT8_REWRITES ? ag__expand_with_int8 : ag__expand)(kernel, &self.from);
    if (status == AG_OK && rewrites) status = rewrite(&self, kernel, &rewritten);
    *out = status != AG_OK ? NULL : rewritten ? rewritten : self.from;
    if (applied) *applied = self.applied;
    if (*out != rewritten) ag__func_destroy(rewritten);
    if (*out != self.from) ag__func_destroy(self.from);
    ag__func_destroy(self.to);
    free(self.map);
    free(self.is_weight);
    return status;
}
