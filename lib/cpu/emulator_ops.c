/* The emulator's arithmetic. Each op widens its operands, computes in fp32 and rounds once to fp16.
 * The limits are those that sbryngelson/ane-guide, chapter 3, measured on an M1. */
#include "cpu/emulator_plan.h"

#include "base/blas.h"

#include <math.h>

#define WIDTH_SLICE_CEILING 4094.0f
#define SMALLEST_NORMAL 0x1p-14f

enum {
    CHUNK        = 2048, /* elements that are widened at a time */
    BLOCK_ROWS   = 256,  /* of a matmul */
    BLOCK_DEPTH  = 128,  /* a matmul's partial sums meet the ceiling after this many terms */
    SHORTEST_SUM = 32    /* see AG__FAULT_SHORT_SUMS */
};

typedef struct machine {
    const ag__emulator_kernel *kernel;
    void *const               *ports;
    const ag__cpu             *cpu;
    float                     *scratch;
    unsigned                   faults;
    bool                       overflowed;
} machine;

/* ---- Reading and writing values ---- */

/* Elements in row-major order, with strides. There is at least one axis. */
typedef struct source {
    const uint16_t *data;
    size_t          rank, dim[AG__MAX_RANK], stride[AG__MAX_RANK];
} source;

static const ag__op *op_at(const machine *m, ag__id id) {
    return ag__op_at(m->kernel->func, id);
}

static const uint16_t *address_of(const machine *m, ag__id id) {
    const ag__emulated_value *value = &m->kernel->values[id], *home = &m->kernel->values[value->home];
    if (home->constant) return home->constant + value->offset;
    if (op_at(m, value->home)->code == AG__OP_INPUT && !home->is_int8)
        return (uint16_t *)m->ports[home->port] + value->offset;
    return m->kernel->emulator->temporaries + home->place + value->offset;
}

/* Counting axes from the last, as broadcasting does. */
static size_t extent_of(const ag__shape *shape, size_t from_last) {
    return from_last < shape->rank ? shape->dim[shape->rank - 1 - from_last] : 1;
}

/* 0 where the value is broadcast. */
static size_t stride_of(const machine *m, ag__id id, size_t from_last) {
    const ag__shape *shape = &op_at(m, id)->shape;
    if (extent_of(shape, from_last) == 1) return 0;
    return m->kernel->values[id].stride[shape->rank - 1 - from_last];
}

/* A value broadcast to `shape`, with evenly spaced axes merged so that rows are long. */
static source source_of(const machine *m, ag__id id, const ag__shape *shape) {
    source s = {.data = address_of(m, id), .rank = 1, .dim = {1}, .stride = {1}};
    for (size_t axis = 0; axis < shape->rank; axis++) {
        size_t extent = shape->dim[axis], stride = stride_of(m, id, shape->rank - 1 - axis);
        if (extent == 1) continue;
        if (s.dim[s.rank - 1] != 1 && s.stride[s.rank - 1] != stride * extent) s.dim[s.rank++] = 1;
        s.dim[s.rank - 1] *= extent;
        s.stride[s.rank - 1] = stride;
    }
    return s;
}

static source operand_source(const machine *m, const ag__op *op, size_t index) {
    return source_of(m, op->operands[index], &op_at(m, op->operands[index])->shape);
}

static void copy_row(uint16_t *restrict to, const uint16_t *restrict from, size_t stride, size_t count) {
    if (stride == 1)
        memcpy(to, from, count * sizeof *to);
    else if (stride == 0)
        for (size_t i = 0; i < count; i++)
            to[i] = *from;
    else
        for (size_t i = 0; i < count; i++)
            to[i] = from[i * stride];
}

static void gather(const source *s, size_t first, size_t count, uint16_t *to) {
    size_t index[AG__MAX_RANK] = {0}, last = s->rank - 1;
    for (size_t axis = s->rank; axis-- > 0; first /= s->dim[axis])
        index[axis] = first % s->dim[axis];
    while (count > 0) {
        size_t offset = 0, run = ag__min(count, s->dim[last] - index[last]);
        for (size_t axis = 0; axis < s->rank; axis++)
            offset += index[axis] * s->stride[axis];
        copy_row(to, s->data + offset, s->stride[last], run);
        to += run;
        count -= run;
        index[last] = 0;
        for (size_t axis = last; axis-- > 0 && ++index[axis] == s->dim[axis];)
            index[axis] = 0;
    }
}

static void convert(const machine *m, void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype,
                    size_t count) {
    if (m->cpu)
        ag__cpu_convert(m->cpu, to, to_dtype, from, from_dtype, count);
    else
        ag__dtype_convert(to, to_dtype, from, from_dtype, count);
}

/* Subnormal operands of a matmul count as 0. */
static void load(const machine *m, const source *s, size_t first, size_t count, bool flushes, float *to) {
    uint16_t halves[CHUNK];
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t n = ag__min(CHUNK, count - done);
        if (!flushes && s->rank == 1 && s->stride[0] == 1) {
            convert(m, to + done, AG__F32, s->data + first + done, AG__F16, n);
            continue;
        }
        gather(s, first + done, n, halves);
        for (size_t i = 0; flushes && i < n; i++)
            halves[i] = halves[i] & 0x7c00 ? halves[i] : 0;
        convert(m, to + done, AG__F32, halves, AG__F16, n);
    }
    for (size_t i = 0; m->faults & AG__FAULT_ROUNDING && i < count; i++)
        to[i] = isnan(to[i]) ? INFINITY : to[i] + 0.0f; /* -0 loses its sign */
}

static void store(machine *m, const float *from, size_t count, uint16_t *to) {
    convert(m, to, AG__F16, from, AG__F32, count);
    int16_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int16_t magnitude = (int16_t)(to[i] & 0x7fff);
        largest           = (int16_t)(magnitude > largest ? magnitude : largest);
    }
    m->overflowed |= largest >= 0x7c00;
    for (size_t i = 0; m->faults & AG__FAULT_ROUNDING && i < count; i++)
        if ((to[i] & 0x7fff) > 0x7c00) to[i] = 0;
}

/* Magnitudes from `ceiling` up become infinite. */
static void apply_ceiling(float *values, size_t count, float ceiling) {
    for (size_t i = 0; i < count; i++)
        values[i] = fabsf(values[i]) >= ceiling ? copysignf(INFINITY, values[i]) : values[i];
}

static float flushed(float value) {
    return fabsf(value) < SMALLEST_NORMAL ? 0 : value;
}

/* ---- Element-wise ops and rearrangements ---- */

static void run_sigmoid(const machine *m, const ag__op *op, uint16_t *result) {
    const uint16_t *table = m->kernel->emulator->sigmoid;
    source          x     = operand_source(m, op, 0);
    size_t          size  = ag__shape_size(&op->shape);
    gather(&x, 0, size, result);
    for (size_t i = 0; i < size; i++)
        result[i] = table[result[i]];
}

static void widen_int8(const machine *m, ag__id leaf, uint16_t *result) {
    const int8_t *values =
        op_at(m, leaf)->data ? op_at(m, leaf)->data : m->ports[m->kernel->values[leaf].port];
    float floats[CHUNK];
    for (size_t first = 0, size = ag__emulated_size(m->kernel, leaf); first < size; first += CHUNK) {
        size_t count = ag__min(CHUNK, size - first);
        for (size_t i = 0; i < count; i++)
            floats[i] = AG__I8_UNIT * (float)values[first + i];
        convert(m, result + first, AG__F16, floats, AG__F32, count);
    }
}

static void apply_elementwise(const machine *m, const ag__op *op, float *restrict x, const float *restrict y,
                              size_t count) {
#define EACH(expression)               \
    for (size_t i = 0; i < count; i++) \
    x[i] = (expression)
    switch (op->code) {
    case AG__OP_ADD:
        EACH (x[i] + y[i])
            ;
        break;
    case AG__OP_SUB:
        EACH (x[i] - y[i])
            ;
        break;
    case AG__OP_MUL:
        EACH (x[i] * y[i])
            ;
        break;
    case AG__OP_DIV:
        EACH (x[i] / y[i])
            ;
        break;
    case AG__OP_POW:
        EACH (powf(x[i], (float)op->attrs.number))
            ;
        break;
    case AG__OP_EXP:
        EACH (expf(x[i]))
            ;
        break;
    case AG__OP_TANH:
        EACH (tanhf(x[i]))
            ;
        break;
    case AG__OP_SILU:
        EACH (ag__engine_silu(x[i], m->faults))
            ;
        break;
    case AG__OP_ROUND_TO_INT8:
        EACH (AG__I8_UNIT *(float)ag__float_to_i8(x[i]))
            ;
        break;
    case AG__OP_SLICE: apply_ceiling(x, count, nextafterf(WIDTH_SLICE_CEILING, INFINITY)); break;
    default: break;
    }
#undef EACH
}

static void map_chunks(machine *m, const ag__op *op, const source *x, const source *y, uint16_t *result) {
    size_t size = ag__shape_size(&op->shape);
    for (size_t first = 0; first < size; first += CHUNK) {
        size_t count = ag__min(CHUNK, size - first);
        load(m, x, first, count, false, m->scratch);
        if (op->n_operands == 2) load(m, y, first, count, false, m->scratch + CHUNK);
        apply_elementwise(m, op, m->scratch, m->scratch + CHUNK, count);
        store(m, m->scratch, count, result + first);
    }
}

/* A scalar that is broadcast wrongly counts as 1 here, which is the hardest wrong value to notice. */
static source elementwise_source(const machine *m, const ag__op *op, size_t index) {
    static const uint16_t ONE = 0x3c00;
    source                x   = source_of(m, op->operands[index], &op->shape);
    if (m->faults & AG__FAULT_SCALAR_INPUT && ag__broadcasts_scalar_input(m->kernel->func, op, index))
        x.data = &ONE;
    return x;
}

static void run_elementwise(machine *m, const ag__op *op, uint16_t *result) {
    ag__id gate  = m->faults & AG__FAULT_COARSE_SILU ? ag__silu_operand(m->kernel->func, op) : 0;
    ag__op fused = {.code = AG__OP_SILU, .n_operands = 1, .operands = {gate}, .shape = op->shape};
    if (gate) op = &fused;
    source x = elementwise_source(m, op, 0), y = elementwise_source(m, op, op->n_operands - 1);
    map_chunks(m, op, &x, &y, result);
}

static void run_width_slice(machine *m, const ag__op *op, uint16_t *result) {
    source x = source_of(m, op->operands[0], &op->shape);
    for (size_t axis = 0; axis < op->shape.rank; axis++)
        x.data += op->attrs.index[axis] * m->kernel->values[op->operands[0]].stride[axis];
    map_chunks(m, op, &x, &x, result);
}

/* The elements of one step along `axis`. */
static size_t size_after(const ag__shape *shape, size_t axis) {
    size_t size = 1;
    while (++axis < shape->rank)
        size *= shape->dim[axis];
    return size;
}

static void run_concat(const machine *m, const ag__op *op, uint16_t *result) {
    size_t inner = size_after(&op->shape, op->attrs.axis), joined = op->shape.dim[op->attrs.axis] * inner;
    size_t n_blocks = ag__shape_size(&op->shape) / joined;
    for (size_t i = 0; i < op->n_operands; i++) {
        source part  = operand_source(m, op, i);
        size_t count = op_at(m, op->operands[i])->shape.dim[op->attrs.axis] * inner;
        for (size_t block = 0; block < n_blocks; block++)
            gather(&part, block * count, count, result + block * joined);
        result += count;
    }
}

/* ---- Along an axis ---- */

static float max_line(const float *line, size_t count, size_t stride) {
    float peak = -INFINITY;
    for (size_t i = 0; i < count * stride; i += stride)
        peak = line[i] > peak ? line[i] : peak;
    return peak;
}

static void softmax_line(const machine *m, float *line, size_t count, size_t stride) {
    float peak = max_line(line, count, stride), sum = 0;
    for (size_t i = 0; i < count * stride; i += stride) {
        line[i] = line[i] - peak < -64 ? 0 : expf(line[i] - peak); /* masked scores are half of all */
        sum += line[i];
    }
    for (size_t i = 0; i < count * stride; i += stride)
        line[i] = ag__engine_probability(line[i] / sum, m->faults);
}

static void run_along_axis(machine *m, const ag__op *op, uint16_t *result) {
    const ag__shape *shape  = &op_at(m, op->operands[0])->shape;
    source           x      = operand_source(m, op, 0);
    size_t           extent = shape->dim[op->attrs.axis], inner = size_after(shape, op->attrs.axis);
    size_t           n_results = op->code == AG__OP_SOFTMAX ? extent * inner : inner;
    for (size_t first = 0, size = ag__shape_size(shape); first < size; first += extent * inner) {
        load(m, &x, first, extent * inner, false, m->scratch);
        for (size_t i = 0; i < inner; i++) {
            if (op->code == AG__OP_SOFTMAX)
                softmax_line(m, m->scratch + i, extent, inner);
            else if (op->code == AG__OP_REDUCE_MAX)
                m->scratch[i] = max_line(m->scratch + i, extent, inner);
            else
                m->scratch[i] = ag__engine_sum(m->scratch + i, extent, inner, m->faults);
        }
        store(m, m->scratch, n_results, result);
        result += n_results;
    }
}

/* ---- Matmuls ---- */

static source matrix(const uint16_t *data, size_t rows, size_t row_stride, size_t columns,
                     size_t column_stride) {
    return (source){data, 2, {rows, columns}, {row_stride, column_stride}};
}

static source transposed(source a) {
    return matrix(a.data, a.dim[1], a.stride[1], a.dim[0], a.stride[0]);
}

/* A widened matrix. It is read in the order in which it lies in memory, if cblas is to take it. */
typedef struct panel {
    const float *data;
    size_t       pitch;
    bool         by_column;
} panel;

static panel load_panel(const machine *m, source a, float *to) {
    bool by_column = !m->faults && a.dim[0] > 1 && (a.dim[1] == 1 || a.stride[0] < a.stride[1]);
    if (by_column) a = transposed(a);
    load(m, &a, 0, a.dim[0] * a.dim[1], true, to);
    return (panel){to, a.dim[1], by_column};
}

static void add_by_cblas(const panel *a, const panel *b, size_t rows, size_t columns, size_t depth,
                         float *sums) {
    cblas_sgemm(CblasRowMajor, a->by_column ? CblasTrans : CblasNoTrans,
                b->by_column ? CblasTrans : CblasNoTrans, (int)rows, (int)columns, (int)depth, 1, a->data,
                (int)a->pitch, b->data, (int)b->pitch, 1, sums, (int)columns);
    apply_ceiling(sums, rows * columns, AG__MATMUL_CEILING);
}

/* result = a b. Scratch has a block of a, then a block of sums, then all of b, which is loaded already. */
static void multiply(machine *m, source a, panel b, size_t columns, uint16_t *result) {
    float *sums = m->scratch + BLOCK_ROWS * BLOCK_DEPTH;
    for (size_t row = 0; row < a.dim[0]; row += BLOCK_ROWS) {
        size_t rows = ag__min(BLOCK_ROWS, a.dim[0] - row);
        memset(sums, 0, rows * columns * sizeof *sums);
        for (size_t k = 0; k < a.dim[1]; k += BLOCK_DEPTH) {
            size_t depth = ag__min(BLOCK_DEPTH, a.dim[1] - k);
            source block =
                matrix(a.data + row * a.stride[0] + k * a.stride[1], rows, a.stride[0], depth, a.stride[1]);
            panel left = load_panel(m, block, m->scratch), right = b;
            right.data += b.by_column ? k : k * b.pitch;
            if (!m->faults) add_by_cblas(&left, &right, rows, columns, depth, sums);
            for (size_t i = 0; m->faults && i < rows; i++)
                ag__engine_add_row(sums + i * columns, columns, left.data + i * left.pitch, right.data,
                                   right.pitch, depth, m->faults);
        }
        for (size_t i = 0; i < rows * columns; i++)
            sums[i] = flushed(sums[i]);
        for (size_t i = 0; m->faults & AG__FAULT_OVERFLOW_TO_ZERO && i < rows * columns; i++) {
            m->overflowed |= !isfinite(sums[i]);
            sums[i] = isfinite(sums[i]) ? sums[i] : 0;
        }
        store(m, sums, rows * columns, result + row * columns);
    }
}

static float *right_operand_scratch(const machine *m, size_t rows, size_t columns) {
    return m->scratch + BLOCK_ROWS * BLOCK_DEPTH + ag__min(rows, BLOCK_ROWS) * columns;
}

/* The matrix of an operand that goes with the result's `batch`-th. */
static source matrix_of(const machine *m, ag__id id, const ag__shape *result, size_t batch, bool transposes) {
    const ag__shape *shape = &op_at(m, id)->shape;
    const uint16_t  *data  = address_of(m, id);
    for (size_t from_last = 2; from_last < result->rank; from_last++) {
        size_t extent = extent_of(result, from_last);
        data += batch % extent * stride_of(m, id, from_last);
        batch /= extent;
    }
    source a =
        matrix(data, extent_of(shape, 1), stride_of(m, id, 1), extent_of(shape, 0), stride_of(m, id, 0));
    return transposes ? transposed(a) : a;
}

static void run_matmul(machine *m, const ag__op *op, uint16_t *result) {
    size_t rows = extent_of(&op->shape, 1), columns = extent_of(&op->shape, 0);
    for (size_t batch = 0; batch < ag__shape_rows(&op->shape) / rows; batch++) {
        source a = matrix_of(m, op->operands[0], &op->shape, batch, op->attrs.transpose_x);
        source b = matrix_of(m, op->operands[1], &op->shape, batch, op->attrs.transpose_y);
        if (m->faults & AG__FAULT_SHORT_SUMS && a.dim[1] < SHORTEST_SUM) a.dim[1] = 0;
        multiply(m, a, load_panel(m, b, right_operand_scratch(m, rows, columns)), columns,
                 result + batch * rows * columns);
    }
}

static void run_conv(machine *m, const ag__op *op, uint16_t *result) {
    ag__id weight = op->operands[1];
    size_t rows = op->shape.dim[1], depth = op_at(m, weight)->shape.dim[1],
           columns = size_after(&op->shape, 1);
    source a = matrix(address_of(m, weight), rows, stride_of(m, weight, 3), depth, stride_of(m, weight, 2));
    source x = operand_source(m, op, 0);
    float *b = right_operand_scratch(m, rows, columns);
    for (size_t batch = 0; batch < op->shape.dim[0]; batch++) {
        load(m, &x, batch * depth * columns, depth * columns, true, b);
        multiply(m, a, (panel){b, columns, false}, columns, result + batch * rows * columns);
    }
}

/* ---- Running ---- */

size_t ag__emulator_scratch_floats(const ag__func *func, const ag__op *op) {
    const ag__shape *x = &ag__op_at(func, op->operands[0])->shape;
    if (ag__op_is(op->code, AG__ALONG_AXIS)) return x->dim[op->attrs.axis] * size_after(x, op->attrs.axis);
    if (op->code != AG__OP_MATMUL && op->code != AG__OP_CONV) return 2 * CHUNK;
    bool   is_conv = op->code == AG__OP_CONV;
    size_t columns = size_after(&op->shape, is_conv ? 1 : op->shape.rank - 2);
    size_t depth   = x->dim[is_conv ? 1 : x->rank - (op->attrs.transpose_x ? 2 : 1)];
    return ag__size_add(BLOCK_ROWS * BLOCK_DEPTH, ag__size_mul(BLOCK_ROWS + depth, columns));
}

static void run_op(machine *m, const ag__op *op, uint16_t *result) {
    source x;
    switch (op->code) {
    case AG__OP_MATMUL: run_matmul(m, op, result); break;
    case AG__OP_CONV: run_conv(m, op, result); break;
    case AG__OP_REDUCE_SUM:
    case AG__OP_REDUCE_MAX:
    case AG__OP_SOFTMAX: run_along_axis(m, op, result); break;
    case AG__OP_SIGMOID: run_sigmoid(m, op, result); break;
    case AG__OP_CONCAT: run_concat(m, op, result); break;
    case AG__OP_SLICE: run_width_slice(m, op, result); break;
    case AG__OP_RESHAPE:
        x = operand_source(m, op, 0);
        gather(&x, 0, ag__shape_size(&op->shape), result);
        break;
    default: run_elementwise(m, op, result); break;
    }
}

static void write_output(const machine *m, const ag__port *port, uint16_t *to) {
    const ag__shape *shape = &op_at(m, port->value)->shape;
    source           value = source_of(m, port->value, shape);
    size_t           size  = ag__shape_size(shape),
           run             = port->pitch == ag__shape_width(shape) ? size : ag__shape_width(shape);
    for (size_t first = 0; first < size; first += run, to += port->pitch)
        gather(&value, first, run, to);
}

/* exp(-x) and 1 + exp(-x) may be infinite in a sigmoid. Where that does matter, the next op overflows too. */
static bool is_exp_in_denominator(const ag__func *func, const ag__op *op) {
    return op->code == AG__OP_EXP ||
           (op->code == AG__OP_ADD && ag__op_at(func, op->operands[0])->code == AG__OP_EXP);
}

const ag__op *ag__emulator_run(const ag__emulator_kernel *kernel, void *const *ports) {
    const ag__emulator *emulator = kernel->emulator;
    const ag__func     *func     = kernel->func;
    const ag__op       *culprit  = NULL;

    machine m = {kernel, ports, emulator->cpu, emulator->scratch, emulator->faults, false};
    for (ag__id id = 1; id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        if (kernel->values[id].home != id) continue;
        if (kernel->values[id].is_int8) widen_int8(&m, id, emulator->temporaries + kernel->values[id].place);
        if (op->n_operands == 0) continue;
        run_op(&m, op, emulator->temporaries + kernel->values[id].place);
        if (is_exp_in_denominator(func, op)) m.overflowed = false;
        if (m.overflowed && !culprit) culprit = op;
    }
    for (size_t i = 0; i < func->outputs.count; i++)
        write_output(&m, &func->outputs.items[i], ports[func->inputs.count + i]);
    return culprit;
}
