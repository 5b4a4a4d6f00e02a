#include "conformance/reference.h"

#include "base/random.h"

#include <math.h>
#include <stdlib.h>

typedef struct tensor {
    double   *data;
    ag__shape shape;
    size_t    size;
} tensor;

/* Of an activation or a weight, [1,rows,1,cols]. */
#define AT(t, row, col) ((t).data[(row) * (t).shape.dim[3] + (col)])
#define EACH(i, count) for (size_t i = 0; (i) < (count); (i)++)

typedef struct position {
    size_t on[AG__MAX_RANK];
} position;

static position position_of(const tensor *t, size_t flat) {
    position p = {{0}};
    for (size_t axis = t->shape.rank; axis-- > 0; flat /= t->shape.dim[axis])
        p.on[axis] = flat % t->shape.dim[axis];
    return p;
}

/* The element at a position with `rank` axes, to which the tensor is broadcast. */
static double *element(const tensor *t, position p, size_t rank) {
    size_t flat = 0;
    EACH (axis, t->shape.rank)
        flat = flat * t->shape.dim[axis] + (t->shape.dim[axis] > 1 ? p.on[rank - t->shape.rank + axis] : 0);
    return &t->data[flat];
}

/* ---- Primitives ---- */

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double normal_cdf(double x) {
    return erfc(-x / sqrt(2)) / 2;
}

static double gelu_tanh(double x, bool is_slope) {
    double t = tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
    if (!is_slope) return x * (1 + t) / 2;
    return (1 + t) / 2 + x / 2 * (1 - t * t) * sqrt(2 / M_PI) * (1 + 3 * 0.044715 * x * x);
}

static double maximum(double x, double y) {
    return isnan(x) || isnan(y) ? NAN : fmax(x, y);
}

static double scalar(const ag__op *op, double x, double y, double z) {
    switch (op->code) {
    case AG__OP_COPY: return x;
    case AG__OP_ADD: return x + y;
    case AG__OP_SUB: return x - y;
    case AG__OP_MUL: return x * y;
    case AG__OP_DIV: return x / y;
    case AG__OP_POW: return pow(x, op->attrs.number);
    case AG__OP_EXP: return exp(x);
    case AG__OP_SIGMOID: return sigmoid(x);
    case AG__OP_TANH: return tanh(x);
    case AG__OP_SILU: return x * sigmoid(x);
    case AG__OP_SILU_SLOPE: return sigmoid(x) * (1 + x * sigmoid(-x));
    case AG__OP_LOG: return log(x);
    case AG__OP_GELU: return x * normal_cdf(x);
    case AG__OP_GELU_SLOPE: return normal_cdf(x) + x * exp(-x * x / 2) / sqrt(2 * M_PI);
    case AG__OP_GELU_TANH: return gelu_tanh(x, false);
    case AG__OP_GELU_TANH_SLOPE: return gelu_tanh(x, true);
    case AG__OP_RELU: return maximum(x, 0);
    case AG__OP_ABS: return fabs(x);
    case AG__OP_ROUND_TO_INT8: return fmin(fmax(nearbyint(128 * x), -128), 127) / 128;
    case AG__OP_MAXIMUM: return maximum(x, y);
    case AG__OP_MINIMUM: return -maximum(-x, -y);
    case AG__OP_CLAMP: return -maximum(-maximum(x, y), -z);
    case AG__OP_SELECT: return x > 0 ? y : z;
    default: FAIL("%s has no reference", ag__op_name(op->code));
    }
}

static void elementwise(const ag__op *op, const tensor *in, tensor out) {
    EACH (i, out.size) {
        position p  = position_of(&out, i);
        out.data[i] = scalar(op, *element(&in[0], p, out.shape.rank),
                             *element(&in[op->n_operands > 1], p, out.shape.rank),
                             *element(&in[op->n_operands - 1], p, out.shape.rank));
    }
}

static void rearrange(const ag__op *op, const tensor *in, tensor out) {
    EACH (i, out.size) {
        position      to = position_of(&out, i), from = to;
        const tensor *source = in;
        EACH (axis, out.shape.rank) {
            if (op->code == AG__OP_TRANSPOSE) from.on[op->attrs.index[axis]] = to.on[axis];
            if (op->code == AG__OP_SLICE) from.on[axis] += op->attrs.index[axis];
        }
        while (op->code == AG__OP_CONCAT && from.on[op->attrs.axis] >= source->shape.dim[op->attrs.axis])
            from.on[op->attrs.axis] -= source++->shape.dim[op->attrs.axis];
        out.data[i] = *element(source, from, out.shape.rank);
    }
}

static double log_sum_exp(const double *x, size_t count, size_t stride) {
    double largest = -INFINITY, sum = 0;
    EACH (i, count)
        largest = fmax(largest, x[i * stride]);
    EACH (i, count)
        sum += exp(x[i * stride] - largest);
    return largest + log(sum);
}

static void softmax(double *out, const double *x, size_t count, size_t stride) {
    double shift = log_sum_exp(x, count, stride);
    EACH (i, count)
        out[i * stride] = exp(x[i * stride] - shift);
}

static void along(const ag__op *op, tensor x, tensor out) {
    size_t count = x.shape.dim[op->attrs.axis], stride = 1;
    for (size_t axis = op->attrs.axis + 1; axis < x.shape.rank; axis++)
        stride *= x.shape.dim[axis];
    EACH (i, x.size) {
        position p = position_of(&x, i);
        if (op->code == AG__OP_REDUCE_SUM)
            *element(&out, p, x.shape.rank) += x.data[i];
        else if (op->code == AG__OP_REDUCE_MEAN)
            *element(&out, p, x.shape.rank) += x.data[i] / (double)count;
        else if (op->code == AG__OP_REDUCE_MAX)
            *element(&out, p, x.shape.rank) =
                p.on[op->attrs.axis] ? fmax(*element(&out, p, x.shape.rank), x.data[i]) : x.data[i];
        else if (p.on[op->attrs.axis] == 0)
            softmax(out.data + i, x.data + i, count, stride);
    }
}

static void matmul(const ag__op *op, tensor x, tensor y, tensor out) {
    size_t rank = out.shape.rank, m = out.shape.dim[rank - 2], n = out.shape.dim[rank - 1];
    size_t depth = x.shape.dim[x.shape.rank - 1 - op->attrs.transpose_x];
    EACH (matrix, out.size / (m * n)) {
        position      corner = position_of(&out, matrix * m * n);
        const double *a = element(&x, corner, rank), *b = element(&y, corner, rank);
        EACH (i, m * n)
            EACH (k, depth)
                out.data[matrix * m * n + i] += a[op->attrs.transpose_x ? k * m + i / n : i / n * depth + k] *
                                                b[op->attrs.transpose_y ? i % n * depth + k : k * n + i % n];
    }
}

static void conv(tensor x, tensor weight, tensor out) {
    size_t n_in = x.shape.dim[1], n_out = out.shape.dim[1], area = x.shape.dim[2] * x.shape.dim[3];
    EACH (i, out.size)
        EACH (k, n_in)
            out.data[i] += weight.data[i / area % n_out * n_in + k] *
                           x.data[(i / area / n_out * n_in + k) * area + i % area];
}

/* ---- Composites ---- */

static void linear(ag__opcode code, tensor a, tensor b, tensor out) {
    EACH (row, out.shape.dim[1])
        EACH (col, out.shape.dim[3])
            EACH (k, a.shape.dim[code == AG__OP_LINEAR_DX ? 1 : 3])
                AT(out, row, col) += code == AG__OP_LINEAR      ? AT(a, row, k) * AT(b, k, col)
                                     : code == AG__OP_LINEAR_DX ? AT(a, k, row) * AT(b, k, col)
                                                                : AT(b, row, k) * AT(a, col, k);
}

/* One token's channels from `first` on. */
static void norm_group(const ag__op *op, const tensor *in, tensor out, size_t first, size_t col) {
    tensor x = in[0], gain = in[1], dy = in[op->n_operands - 1];
    double count = (double)gain.size, mean = 0, variance = 0, mean_g = 0, mean_g_unit = 0;
    double unit[gain.size], g[gain.size];
    EACH (i, op->attrs.centered ? gain.size : 0)
        mean += AT(x, first + i, col) / count;
    EACH (i, gain.size)
        variance += pow(AT(x, first + i, col) - mean, 2) / count;
    double deviation = sqrt(variance + op->attrs.number);
    EACH (i, gain.size) {
        unit[i] = (AT(x, first + i, col) - mean) / deviation;
        g[i]    = (op->attrs.gain_offset + gain.data[i]) * (op->n_operands == 3 ? AT(dy, first + i, col) : 1);
        mean_g += op->attrs.centered ? g[i] / count : 0;
        mean_g_unit += g[i] * unit[i] / count;
    }
    EACH (i, gain.size) {
        if (op->code == AG__OP_RMS_NORM)
            AT(out, first + i, col) = unit[i] * g[i];
        else if (op->code == AG__OP_RMS_NORM_DGAIN)
            out.data[i] += unit[i] * AT(dy, first + i, col);
        else
            AT(out, first + i, col) = (g[i] - mean_g - unit[i] * mean_g_unit) / deviation;
    }
}

static void norm(const ag__op *op, const tensor *in, tensor out) {
    EACH (group, in[0].shape.dim[1] / in[1].size)
        EACH (col, in[0].shape.dim[3])
            norm_group(op, in, out, group * in[1].size, col);
}

static void rope(const ag__op *op, const tensor *in, tensor out) {
    size_t half     = in[1].shape.dim[1],
           head_dim = op->attrs.heads ? out.shape.dim[1] / op->attrs.heads : 2 * half;
    EACH (row, out.shape.dim[1])
        EACH (col, out.shape.dim[3]) {
            size_t channel    = row % head_dim;
            AT(out, row, col) = AT(in[0], row, col);
            if (channel >= 2 * half) continue;
            double partner    = channel >= half ? AT(in[0], row - half, col) : -AT(in[0], row + half, col);
            AT(out, row, col) = AT(in[0], row, col) * AT(in[1], channel % half, col) +
                                partner * op->attrs.number * AT(in[2], channel % half, col);
        }
}

/* ---- Attention ---- */

enum { Q, K, V, DY, PAST_K = 3 };
enum { END, POSITION, SEQUENCE, CACHED }; /* the rows of a layout */

static bool is_near(const ag__op *op, double query_position, double key_position) {
    return !op->attrs.window || query_position - key_position < (double)op->attrs.window;
}

static bool sees_own(const ag__op *op, tensor layout, size_t query, size_t key) {
    return key <= query && (double)query < AT(layout, END, key) &&
           is_near(op, AT(layout, POSITION, query), AT(layout, POSITION, key));
}

/* Position p is in column p % capacity of its sequence's part of the cache, until a later one takes its
 * place. */
static bool sees_cached(const ag__op *op, tensor layout, size_t query, size_t key) {
    size_t capacity = op->attrs.capacity, n_cached = (size_t)AT(layout, CACHED, query),
           sequence = key / capacity;
    if ((double)sequence != AT(layout, SEQUENCE, query)) return false;
    for (size_t at = n_cached; at-- > 0;)
        if (at % capacity == key % capacity) return is_near(op, AT(layout, POSITION, query), (double)at);
    return false;
}

/* One query of one head. Its keys are the cache's columns, then all of the operand's. */
typedef struct query {
    const ag__op *op;
    const tensor *in;
    size_t        d, row, kv_row, col, n_past;
} query;

static bool sees(const query *q, size_t key) {
    tensor layout = q->in[q->op->n_operands - 1];
    size_t seq    = q->in[Q].shape.dim[3] / q->op->attrs.batch;
    if (key < q->n_past) return sees_cached(q->op, layout, q->col, key);
    if (q->op->attrs.has_layout) return sees_own(q->op, layout, q->col, key - q->n_past);
    return key <= q->col && key / seq == q->col / seq && is_near(q->op, (double)q->col, (double)key);
}

static double key_at(const query *q, size_t k_or_v, size_t i, size_t key) {
    return key < q->n_past ? AT(q->in[PAST_K + k_or_v - K], q->kv_row + i, key)
                           : AT(q->in[k_or_v], q->kv_row + i, key - q->n_past);
}

static double dot_key(const query *q, size_t q_or_dy, size_t k_or_v, size_t key) {
    double sum = 0;
    EACH (i, q->d)
        sum += AT(q->in[q_or_dy], q->row + i, q->col) * key_at(q, k_or_v, i, key);
    return sum;
}

static void attend(const query *q, tensor out) {
    ag__opcode code       = q->op->code;
    bool       is_forward = code == AG__OP_ATTENTION || code == AG__OP_CACHED_ATTENTION;
    size_t     n_keys     = q->n_past + q->col + 1;
    double     p[n_keys], slope[n_keys], mean = 0, cap = q->op->attrs.soft_cap;
    double     scale = q->op->attrs.number != 0 ? q->op->attrs.number : 1 / sqrt((double)q->d);
    EACH (key, n_keys) {
        double score = dot_key(q, Q, K, key) * scale;
        slope[key]   = cap != 0 ? scale / pow(cosh(score / cap), 2) : scale;
        p[key]       = !sees(q, key) ? -INFINITY : cap != 0 ? cap * tanh(score / cap) : score;
    }
    softmax(p, p, n_keys, 1);
    EACH (key, is_forward ? 0 : n_keys)
        mean += p[key] * dot_key(q, DY, V, key);
    EACH (key, n_keys) {
        if (p[key] == 0) continue;
        double ds = is_forward ? 0 : p[key] * (dot_key(q, DY, V, key) - mean) * slope[key];
        EACH (i, q->d)
            if (is_forward)
                AT(out, q->row + i, q->col) += p[key] * key_at(q, V, i, key);
            else if (code == AG__OP_ATTENTION_DQ)
                AT(out, q->row + i, q->col) += ds * key_at(q, K, i, key);
            else if (code == AG__OP_ATTENTION_DK)
                AT(out, q->kv_row + i, key) += ds * AT(q->in[Q], q->row + i, q->col);
            else
                AT(out, q->kv_row + i, key) += p[key] * AT(q->in[DY], q->row + i, q->col);
    }
}

static void attention(const ag__op *op, const tensor *in, tensor out) {
    size_t d = in[Q].shape.dim[1] / op->attrs.heads, group = in[Q].shape.dim[1] / in[K].shape.dim[1];
    size_t n_past = op->code == AG__OP_CACHED_ATTENTION ? in[PAST_K].shape.dim[3] : 0;
    EACH (head, op->attrs.heads)
        EACH (col, in[Q].shape.dim[3])
            attend(&(query){op, in, d, head * d, head / group * d, col, n_past}, out);
}

static void attention_mask(const ag__op *op, tensor layout, tensor out) {
    EACH (row, out.shape.dim[1])
        EACH (key, out.shape.dim[3])
            AT(out, row, key) =
                (op->attrs.capacity ? sees_cached : sees_own)(op, layout, row, key) ? 0 : AG__MASKED;
}

/* ---- The host's ops ---- */

static void per_token(ag__opcode code, const tensor *in, tensor out, size_t col) {
    size_t n_rows = in[0].shape.dim[1];
    if (code == AG__OP_GATHER)
        EACH (row, out.shape.dim[1])
            AT(out, row, col) = AT(in[0], (size_t)in[1].data[col], row);
    if (code == AG__OP_SCATTER)
        EACH (row, n_rows)
            AT(out, (size_t)in[1].data[col], row) += AT(in[0], row, col);
    if (code == AG__OP_LOG_SUM_EXP) out.data[col] = log_sum_exp(&in[0].data[col], n_rows, out.size);
    if (code == AG__OP_LOSS && in[2].data[col] >= 0)
        out.data[col] = in[1].data[col] - AT(in[0], (size_t)in[2].data[col], col);
    if (code == AG__OP_LOSS_DX && in[2].data[col] >= 0)
        EACH (row, n_rows)
            AT(out, row, col) = in[3].data[col % in[3].size] * (exp(AT(in[0], row, col) - in[1].data[col]) -
                                                                (row == (size_t)in[2].data[col]));
}

static void peak(tensor x, tensor out) {
    EACH (i, x.size)
        out.data[0] = fmax(out.data[0], isnan(x.data[i]) ? INFINITY : fabs(x.data[i]));
}

static void cache_write(size_t capacity, tensor x, tensor layout, tensor out) {
    EACH (row, x.shape.dim[1])
        EACH (col, x.shape.dim[3])
            if (AT(layout, SEQUENCE, col) >= 0)
                AT(out, row,
                   (size_t)AT(layout, SEQUENCE, col) * capacity +
                       (size_t)AT(layout, POSITION, col) % capacity) = AT(x, row, col);
}

static void move_columns(ag__opcode code, tensor x, tensor columns, tensor out) {
    EACH (row, x.shape.dim[1])
        EACH (i, columns.size)
            if (code == AG__OP_GATHER_COLUMNS)
                AT(out, row, i) = AT(x, row, (size_t)columns.data[i]);
            else
                AT(out, row, (size_t)columns.data[i]) += AT(x, row, i);
}

/* ---- Functions ---- */

static void compute(const ag__op *op, const tensor *in, tensor out) {
    if (op->code != AG__OP_CACHE_WRITE) memset(out.data, 0, out.size * sizeof *out.data);
    switch (op->code) {
    case AG__OP_CONST:
        EACH (i, out.size)
            out.data[i] = op->data ? ag__dtype_get(op->data, op->data_dtype, i) : op->attrs.number;
        break;
    case AG__OP_DEQUANTIZE:
    case AG__OP_RESHAPE: memcpy(out.data, in[0].data, out.size * sizeof *out.data); break;
    case AG__OP_TRANSPOSE:
    case AG__OP_SLICE:
    case AG__OP_CONCAT: rearrange(op, in, out); break;
    case AG__OP_REDUCE_SUM:
    case AG__OP_REDUCE_MEAN:
    case AG__OP_REDUCE_MAX:
    case AG__OP_SOFTMAX: along(op, in[0], out); break;
    case AG__OP_MATMUL: matmul(op, in[0], in[1], out); break;
    case AG__OP_CONV: conv(in[0], in[1], out); break;
    case AG__OP_LINEAR:
    case AG__OP_LINEAR_DX:
    case AG__OP_LINEAR_DW: linear(op->code, in[0], in[1], out); break;
    case AG__OP_RMS_NORM:
    case AG__OP_RMS_NORM_DX:
    case AG__OP_RMS_NORM_DGAIN: norm(op, in, out); break;
    case AG__OP_ROPE: rope(op, in, out); break;
    case AG__OP_ATTENTION:
    case AG__OP_ATTENTION_DQ:
    case AG__OP_ATTENTION_DK:
    case AG__OP_ATTENTION_DV:
    case AG__OP_CACHED_ATTENTION: attention(op, in, out); break;
    case AG__OP_GATHER:
    case AG__OP_SCATTER:
    case AG__OP_LOG_SUM_EXP:
    case AG__OP_LOSS:
    case AG__OP_LOSS_DX:
        EACH (col, in[op->code == AG__OP_GATHER].shape.dim[3])
            per_token(op->code, in, out, col);
        break;
    case AG__OP_PEAK: peak(in[0], out); break;
    case AG__OP_CACHE_WRITE: cache_write(op->attrs.capacity, in[0], in[1], out); break;
    case AG__OP_ATTENTION_MASK: attention_mask(op, in[0], out); break;
    case AG__OP_GATHER_COLUMNS:
    case AG__OP_SCATTER_COLUMNS: move_columns(op->code, in[0], in[1], out); break;
    default: elementwise(op, in, out);
    }
}

static tensor tensor_of(const reference *r, ag__id id) {
    return (tensor){r->values[id], ag__shape_of(r->func, id), reference_size(r, id)};
}

static void add_noise(const reference *r, ag__id id) {
    uint64_t seed = ag__hash_word(r->noise_seed, id);
    EACH (i, reference_size(r, id))
        r->values[id][i] *= 1 + r->noise * (2 * ag__random_uniform(&seed) - 1);
}

void reference_run(const reference *r) {
    for (ag__id id = 1; id < r->func->ops.count; id++) {
        const ag__op *op = ag__op_at(r->func, id);
        tensor        in[AG__MAX_OPERANDS];
        EACH (i, AG__MAX_OPERANDS)
            in[i] = tensor_of(r, i < op->n_operands ? op->operands[i] : 0);
        if (op->code != AG__OP_INPUT) compute(op, in, tensor_of(r, id));
        if (r->noise != 0 && op->n_operands && !ag__op_is(op->code, AG__VIEW)) add_noise(r, id);
    }
}

reference reference_create(const ag__func *func) {
    assert_ok(ag__func_status(func));
    reference r = {func, .values = calloc(func->ops.count, sizeof *r.values)};
    REQUIRE(r.values);
    for (ag__id id = 0; id < func->ops.count; id++) {
        r.values[id] = calloc(reference_size(&r, id), sizeof(double));
        REQUIRE(r.values[id]);
    }
    return r;
}

void reference_destroy(reference *r) {
    EACH (id, r->func->ops.count)
        free(r->values[id]);
    free(r->values);
}

double rounded_to(ag__dtype dtype, double value) {
    uint32_t stored;
    ag__dtype_set(&stored, dtype, 0, (float)value);
    return ag__dtype_get(&stored, dtype, 0);
}
