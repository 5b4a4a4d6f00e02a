#include "mil/cost.h"

#include "mil/emit.h"
#include "mil/rewrite.h"
#include "mil/signature.h"

#include <math.h>
#include <stdlib.h>

/* Fitted by tests/oracle/ane_timings.py, and the same for every chip. */
#define INPUT_GB_PER_S 51.6      /* the most at which ports are read and written */
#define INPUT_CONV_SLOWDOWN 2.14 /* of a conv whose weight is no constant */
#define NOTCH_SLOWDOWN 2.39      /* see ag__chip_has_notch */
#define INT8_SPEEDUP 2.08        /* with weights and activations both in int8 */

/* Assumed, since no published timing isolates it: other ops pass over their data on the chip, at this many
 * times the rate of memory. */
#define VECTOR_SPEEDUP 4

/* The engine holds this much of an operand. A larger weight is read again for each tile of tokens. */
#define TILE_BYTES 1048576.0

/* Where a variable's elements come from, behind any views and conversions. */
typedef struct origin {
    const ag__mil_decl *root;          /* the input, constant or computed value */
    double              element_bytes; /* as stored there */
    bool                is_constant;
    double              unread_bytes; /* of an input: what no matmul has streamed as its weight */
} origin;

typedef struct estimator {
    const ag__chip     *chip;
    origin             *origins; /* by variable */
    const ag__mil_node *last_weight;
    ag__cost            cost;
} estimator;

static double size_of(const ag__mil_type *type) {
    return ag__mil_type_is_static(type) ? (double)ag__mil_type_size(type) : 0;
}

static double element_bytes(const ag__mil_type *type) {
    const ag__mil_element *element = type ? ag__mil_element_named(type->name) : NULL;
    return element ? element->bits / 8.0 : 2;
}

static double bytes_of(const ag__mil_type *type) {
    return size_of(type) * element_bytes(type);
}

/* Counting from the last axis; 1 where there is no such axis. */
static double extent(const ag__mil_type *type, size_t from_last) {
    return from_last < type->rank ? (double)type->dim[type->rank - 1 - from_last] : 1;
}

static origin origin_of(const estimator *self, const ag__mil_node *operand) {
    if (operand->decl) return self->origins[operand->decl->index];
    return (origin){.element_bytes = element_bytes(ag__mil_type_of(operand)), .is_constant = true};
}

static bool is_input(origin from) {
    return from.root && !from.root->statement;
}

/* The first of these arguments or attributes that the statement has. */
static const ag__mil_node *operand_among(const ag__mil_statement *statement, const char *keys) {
    const ag__mil_node *lists[] = {statement->arguments, statement->attributes};
    for (size_t i = 0; i < AG__COUNT(lists); i++)
        for (const ag__mil_node *node = lists[i]; node; node = node->next)
            if (ag__mil_is_one_of(node->key, keys) && ag__mil_type_of(node)) return node;
    return NULL;
}

static double port_bytes_per_ms(const ag__chip *chip) {
    return 1e6 * fmin(chip->gb_per_s, INPUT_GB_PER_S);
}

/* ---- Matmuls ---- */

/* `batch` times, a weight of rows x depth on depth x tokens activations. */
typedef struct matmul {
    const ag__mil_node *weight, *activation;
    double              batch, rows, depth, tokens;
    bool                is_conv;
} matmul;

static bool same_tensor(const ag__mil_node *a, const ag__mil_node *b) {
    if (a->decl && a->decl == b->decl) return true;
    const ag__mil_node *values[] = {ag__mil_constant(a), ag__mil_constant(b)};
    const char         *paths[2];
    uint64_t            offsets[2];
    for (size_t i = 0; i < 2; i++)
        if (!values[i] || values[i]->first->kind != AG__MIL_BLOB ||
            ag__mil_blob_place(values[i], &paths[i], &offsets[i]) != AG_OK)
            return false;
    return offsets[0] == offsets[1] && strcmp(paths[0], paths[1]) == 0;
}

static void add_matmul(estimator *self, matmul m) {
    origin weight = origin_of(self, m.weight), activation = origin_of(self, m.activation);
    bool   in_int8      = weight.element_bytes <= 1 && activation.element_bytes <= 1;
    double flops        = 2 * m.batch * m.rows * m.depth * m.tokens;
    double matrix_bytes = m.rows * m.depth * weight.element_bytes;
    double tile         = exp2(floor(log2(TILE_BYTES / (m.depth * (activation.element_bytes <= 1 ? 1 : 2)))));
    double reads        = matrix_bytes > TILE_BYTES ? ceil(m.tokens / fmax(tile, 1)) : 1;

    /* A small weight stays on the chip if it was computed there, or if the last matmul used it too. */
    bool is_computed = !weight.is_constant && !is_input(weight);
    if (matrix_bytes <= TILE_BYTES &&
        (is_computed || (self->last_weight && same_tensor(self->last_weight, m.weight))))
        reads = 0;
    self->last_weight = m.weight;
    if (is_input(weight)) self->origins[weight.root->index].unread_bytes -= m.batch * matrix_bytes;

    double stream_ms = reads * m.batch * matrix_bytes /
                       (weight.is_constant ? 1e6 * self->chip->gb_per_s : port_bytes_per_ms(self->chip));
    if (matrix_bytes < 0x1p60 && ag__chip_has_notch(self->chip, (size_t)matrix_bytes))
        stream_ms *= NOTCH_SLOWDOWN;
    double ms = fmax(stream_ms, flops / (1e9 * self->chip->tflops * (in_int8 ? INT8_SPEEDUP : 1)));
    self->cost.matmul_ms += m.is_conv && !weight.is_constant ? INPUT_CONV_SLOWDOWN * ms : ms;
    self->cost.flops += flops;
}

/* A constant before an input, and an input before a computed value. */
static int claim_to_be_weight(origin from) {
    return from.is_constant ? 2 : is_input(from);
}

static matmul read_matmul(const estimator *self, const ag__mil_statement *statement, const ag__mil_node *x,
                          const ag__mil_node *y) {
    const ag__mil_type *result = statement->results->type, *x_type = ag__mil_type_of(x),
                       *y_type = ag__mil_type_of(y);
    if (strcmp(statement->op, "matmul") != 0) { /* conv and linear: y is [out, ...] */
        double rows = y_type->rank ? (double)y_type->dim[0] : 1;
        return (matmul){
            y, x, 1, rows, size_of(y_type) / rows, size_of(result) / rows, statement->op[0] == 'c'};
    }
    bool transposes_x = false;
    ag__mil_read_flag(ag__mil_find(statement->arguments, "transpose_x"), &transposes_x);
    double depth       = extent(x_type, transposes_x && x_type->rank > 1);
    int    lead        = claim_to_be_weight(origin_of(self, x)) - claim_to_be_weight(origin_of(self, y));
    bool   x_is_weight = lead ? lead > 0 : size_of(x_type) >= size_of(y_type);
    double rows        = extent(result, x_is_weight);
    double batch       = fmax(1, size_of(x_is_weight ? x_type : y_type) / (rows * depth));
    return (matmul){x_is_weight ? x : y,
                    x_is_weight ? y : x,
                    batch,
                    rows,
                    depth,
                    size_of(result) / (batch * rows),
                    false};
}

/* ---- Statements ---- */

static void add_vector_work(estimator *self, double n_elements) {
    self->cost.vector_ms += 2 * n_elements / (VECTOR_SPEEDUP * 1e6 * self->chip->gb_per_s);
}

/* Fused attention is its two matmuls and a softmax. */
static void add_attention(estimator *self, const ag__mil_type *query, const ag__mil_type *key) {
    double n_scores = size_of(query) / extent(query, 0) * extent(key, 1),
           flops    = 4 * n_scores * extent(query, 0);
    self->cost.matmul_ms += flops / (1e9 * self->chip->tflops);
    self->cost.flops += flops;
    add_vector_work(self, n_scores);
}

static bool has_size(const ag__mil_node *operand) {
    return operand && size_of(ag__mil_type_of(operand)) > 0;
}

static ag_status add_statement(estimator *self, const ag__mil_statement *statement) {
    const char         *op     = statement->op;
    const ag__mil_node *x      = operand_among(statement, "x input query"),
                       *y      = operand_among(statement, "y weight key");
    const ag__mil_node *packed = operand_among(statement, "data quantized_data indices nonzero_data");
    bool                is_view =
        x && ag__mil_is_one_of(op, "reshape expand_dims squeeze slice_by_size slice_by_index split "
                                   "identity cast dequantize tensor_buffer_to_tensor");
    bool is_constant = strncmp(op, "const", 5) == 0; /* the constexpr_ ops too */
    for (const ag__mil_decl *result = statement->results; result; result = result->next) {
        if (result->type->kind == AG__MIL_TENSOR && !ag__mil_type_is_static(result->type))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "line %zu: %s has no fixed size", statement->line,
                            result->name);
        origin made = {result, element_bytes(result->type), is_constant, 0};
        if (is_constant && packed && size_of(result->type) > 0)
            made.element_bytes = bytes_of(ag__mil_type_of(packed)) / size_of(result->type);
        /* A transposed weight is still streamed from where it is stored. */
        self->origins[result->index] =
            is_view || (x && strcmp(op, "transpose") == 0) ? origin_of(self, x) : made;
    }
    if (!statement->results || is_constant || is_view || strcmp(op, "quantize") == 0) return AG_OK;

    bool is_attention = strcmp(op, "scaled_dot_product_attention") == 0;
    if (!is_attention && !ag__mil_is_one_of(op, "matmul conv linear"))
        add_vector_work(self, fmax(size_of(statement->results->type), size_of(ag__mil_type_of(x))));
    else if (!has_size(x) || !has_size(y) || size_of(statement->results->type) == 0)
        return AG__FAIL(AG_ERR_INVALID, "line %zu: %s needs two defined operands, and none of them empty",
                        statement->line, op);
    else if (is_attention)
        add_attention(self, ag__mil_type_of(x), ag__mil_type_of(y));
    else
        add_matmul(self, read_matmul(self, statement, x, y));
    return AG_OK;
}

static ag_status add_function(estimator *self, const ag__mil_function *function) {
    for (const ag__mil_decl *input = function->inputs; input; input = input->next) {
        if (!ag__mil_type_is_static(input->type))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "line %zu: input %s is not a tensor of a fixed size",
                            input->line, input->name);
        self->origins[input->index] =
            (origin){input, element_bytes(input->type), false, bytes_of(input->type)};
    }
    for (const ag__mil_statement *statement = function->statements; statement; statement = statement->next)
        AG__TRY(add_statement(self, statement));
    double port_bytes = 0;
    for (const ag__mil_decl *input = function->inputs; input; input = input->next)
        port_bytes += fmax(0, self->origins[input->index].unread_bytes);
    for (const ag__mil_node *output = function->outputs; output; output = output->next) {
        if (!output->decl)
            return AG__FAIL(AG_ERR_INVALID, "line %zu: output %s is not defined", function->outputs_line,
                            output->text);
        port_bytes += bytes_of(output->decl->type);
    }
    self->cost.transfer_ms = port_bytes / port_bytes_per_ms(self->chip);
    return AG_OK;
}

ag_status ag__mil_cost(const ag__mil_function *function, const ag__chip *chip, ag__cost *out) {
    estimator self   = {.chip = chip, .origins = calloc(function->n_decls + 1, sizeof(origin))};
    ag_status status = self.origins ? add_function(&self, function) : AG__NO_MEMORY();
    free(self.origins);
    *out = self.cost;
    return status;
}

ag_status ag__kernel_cost(const ag__func *kernel, unsigned rewrites, const ag__chip *chip, ag__cost *out) {
    ag__mil_bundle   bundle;
    ag__mil_program *program = NULL;
    AG__TRY(ag__mil_emit_kernel(kernel, rewrites, &bundle));
    ag_status status = ag__mil_parse(bundle.text, bundle.length, &program);
    if (status == AG_OK) status = ag__mil_cost(program->functions, chip, out);
    ag__mil_program_destroy(program);
    ag__mil_bundle_free(&bundle);
    return status;
}
