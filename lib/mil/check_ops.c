/* The rules about one statement. */
#include "mil/checker.h"

#include "base/dtype.h"
#include "mil/import.h"
#include "mil/signature.h"

enum { MAX_CONV_IN_CHANNELS = 16384, MAX_KERNEL_WIDTH = 13, WIDE_FAN_IN = 12 };

static const ag__mil_node *argument(const ag__mil_statement *statement, const char *key) {
    return ag__mil_find(statement->arguments, key);
}

/* The type of an operand that is a tensor of known shape and at least this rank, or NULL. */
static const ag__mil_type *tensor_type(const ag__mil_node *operand, size_t rank) {
    const ag__mil_type *type = ag__mil_type_of(operand);
    return ag__mil_type_is_static(type) && type->rank >= rank ? type : NULL;
}

/* The op that made an operand: "const" for an inline value, and "" for an input. */
static const char *maker(const ag__mil_node *operand) {
    if (operand && operand->kind == AG__MIL_VALUE) return "const";
    return operand && operand->decl && operand->decl->statement ? operand->decl->statement->op : "";
}

static bool has_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_constant(const ag__mil_node *operand) {
    return has_prefix(maker(operand), "const"); /* the constexpr_ ops too */
}

/* ---- Operands ---- */

static void check_blob(ag__checker *c, const ag__mil_node *value) {
    ag__blob_use use = {.line = c->line};
    if (ag__mil_blob_place(value, &use.path, &use.offset) != AG_OK) {
        ag__checker_report(c, AG__RULE_BLOB_RECORD, "%s", ag_last_error());
        return;
    }
    const ag__mil_element *element = ag__mil_element_named(value->type->name);
    if (element && ag__mil_type_is_static(value->type))
        use.size_bytes = ag__size_mul(ag__mil_type_size(value->type), element->bits) / 8;
    ag__blob_use *listed = AG__PUSH(&c->blob_uses);
    if (listed) *listed = use;

    ag__blob_record record;
    ag_status       status = c->files ? ag__mil_files_read(c->files, value, &record) : AG_OK;
    c->out_of_memory |= !listed || status == AG_ERR_MEMORY;
    if (status != AG_OK) ag__checker_report(c, AG__RULE_BLOB_RECORD, "%s", ag_last_error());
}

static void check_operand(ag__checker *c, const ag__mil_node *operand, const char *key) {
    if (operand->kind == AG__MIL_PARENS) {
        for (const ag__mil_node *item = operand->first; item; item = item->next)
            check_operand(c, item, key);
    } else if (operand->kind == AG__MIL_NAME) {
        if (!operand->decl)
            ag__checker_report(c, AG__RULE_WELL_FORMED, "%s is not defined before its use", operand->text);
    } else if (operand->kind != AG__MIL_VALUE) {
        ag__checker_report(c, AG__RULE_TYPED_ARGS, "the value of %s has no type", key);
    } else if (operand->first->kind == AG__MIL_BLOB) {
        check_blob(c, operand);
    } else if (operand->type->kind == AG__MIL_TENSOR && !ag__mil_read_tensor(operand, NULL)) {
        ag__checker_report(c, AG__RULE_WELL_FORMED, "the value of %s is not of type %s", key,
                           ag__mil_type_text(operand->type).text);
    }
}

static void check_setting(ag__checker *c, const ag__mil_parameter *parameter, const ag__mil_node *operand) {
    static const struct {
        ag__mil_parameter_kind kind;
        size_t                 rank;
        const char            *elements, *description;
    } forms[] = {
        {AG__MIL_TAKES_INTEGER, 0, "int32", "an int32 scalar"},
        {AG__MIL_TAKES_INTEGERS, 1, "int32 int16 int8", "an int32 vector"},
        {AG__MIL_TAKES_FLAG, 0, "bool", "a bool scalar"},
        {AG__MIL_TAKES_FLAGS, 1, "bool", "a bool vector"},
        {AG__MIL_TAKES_FLOAT, 0, "fp16 fp32", "an fp16 scalar"},
        {AG__MIL_TAKES_STRING, 0, "string", "a string"},
    };
    const ag__mil_type *type = ag__mil_type_of(operand);
    for (size_t i = 0; type && i < AG__COUNT(forms); i++) {
        if (forms[i].kind != parameter->kind) continue;
        if (type->rank != forms[i].rank || !ag__mil_is_one_of(type->name, forms[i].elements))
            ag__checker_report(c, AG__RULE_TYPED_ARGS, "%s is %s, not %s", parameter->name,
                               ag__mil_type_text(type).text, forms[i].description);
        else if (!is_constant(operand))
            ag__checker_report(c, AG__RULE_STATIC_SHAPES, "%s is not a constant", parameter->name);
    }
}

static void check_arguments(ag__checker *c, const ag__mil_statement *statement) {
    for (const ag__mil_node *node = statement->arguments; node; node = node->next)
        check_operand(c, node, node->key);
    for (const ag__mil_node *node = statement->attributes; node; node = node->next)
        check_operand(c, node, node->key);
    const char       *cursor = ag__mil_signature(statement->op);
    ag__mil_parameter parameter;
    while (cursor && ag__mil_next_parameter(&cursor, &parameter)) {
        const ag__mil_node *operand = argument(statement, parameter.name);
        if (operand)
            check_setting(c, &parameter, operand);
        else if (!parameter.optional)
            ag__checker_report(c, AG__RULE_EXPLICIT_ARGS, "%s is left out", parameter.name);
    }
}

/* ---- Rules of single ops ---- */

static void check_const(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_node *value = ag__mil_find(statement->attributes, "val");
    if (!value || value->kind == AG__MIL_NAME || statement->arguments)
        ag__checker_report(c, AG__RULE_WELL_FORMED, "its value goes in an attribute: const()[val = ...]");
    else if (!statement->results || statement->results->next)
        ag__checker_report(c, AG__RULE_WELL_FORMED, "it has one result");
    else if (value->type && !ag__mil_type_equal(value->type, statement->results->type))
        ag__checker_report(c, AG__RULE_WELL_FORMED, "its val is %s", ag__mil_type_text(value->type).text);
}

static void check_conv(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_type *x      = tensor_type(argument(statement, "x"), 3);
    const ag__mil_type *weight = tensor_type(argument(statement, "weight"), 3);
    if (argument(statement, "bias")) ag__checker_report(c, AG__RULE_NO_CONV_BIAS, "it has a bias");
    if (!x || !weight) return;
    if (x->dim[1] > MAX_CONV_IN_CHANNELS)
        ag__checker_report(c, AG__RULE_CONV_IN_CHANNELS, "it has %zu input channels, past %d", x->dim[1],
                           MAX_CONV_IN_CHANNELS);
    if (weight->dim[weight->rank - 1] > MAX_KERNEL_WIDTH)
        ag__checker_report(c, AG__RULE_CONV_SHAPE, "its kernel is %zu wide", weight->dim[weight->rank - 1]);
    ag__mil_integers groups = {0};
    if (ag__mil_read_integers(argument(statement, "groups"), &groups) &&
        (groups.at[0] < 1 || x->dim[1] % (size_t)groups.at[0] || weight->dim[0] % (size_t)groups.at[0]))
        ag__checker_report(c, AG__RULE_CONV_SHAPE, "%lld groups do not divide %zu and %zu channels",
                           (long long)groups.at[0], x->dim[1], weight->dim[0]);
    if (is_constant(argument(statement, "weight"))) return;
    if (x->dim[0] > 1)
        ag__checker_report_error(c, AG__RULE_CONV_CONST_WEIGHT,
                                 "its weight is no constant, and its batch is %zu", x->dim[0]);
    else
        ag__checker_report(c, AG__RULE_CONV_CONST_WEIGHT, "its weight is no constant");
}

static bool agree_beside(const ag__mil_type *a, const ag__mil_type *b, size_t free_axis) {
    bool agree = a->rank == b->rank;
    for (size_t axis = 0; agree && axis < a->rank; axis++)
        agree = axis == free_axis || a->dim[axis] == b->dim[axis];
    return agree;
}

static void check_concat(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_node *values = argument(statement, "values");
    ag__mil_integers    axis   = {0};
    bool                interleave;
    if (ag__mil_read_flag(argument(statement, "interleave"), &interleave) && interleave)
        ag__checker_report(c, AG__RULE_CONCAT_FORM, "interleave is true");
    bool has_axis = ag__mil_read_integers(argument(statement, "axis"), &axis);
    if (axis.at[0] < 0) ag__checker_report(c, AG__RULE_CONCAT_FORM, "its axis is negative");
    if (!values) return;

    const ag__mil_node *first = values->kind == AG__MIL_PARENS ? values->first : NULL;
    size_t              count = 0;
    for (const ag__mil_node *value = first; value; value = value->next, count++) {
        const ag__mil_type *a = tensor_type(first, 0), *b = tensor_type(value, 0);
        if (a && b && has_axis && axis.at[0] >= 0 && !agree_beside(a, b, (size_t)axis.at[0]))
            ag__checker_report(c, AG__RULE_CONCAT_FORM, "%s and %s differ beside axis %lld",
                               ag__mil_type_text(a).text, ag__mil_type_text(b).text, (long long)axis.at[0]);
    }
    if (count < 2) ag__checker_report(c, AG__RULE_CONCAT_FORM, "it has fewer than two inputs");
    if (count >= WIDE_FAN_IN) ag__checker_report(c, AG__RULE_WIDE_FAN_IN, "%zu branches meet in it", count);
}

static void check_softmax(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_type *x    = tensor_type(argument(statement, "x"), 1);
    ag__mil_integers    axis = {0};
    if (!x || !ag__mil_read_integers(argument(statement, "axis"), &axis)) return;
    size_t width = x->dim[x->rank - 1];
    if ((axis.at[0] == -1 || axis.at[0] == (int64_t)x->rank - 1) && (width & (width - 1)) != 0)
        ag__checker_report(c, AG__RULE_SOFTMAX_SIZE, "%zu is not a power of two", width);
}

static void check_attention(ag__checker *c, const ag__mil_statement *statement) {
    if (argument(statement, "attn_mask"))
        ag__checker_report(c, AG__RULE_NO_SDPA_MASK, "the ANE ignores attn_mask, with no error");
}

static bool is_zero_in_fp16(const ag__mil_node *operand) {
    double number;
    return ag__mil_read_number(operand, &number) && (ag__float_to_f16((float)number) & 0x7fff) == 0;
}

static void check_mul(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_node *x = argument(statement, "x"), *y = argument(statement, "y");
    if ((has_prefix(maker(x), "reduce_") && is_zero_in_fp16(y)) ||
        (has_prefix(maker(y), "reduce_") && is_zero_in_fp16(x)))
        ag__checker_report(c, AG__RULE_NO_REDUCE_TIMES_ZERO,
                           "a reduction is multiplied by what is 0 in fp16");
}

static bool is_reduced(const ag__checker *c, const ag__mil_node *operand) {
    return operand && operand->decl && c->reduced[operand->decl->index];
}

static void check_root(ag__checker *c, const ag__mil_statement *statement) {
    if (is_reduced(c, argument(statement, "x")))
        ag__checker_report(c, AG__RULE_NO_SQRT_AFTER_REDUCE, "it follows a reduction");
}

static void check_nonlinearity(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_node *operand = argument(statement, "x");
    const ag__mil_type *x       = tensor_type(operand, 1);
    if (x && strcmp(maker(operand), "square") == 0 && x->dim[x->rank - 1] % 128 > 64)
        ag__checker_report(c, AG__RULE_NO_SQUARE_OP, "it follows square at a width of %zu",
                           x->dim[x->rank - 1]);
}

/* The older op has attributes in place of arguments. */
static void check_compressed(ag__checker *c, const ag__mil_statement *statement) {
    const ag__mil_node *given = argument(statement, "data");
    const ag__mil_type *data =
        tensor_type(given ? given : ag__mil_find(statement->attributes, "quantized_data"), 1);
    const ag__mil_type *scale = tensor_type(argument(statement, "scale"), 2);
    if (ag__mil_is_tensor_of(data, "uint8"))
        ag__checker_report(c, AG__RULE_INT8_FORM, "uint8 data compiles, and gives wrong numbers");
    if (scale && ag__mil_type_size(scale) > scale->dim[0])
        ag__checker_report(c, AG__RULE_INT8_FORM, "its scales, %s, cut a row into blocks",
                           ag__mil_type_text(scale).text);
}

static const struct {
    const char *ops;
    void (*check)(ag__checker *c, const ag__mil_statement *statement);
} op_checks[] = {
    {"const", check_const},
    {"conv", check_conv},
    {"concat", check_concat},
    {"softmax", check_softmax},
    {"scaled_dot_product_attention", check_attention},
    {"mul", check_mul},
    {"constexpr_blockwise_shift_scale constexpr_affine_dequantize", check_compressed},
    {"sqrt rsqrt", check_root},
    {"sigmoid tanh silu gelu relu exp log sqrt rsqrt softmax sin cos erf", check_nonlinearity},
};

/* ---- Rules of every op ---- */

static void check_standing(ag__checker *c, const ag__mil_statement *statement) {
    ag__mil_standing standing = ag__mil_op_standing(statement->op);
    if (has_prefix(statement->op, "gather") && is_constant(argument(statement, "indices")))
        standing = AG__MIL_UNPROVEN;
    switch (standing) {
    case AG__MIL_PROVEN: break;
    case AG__MIL_UNPROVEN:
        ag__checker_report(c, AG__RULE_UNPROVEN_OP, "the op is outside the safe subset");
        break;
    case AG__MIL_NO_SUCH_OP: ag__checker_report(c, AG__RULE_KNOWN_OP, "MIL has no such op"); break;
    case AG__MIL_FAILS:
        ag__checker_report(c, AG__RULE_KNOWN_OP, "the op does not compile for the ANE");
        break;
    case AG__MIL_STATE_OP: ag__checker_report(c, AG__RULE_NO_STATE_OPS, "the ANE keeps no state"); break;
    case AG__MIL_INDEXING_OP:
        ag__checker_report(c, AG__RULE_NO_RUNTIME_INDEX, "it indexes at run time");
        break;
    }
}

/* A cast to fp32 is how an fp32 port is written, which is another rule's concern. */
static void check_precision(ag__checker *c, const ag__mil_statement *statement) {
    bool is_cast = strcmp(statement->op, "cast") == 0;
    if (is_cast && ag__mil_is_tensor_of(c->type, "int32"))
        ag__checker_report(c, AG__RULE_FP16_COMPUTE, "the ANE has no int32 arithmetic");
    if (!is_cast && !has_prefix(statement->op, "const") && ag__mil_is_tensor_of(c->type, "fp32"))
        ag__checker_report(c, AG__RULE_FP16_COMPUTE, "the ANE computes this in fp16");
}

static void track_reductions(ag__checker *c, const ag__mil_statement *statement) {
    if (!statement->results) return;
    const ag__mil_node *x = argument(statement, "x"), *y = argument(statement, "y");
    bool carries = ag__mil_is_one_of(statement->op, "add sub mul real_div maximum clip cast") &&
                   ((is_reduced(c, x) && (!y || is_constant(y))) || (is_constant(x) && is_reduced(c, y)));
    c->reduced[statement->results->index] = carries || has_prefix(statement->op, "reduce_");
}

void ag__check_statement(ag__checker *c, const ag__mil_statement *statement) {
    size_t earlier_errors = c->findings->n_errors;
    check_standing(c, statement);
    check_arguments(c, statement);
    check_precision(c, statement);
    for (size_t i = 0; i < AG__COUNT(op_checks); i++)
        if (ag__mil_is_one_of(statement->op, op_checks[i].ops)) op_checks[i].check(c, statement);
    track_reductions(c, statement);

    /* After another error, inferring the result would mostly say the same again. */
    ag_status status = c->findings->n_errors == earlier_errors ? ag__mil_verify_statement(statement) : AG_OK;
    if (status == AG_ERR_INVALID) ag__checker_report(c, AG__RULE_WELL_FORMED, "%s", ag_last_error());
    c->out_of_memory |= status == AG_ERR_MEMORY;
}
