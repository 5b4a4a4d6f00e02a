/* Statements are written loosely, in the 1.3 spelling, and then parsed and printed: layout and the
 * spelling of scalars are the printer's alone. As in Apple's own output, arguments are sorted by name
 * and each constant one is a statement of its own. */
#include "mil/emit.h"

#include "base/random.h"
#include "ir/int8.h"
#include "mil/check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The set that has run on the most machines, from maderix/ANE. */
static const char build_info[] =
    "[buildInfo = dict<string, string>({{\"coremlc-component-MIL\", \"3510.2.1\"}, "
    "{\"coremlc-version\", \"3505.4.1\"}, {\"coremltools-component-milinternal\", \"\"}, "
    "{\"coremltools-version\", \"9.0\"}})]";

typedef struct variable {
    char text[96];
} variable;

typedef struct stored_tensor {
    uint64_t hash;
    unsigned code;
    size_t   file, offset, size_bytes;
} stored_tensor;

typedef struct emitter {
    ag__mil_emit_options options;
    ag__mil_files       *files;
    AG__LIST(stored_tensor) stored;
    ag__string text;

    const ag__func *func;
    variable       *variables; /* by op */
    const char     *result;    /* of the statement being written */
    ag__string      arguments; /* and what it has so far, each after a comma */
} emitter;

/* ---- Statements ---- */

static void write_list(ag__string *text, const size_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++)
        ag__string_printf(text, "%s%zu", i ? "," : "", numbers[i]);
}

static void write_type_of(emitter *e, const char *element, const ag__shape *shape) {
    ag__string_printf(&e->text, "tensor<%s, [", element);
    write_list(&e->text, shape->dim, shape->rank);
    ag__string_printf(&e->text, "]>");
}

static void write_type(emitter *e, const ag__shape *shape) {
    write_type_of(e, "fp16", shape);
}

/* Exact, and written as C's %a would, whose point follows the locale. */
static variable half_text(uint16_t half) {
    variable    number;
    float       value = ag__f16_to_float(half);
    const char *sign  = half & 0x8000 ? "-" : "";
    if (isinf(value) || value == 0) {
        snprintf(number.text, sizeof number.text, "%s%s", sign, value == 0 ? "0x0p+0" : "inf");
        return number;
    }
    unsigned fraction = ag__float_bits(value) >> 11 & 0xfff;
    int      digits   = 3;
    for (; digits > 0 && fraction % 16 == 0; digits--)
        fraction /= 16;
    snprintf(number.text, sizeof number.text, "%s0x1%s%.*xp%+d", sign, digits ? "." : "", digits, fraction,
             ilogbf(value));
    return number;
}

static void pass_variable(emitter *e, const char *key, const char *name) {
    ag__string_printf(&e->arguments, ",%s = %s", key, name);
}

/* Leaves the constant's statement open at its payload. */
static void open_argument(emitter *e, const char *key, const char *type) {
    ag__string_printf(&e->arguments, ",%s = %s_%s", key, e->result, key);
    ag__string_printf(&e->text, "%s %s_%s = const()[name = string(\"%s_%s\"), val = %s(", type, e->result,
                      key, e->result, key, type);
}

static void pass_scalar(emitter *e, const char *key, const char *type, const char *payload) {
    open_argument(e, key, type);
    ag__string_printf(&e->text, "%s)];\n", payload);
}

static void pass_flag(emitter *e, const char *key, bool flag) {
    pass_scalar(e, key, "bool", flag ? "true" : "false");
}

static void pass_integer(emitter *e, const char *key, long long number) {
    open_argument(e, key, "int32");
    ag__string_printf(&e->text, "%lld)];\n", number);
}

static void pass_vector(emitter *e, const char *key, const size_t *numbers, size_t count) {
    char type[48];
    snprintf(type, sizeof type, "tensor<int32, [%zu]>", count);
    open_argument(e, key, type);
    ag__string_printf(&e->text, "[");
    write_list(&e->text, numbers, count);
    ag__string_printf(&e->text, "])];\n");
}

static void finish_statement_of(emitter *e, const char *op, const char *element, const ag__shape *shape) {
    write_type_of(e, element, shape);
    ag__string_printf(&e->text, " %s = %s(%.*s)[name = string(\"%s\")];\n", e->result, op,
                      (int)ag__max(e->arguments.length, 1) - 1,
                      e->arguments.data ? e->arguments.data + 1 : "", e->result);
    e->arguments.length = 0;
}

static void finish_statement(emitter *e, const char *op, const ag__shape *shape) {
    finish_statement_of(e, op, "fp16", shape);
}

/* ---- Constants ---- */

static ag_status round_to_half(double value, uint16_t *half) {
    *half = ag__float_to_f16((float)value);
    if (isnan(value)) return AG__FAIL(AG_ERR_UNSUPPORTED, "a constant is NaN");
    if (isinf(ag__f16_to_float(*half)) && !isinf(value))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the constant %g is too large for fp16", value);
    return AG_OK;
}

static bool is_stored(const emitter *e, const stored_tensor *tensor, const stored_tensor *wanted,
                      const void *bytes) {
    if (tensor->hash != wanted->hash || tensor->code != wanted->code ||
        tensor->size_bytes != wanted->size_bytes)
        return false;
    const ag__string *file = &e->files->list.items[tensor->file].contents;
    ag__blob_record   record;
    return ag__blob_read(file->data, file->length, tensor->offset, &record) == AG_OK &&
           memcmp(record.data, bytes, record.size_bytes) == 0;
}

static ag_status store_bytes(emitter *e, const char *element, const void *bytes, size_t size_bytes,
                             stored_tensor *out) {
    unsigned code = ag__mil_element_named(element)->blob_code;
    *out =
        (stored_tensor){.hash = ag__hash_bytes(0, bytes, size_bytes), .code = code, .size_bytes = size_bytes};
    for (size_t i = 0; i < e->stored.count; i++) {
        if (!is_stored(e, &e->stored.items[i], out, bytes)) continue;
        *out = e->stored.items[i];
        return AG_OK;
    }
    char path[48] = "weights/weight.bin";
    if (e->options.file_per_tensor) snprintf(path, sizeof path, "weights/w%03zu.bin", e->stored.count);
    if (e->options.file_per_tensor || e->stored.count == 0)
        if (!ag__mil_files_add(e->files, path)) return AG__NO_MEMORY();

    out->file             = e->files->list.count - 1;
    ag__string *file      = &e->files->list.items[out->file].contents;
    out->offset           = ag__blob_append(file, code, bytes, size_bytes);
    stored_tensor *stored = file->failed ? NULL : AG__PUSH(&e->stored);
    if (!stored) return AG__NO_MEMORY();
    *stored = *out;
    return AG_OK;
}

static ag_status store_halves(emitter *e, const ag__op *op, double factor, stored_tensor *out) {
    size_t    count  = ag__shape_size(&op->shape);
    uint16_t *halves = calloc(count, sizeof *halves);
    ag_status status = halves ? AG_OK : AG__NO_MEMORY();
    for (size_t i = 0; i < count && status == AG_OK; i++)
        status = round_to_half(
            factor * (op->data ? ag__dtype_get(op->data, op->data_dtype, i) : op->attrs.number), &halves[i]);
    if (status == AG_OK) status = store_bytes(e, "fp16", halves, count * sizeof *halves, out);
    free(halves);
    return status;
}

/* A typed BLOBFILE value: the constant's integers as int8, or its numbers times `factor` as fp16. */
static ag_status write_blob(emitter *e, const ag__op *op, const char *element, double factor) {
    stored_tensor stored;
    AG__TRY(strcmp(element, "int8") == 0
                ? store_bytes(e, element, op->data, ag__shape_size(&op->shape), &stored)
                : store_halves(e, op, factor, &stored));
    write_type_of(e, element, &op->shape);
    ag__string_printf(&e->text,
                      "(BLOBFILE(path = string(\"" AG__MIL_PATH_PREFIX "%s\"), offset = uint64(%zu)))",
                      e->files->list.items[stored.file].path, stored.offset);
    return AG_OK;
}

static ag_status write_constant(emitter *e, const ag__op *op) {
    write_type(e, &op->shape);
    ag__string_printf(&e->text, " %s = const()[name = string(\"%s\"), val = ", e->result, e->result);
    if (op->shape.rank == 0) {
        uint16_t half;
        AG__TRY(
            round_to_half(op->data ? ag__dtype_get(op->data, op->data_dtype, 0) : op->attrs.number, &half));
        ag__string_printf(&e->text, "fp16(%s)];\n", half_text(half).text);
        return AG_OK;
    }
    AG__TRY(write_blob(e, op, "fp16", 1));
    ag__string_printf(&e->text, "];\n");
    return AG_OK;
}

/* ---- int8 ---- */

#define UNIT_TEXT "0x1p-7" /* AG__I8_UNIT */

static ag_status pass_blob(emitter *e, const char *key, const ag__op *op, const char *element,
                           double factor) {
    ag__string_printf(&e->arguments, ",%s = %s_%s", key, e->result, key);
    write_type_of(e, element, &op->shape);
    ag__string_printf(&e->text, " %s_%s = const()[name = string(\"%s_%s\"), val = ", e->result, key,
                      e->result, key);
    AG__TRY(write_blob(e, op, element, factor));
    ag__string_printf(&e->text, "];\n");
    return AG_OK;
}

/* An int8 constant, or its product with a scale for each row. */
static ag_status write_int8_constant(emitter *e, const ag__op *op) {
    bool          has_scales = op->code == AG__OP_MUL;
    const ag__op *values     = has_scales ? ag__op_at(e->func, op->operands[0]) : op,
                 *scales     = ag__op_at(e->func, op->operands[1]);
    if (has_scales && !e->options.affine_scales && !e->options.old_header) {
        AG__TRY(pass_blob(e, "data", values, "int8", 1));
        AG__TRY(pass_blob(e, "scale", scales, "fp16", AG__I8_UNIT));
        finish_statement(e, "constexpr_blockwise_shift_scale", &values->shape);
        return AG_OK;
    }
    write_type(e, &values->shape);
    ag__string_printf(
        &e->text,
        " %s = constexpr_affine_dequantize()[axis = int32(0), name = string(\"%s\"), quantized_data = ",
        e->result, e->result);
    AG__TRY(write_blob(e, values, "int8", 1));
    ag__string_printf(&e->text, ", scale = %s", has_scales ? "" : "fp16(" UNIT_TEXT ")");
    if (has_scales) {
        ag__op vector = *scales;
        vector.shape  = (ag__shape){1, {scales->shape.dim[0]}};
        AG__TRY(write_blob(e, &vector, "fp16", AG__I8_UNIT));
    }
    ag__string_printf(&e->text, ", zero_point = int8(0)];\n");
    return AG_OK;
}

/* The result is `source` as fp16, by way of an int8 tensor that `op` makes of it. */
static void write_through_int8(emitter *e, const char *op, const char *source, const ag__shape *shape) {
    const char *result = e->result;
    variable    integers;
    snprintf(integers.text, sizeof integers.text, "%.88s_int8", result);
    e->result = integers.text;
    pass_variable(e, "input", source);
    if (strcmp(op, "quantize") == 0) {
        pass_scalar(e, "output_dtype", "string", "\"int8\"");
        pass_scalar(e, "scale", "fp16", UNIT_TEXT);
    }
    finish_statement_of(e, op, "int8", shape);
    e->result = result;
    pass_variable(e, "input", integers.text);
    pass_scalar(e, "scale", "fp16", UNIT_TEXT);
    finish_statement(e, "dequantize", shape);
}

/* Its rows are whole multiples of 64 bytes already. */
static void write_buffer_type(emitter *e, const ag__shape *shape) {
    size_t strides[AG__MAX_RANK], ones[AG__MAX_RANK];
    for (size_t axis = shape->rank, stride = 1; axis-- > 0; stride *= shape->dim[axis]) {
        strides[axis] = stride;
        ones[axis]    = 1;
    }
    ag__string_printf(&e->text, "tensor_buffer<int8, shape=[");
    write_list(&e->text, shape->dim, shape->rank);
    ag__string_printf(&e->text, "], strides=[");
    write_list(&e->text, strides, shape->rank);
    ag__string_printf(&e->text, "], interleave_factors=[");
    write_list(&e->text, ones, shape->rank);
    ag__string_printf(&e->text, "]>");
}

/* Whether a tensor constant is written only as a part of compressed weights. */
static bool is_only_compressed(const ag__func *func, ag__id constant) {
    bool is_used = false;
    for (ag__id id = constant + 1; ag__op_at(func, constant)->data && id < func->ops.count; id++) {
        const ag__op *user = ag__op_at(func, id);
        for (size_t i = 0; i < user->n_operands; i++) {
            if (user->operands[i] != constant) continue;
            if (!ag__is_scaled_int8_constant(func, user)) return false;
            is_used = true;
        }
    }
    return is_used;
}

/* ---- Ops ---- */

static void pass_conv_form(emitter *e) {
    static const size_t ones[2] = {1, 1}, zeros[4] = {0};
    pass_vector(e, "dilations", ones, 2);
    pass_integer(e, "groups", 1);
    pass_vector(e, "pad", zeros, 4);
    pass_scalar(e, "pad_type", "string", "\"valid\"");
    pass_vector(e, "strides", ones, 2);
}

static void pass_concat_form(emitter *e, size_t axis) {
    pass_integer(e, "axis", (long long)axis);
    pass_flag(e, "interleave", false);
    ag__string_printf(&e->arguments, ",values = (");
}

/* The arguments whose names sort before x. The last axis is written -1, the form that has run. */
static void pass_leading_arguments(emitter *e, const ag__op *op) {
    size_t    rank = op->shape.rank;
    long long axis = op->attrs.axis + 1 == rank ? -1 : (long long)op->attrs.axis;
    char      axes[32];
    switch (op->code) {
    case AG__OP_RESHAPE: pass_vector(e, "shape", op->shape.dim, rank); break;
    case AG__OP_TRANSPOSE: pass_vector(e, "perm", op->attrs.index, rank); break;
    case AG__OP_SOFTMAX: pass_integer(e, "axis", axis); break;
    case AG__OP_SLICE:
        pass_vector(e, "begin", op->attrs.index, rank);
        pass_vector(e, "size", op->shape.dim, rank);
        break;
    case AG__OP_REDUCE_SUM:
    case AG__OP_REDUCE_MAX:
        snprintf(axes, sizeof axes, "[%lld]", axis);
        pass_scalar(e, "axes", "tensor<int32, [1]>", axes);
        pass_flag(e, "keep_dims", true);
        break;
    case AG__OP_MATMUL:
        pass_flag(e, "transpose_x", op->attrs.transpose_x);
        pass_flag(e, "transpose_y", op->attrs.transpose_y);
        break;
    case AG__OP_CONV:
        pass_conv_form(e);
        pass_variable(e, "weight", e->variables[op->operands[1]].text);
        break;
    default: break;
    }
}

static ag_status write_op(emitter *e, const ag__op *op) {
    if (ag__is_scaled_int8_constant(e->func, op) || (op->data && op->data_dtype == AG__I8))
        return write_int8_constant(e, op);
    if (op->code == AG__OP_ROUND_TO_INT8) {
        write_through_int8(e, "quantize", e->variables[op->operands[0]].text, &op->shape);
        return AG_OK;
    }
    bool is_from_rewrite = op->code == AG__OP_EXP || op->code == AG__OP_DIV || op->code == AG__OP_REDUCE_MAX;
    if (!ag__op_is(op->code, AG__PROVEN) && !is_from_rewrite)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s is not one of the ANE's proven ops", ag__op_name(op->code));
    if (op->code == AG__OP_CONST) return write_constant(e, op);
    if (op->code == AG__OP_CONCAT) {
        pass_concat_form(e, op->attrs.axis);
        for (size_t i = 0; i < op->n_operands; i++)
            ag__string_printf(&e->arguments, "%s%s", e->variables[op->operands[i]].text,
                              i + 1 < op->n_operands ? "," : ")");
    } else {
        pass_leading_arguments(e, op);
        pass_variable(e, "x", e->variables[op->operands[0]].text);
        if (op->n_operands == 2 && op->code != AG__OP_CONV)
            pass_variable(e, "y", e->variables[op->operands[1]].text);
    }
    if (op->code == AG__OP_POW) {
        uint16_t exponent;
        AG__TRY(round_to_half(op->attrs.number, &exponent));
        pass_scalar(e, "y", "fp16", half_text(exponent).text);
    }
    finish_statement(e, ag__op_name(op->code), &op->shape);
    return AG_OK;
}

/* ---- Joined outputs ---- */

static size_t common_divisor(size_t a, size_t b) {
    return b ? common_divisor(b, a % b) : a;
}

ag__shape ag__mil_joined_shape(const ag__func *func) {
    if (func->outputs.count == 1) return ag__shape_of(func, func->outputs.items[0].value);
    size_t width = 0, common_size = 0, total = 0;
    for (size_t i = 0; i < func->outputs.count; i++) {
        ag__shape shape = ag__shape_of(func, func->outputs.items[i].value);
        width           = common_divisor(width, ag__shape_width(&shape));
        common_size     = common_divisor(common_size, ag__shape_size(&shape));
        total += ag__shape_size(&shape);
    }
    width = ag__max(width, 1);
    while (total / width > AG__ANE_MAX_CHANNELS && common_size % (2 * width) == 0)
        width *= 2;
    return ag__shape4(1, total / width, 1, width);
}

static variable joined_part(size_t index) {
    variable part;
    snprintf(part.text, sizeof part.text, "part%zu", index);
    return part;
}

static void write_join(emitter *e) {
    const ag__ports *outputs = &e->func->outputs;
    ag__shape        joined  = ag__mil_joined_shape(e->func);
    for (size_t i = 0; i < outputs->count; i++) {
        ag__shape given = ag__shape_of(e->func, outputs->items[i].value);
        ag__shape shape = ag__shape4(1, ag__shape_size(&given) / joined.dim[3], 1, joined.dim[3]);
        variable  part  = joined_part(i);
        e->result       = part.text;
        pass_vector(e, "shape", shape.dim, shape.rank);
        pass_variable(e, "x", e->variables[outputs->items[i].value].text);
        finish_statement(e, "reshape", &shape);
    }
    e->result = "o00";
    pass_concat_form(e, 1);
    for (size_t i = 0; i < outputs->count; i++)
        ag__string_printf(&e->arguments, "%s%s", joined_part(i).text, i + 1 < outputs->count ? "," : ")");
    finish_statement(e, "concat", &joined);
}

/* ---- Functions ---- */

/* "[<name>_]<op>_<index>". The index keeps it unique, whatever a kernel's author called the op. */
static variable name_variable(const ag__op *op, size_t index) {
    static const char allowed[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    variable          name;
    bool              named = op->name && op->name[0];
    snprintf(name.text, sizeof name.text, "%.40s%s%s_%zu", named ? op->name : "", named ? "_" : "",
             ag__op_name(op->code), index);
    for (char *c = name.text; *c; c++)
        if (!strchr(c == name.text ? allowed + 10 : allowed, *c)) *c = '_';
    return name;
}

static void name_ports(emitter *e, const ag__ports *ports) {
    for (size_t i = 0; i < ports->count; i++)
        snprintf(e->variables[ports->items[i].value].text, sizeof e->variables->text, "%s%s",
                 ports->items[i].name, ports->items[i].dtype == AG__I8 ? "_fp16" : "");
}

static void write_inputs(emitter *e) {
    const ag__ports *inputs = &e->func->inputs;
    for (size_t i = 0; i < inputs->count; i++) {
        const ag__port *port = &inputs->items[i];
        (port->dtype == AG__I8 ? write_buffer_type : write_type)(e, &ag__op_at(e->func, port->value)->shape);
        ag__string_printf(&e->text, " %s%s", port->name, i + 1 < inputs->count ? "," : "");
    }
    ag__string_printf(&e->text, ") {\n");
    for (size_t i = 0; i < inputs->count; i++) {
        const ag__port *port = &inputs->items[i];
        e->result            = e->variables[port->value].text;
        if (port->dtype == AG__I8)
            write_through_int8(e, "tensor_buffer_to_tensor<ios17>", port->name,
                               &ag__op_at(e->func, port->value)->shape);
    }
}

static ag_status write_function(emitter *e, const char *name) {
    const ag__func *func = e->func;
    bool            join = e->options.join_outputs && func->outputs.count > 1;
    for (ag__id id = 1; id < func->ops.count; id++)
        e->variables[id] = name_variable(ag__op_at(func, id), id);
    name_ports(e, &func->inputs);
    if (!join) name_ports(e, &func->outputs);

    ag__string_printf(&e->text, "func %s<%s>(", name, e->options.old_header ? "ios16" : "ios18");
    write_inputs(e);
    for (ag__id id = 1; id < func->ops.count; id++) {
        e->result = e->variables[id].text;
        if (ag__op_at(func, id)->code == AG__OP_INPUT || is_only_compressed(func, id)) continue;
        ag_status status = write_op(e, ag__op_at(func, id));
        if (status != AG_OK) return AG__CONTEXT(status, "%s: %s", func->name, e->result);
    }
    if (join) write_join(e);
    ag__string_printf(&e->text, "} -> (");
    for (size_t i = 0; i < (join ? 1 : func->outputs.count); i++)
        ag__string_printf(&e->text, "%s%s", i ? "," : "", func->outputs.items[i].name);
    ag__string_printf(&e->text, ");\n");
    return AG_OK;
}

static ag_status write_program(emitter *e, const ag__func *const *funcs, size_t n_funcs) {
    ag__string_printf(&e->text, "program(%s) %s {\n", e->options.old_header ? "1.0" : "1.3", build_info);
    for (size_t i = 0; i < n_funcs; i++) {
        e->func      = funcs[i];
        e->variables = calloc(e->func->ops.count, sizeof *e->variables);
        if (!e->variables) return AG__NO_MEMORY();
        ag_status status = write_function(e, ag__mil_function_name(i, n_funcs).text);
        free(e->variables);
        AG__TRY(status);
    }
    ag__string_printf(&e->text, "}");
    return e->text.failed || e->arguments.failed ? AG__NO_MEMORY() : AG_OK;
}

ag_status ag__mil_emit(const ag__func *const *funcs, size_t n_funcs, const ag__mil_emit_options *options,
                       ag__mil_bundle *out) {
    *out      = (ag__mil_bundle){0};
    emitter e = {.files = &out->files};
    if (options) e.options = *options;

    ag__mil_program *program = NULL;
    ag_status        status  = write_program(&e, funcs, n_funcs);
    if (status == AG_OK) status = ag__mil_parse(e.text.data, e.text.length, &program);
    if (status == AG_OK) status = ag__mil_print(program, &out->text);
    if (status == AG_OK)
        out->length = strlen(out->text);
    else
        ag__mil_bundle_free(out);
    ag__mil_program_destroy(program);
    free(e.text.data);
    free(e.arguments.data);
    free(e.stored.items);
    return status;
}

ag__mil_function_string ag__mil_function_name(size_t index, size_t n_funcs) {
    ag__mil_function_string name = {"main"};
    if (n_funcs > 1) snprintf(name.text, sizeof name.text, "f%03zu", index);
    return name;
}
