#include "mil/checker.h"

#include "mil/signature.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RANK           = 5,
    MAX_EXTENT         = 16384,
    MAX_EXTENT_FROM_M4 = 65536,
    ROW_BYTES          = 64,
    MIN_PORT_WIDTH     = 64,
    MIN_CHANNELS       = 128
};
#define MAX_CONSTANT_BYTES ((size_t)2 << 30)

const ag__rule *ag__rule_at(ag__rule_id id) {
    static const ag__rule rules[] = {
#define AG_RULE(id, name, severity, chips, scope, remedy, source) \
    {name, severity, chips, scope, remedy, source},
#include "mil/rules.def"
#undef AG_RULE
    };
    return &rules[id];
}

/* ---- Findings ---- */

static void look_at(ag__checker *c, size_t line, const char *what, const char *name,
                    const ag__mil_type *type) {
    c->line = line;
    c->what = what;
    c->name = name;
    c->type = type;
}

static void add_finding(ag__checker *c, ag__rule_id rule, ag__severity severity, const char *format,
                        va_list arguments) {
    char cause[768], type[160] = "", message[1280];
    vsnprintf(cause, sizeof cause, format, arguments);
    if (c->type) snprintf(type, sizeof type, " (%s)", ag__mil_type_text(c->type).text);
    snprintf(message, sizeof message, "%.64s%s%.200s%s: %s", c->what, c->name[0] ? " " : "", c->name, type,
             cause);

    const char  *copy    = ag__arena_string(&c->findings->arena, message, strlen(message));
    ag__finding *finding = copy ? AG__PUSH(&c->findings->list) : NULL;
    if (!finding) {
        c->out_of_memory = true;
        return;
    }
    *finding = (ag__finding){rule, severity, c->line, copy};
    c->findings->n_errors += severity == AG__ERROR;
}

void ag__checker_report(ag__checker *c, ag__rule_id rule, const char *format, ...) {
    if (!(ag__rule_at(rule)->chips & c->chips)) return;
    va_list arguments;
    va_start(arguments, format);
    add_finding(c, rule, ag__rule_at(rule)->severity, format, arguments);
    va_end(arguments);
}

void ag__checker_report_error(ag__checker *c, ag__rule_id rule, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_finding(c, rule, AG__ERROR, format, arguments);
    va_end(arguments);
}

static int compare_sizes(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

static int compare_findings(const void *left, const void *right) {
    const ag__finding *a = left, *b = right;
    if (a->line != b->line) return compare_sizes(a->line, b->line);
    return a->rule != b->rule ? compare_sizes(a->rule, b->rule) : strcmp(a->message, b->message);
}

void ag__findings_free(ag__findings *findings) {
    free(findings->list.items);
    ag__arena_free(&findings->arena);
    *findings = (ag__findings){0};
}

/* ---- Variables ---- */

static bool made_by(const ag__mil_decl *decl, const char *op) {
    return decl->statement && strcmp(decl->statement->op, op) == 0;
}

/* The last three axes are C, H and W. */
static void check_extents(ag__checker *c, const ag__mil_type *type) {
    size_t rank = type->rank;
    if (rank >= 3 && type->dim[rank - 3] > AG__ANE_MAX_CHANNELS)
        ag__checker_report(c, AG__RULE_MAX_CHANNELS, "it has more than %d channels", AG__ANE_MAX_CHANNELS);
    size_t longest = ag__max(rank >= 1 ? type->dim[rank - 1] : 0, rank >= 2 ? type->dim[rank - 2] : 0);
    if (longest > MAX_EXTENT_FROM_M4)
        ag__checker_report_error(c, AG__RULE_MAX_EXTENT, "a height or width of %zu is past %d, on every chip",
                                 longest, MAX_EXTENT_FROM_M4);
    else if (longest > MAX_EXTENT)
        ag__checker_report(c, AG__RULE_MAX_EXTENT, "a height or width of %zu is past %d, before the M4",
                           longest, MAX_EXTENT);
}

static void check_variable(ag__checker *c, const ag__mil_decl *decl) {
    const ag__mil_type *type = decl->type;
    look_at(c, decl->line, decl->statement ? decl->statement->op : "input", decl->name, type);
    if (decl->repeated) ag__checker_report(c, AG__RULE_WELL_FORMED, "the name is already taken");
    if (type->kind == AG__MIL_CONTAINER) {
        bool is_state = strcmp(type->name, "state") == 0;
        ag__checker_report(c, is_state ? AG__RULE_NO_STATE_OPS : AG__RULE_KNOWN_OP, "the ANE has no %s type",
                           type->name);
    } else if (type->kind == AG__MIL_OPAQUE || !ag__mil_element_named(type->name)) {
        ag__checker_report(c, AG__RULE_WELL_FORMED, "the type is not one that the ANE is known to take");
    } else if (!ag__mil_type_is_static(type)) {
        ag__checker_report(c, AG__RULE_STATIC_SHAPES, "an extent is not fixed");
    } else if (type->rank > MAX_RANK) {
        ag__checker_report(c, AG__RULE_MAX_RANK, "it has more than %d axes", MAX_RANK);
    } else if (ag__mil_type_size(type) == 0) {
        if (!made_by(decl, "const")) ag__checker_report(c, AG__RULE_MAX_RANK, "an axis is empty");
    } else if (!made_by(decl, "const")) { /* a constant's extents show in the ops that use it */
        check_extents(c, type);
    }
}

/* ---- Ports ---- */

static void check_strides(ag__checker *c, const ag__mil_type *type, unsigned bits) {
    size_t expected = 1;
    for (size_t axis = type->rank; bits >= 8 && axis-- > 0;) {
        if (type->stride[axis] != expected) {
            ag__checker_report(c, AG__RULE_BUFFER_STRIDES, "the stride of axis %zu is %zu, not %zu", axis,
                               type->stride[axis], expected);
            return;
        }
        expected = ag__size_mul(expected, type->dim[axis]);
        if (axis + 1 == type->rank)
            expected = ag__round_up(ag__min(expected, PTRDIFF_MAX), 8 * ROW_BYTES / bits);
    }
}

static void check_port(ag__checker *c, const ag__mil_type *type, const char *previous_name) {
    if (previous_name && strcmp(previous_name, c->name) > 0)
        ag__checker_report(c, AG__RULE_PORT_ORDER, "it follows %s, but buffers are bound in order of name",
                           previous_name);
    const ag__mil_element *element = type->kind == AG__MIL_TENSOR ? ag__mil_element_named(type->name) : NULL;
    if (!element) return;
    if (ag__mil_is_tensor_of(type, "fp32"))
        ag__checker_report(c, AG__RULE_FP16_PORTS, "an fp32 port fails before the M3");
    else if (ag__mil_is_tensor_of(type, "int8") && !type->stride)
        ag__checker_report_error(c, AG__RULE_FP16_PORTS, "a port of int8 must be a tensor_buffer");
    else if (!ag__mil_is_one_of(type->name, "fp16 int8"))
        ag__checker_report_error(c, AG__RULE_FP16_PORTS, "no chip takes a port of %s", type->name);

    size_t width = type->rank ? type->dim[type->rank - 1] : 1;
    if (width == AG__MIL_UNKNOWN_EXTENT) return;
    if (type->stride)
        check_strides(c, type, element->bits);
    else if (width % (8 * ROW_BYTES) * element->bits % (8 * ROW_BYTES) != 0)
        ag__checker_report(c, AG__RULE_PORT_WIDTH, "a width of %zu does not fill whole %d-byte rows", width,
                           ROW_BYTES);
    else if (width < MIN_PORT_WIDTH)
        ag__checker_report(c, AG__RULE_PORT_MIN_WIDTH, "a width of %zu is under %d", width, MIN_PORT_WIDTH);
}

static void check_inputs(ag__checker *c, const ag__mil_function *function) {
    const char *previous = NULL;
    for (const ag__mil_decl *input = function->inputs; input; previous = input->name, input = input->next) {
        check_variable(c, input);
        check_port(c, input->type, previous);
    }
}

static void check_outputs(ag__checker *c, const ag__mil_function *function) {
    const char *previous = NULL;
    for (const ag__mil_node *output = function->outputs; output;
         previous = output->text, output = output->next) {
        look_at(c, function->outputs_line, "output", output->text, ag__mil_type_of(output));
        if (previous && strcmp(previous, output->text) == 0)
            ag__checker_report(c, AG__RULE_WELL_FORMED, "it is returned twice");
        if (output->decl)
            check_port(c, output->decl->type, previous);
        else
            ag__checker_report(c, AG__RULE_WELL_FORMED, "it is not defined");
    }
}

/* ---- Functions and the program ---- */

static void check_kernel_size(ag__checker *c, const ag__mil_function *function) {
    size_t channels = 0, n_ops = 0;
    for (const ag__mil_decl *input = function->inputs; input; input = input->next)
        if (input->type->rank >= 3) channels = ag__max(channels, input->type->dim[input->type->rank - 3]);
    bool has_matmul = false;
    for (const ag__mil_statement *statement = function->statements; statement; statement = statement->next) {
        n_ops += strcmp(statement->op, "const") != 0;
        has_matmul |= ag__mil_is_one_of(statement->op, "conv matmul linear");
    }
    if (has_matmul && n_ops > 1 && channels > 0 && channels < MIN_CHANNELS)
        ag__checker_report(c, AG__RULE_SMALL_KERNEL, "no input has more than %zu channels", channels);
}

static void check_function(ag__checker *c, const ag__mil_function *function) {
    look_at(c, function->line, "func", function->name, NULL);
    if (ag__mil_find(function->attributes, "FlexibleShapeInformation"))
        ag__checker_report(c, AG__RULE_STATIC_SHAPES, "it has flexible shapes");
    check_kernel_size(c, function);
    check_inputs(c, function);

    c->reduced = calloc(function->n_decls + 1, sizeof *c->reduced);
    c->out_of_memory |= !c->reduced;
    for (const ag__mil_statement *s = function->statements; s && !c->out_of_memory; s = s->next) {
        for (const ag__mil_decl *result = s->results; result; result = result->next)
            check_variable(c, result);
        look_at(c, s->line, s->op, s->results ? s->results->name : "", s->results ? s->results->type : NULL);
        ag__check_statement(c, s);
    }
    free(c->reduced);
    check_outputs(c, function);
}

static int compare_functions(const void *left, const void *right) {
    const ag__mil_function *a = left, *b = right;
    int                     order = strcmp(a->name, b->name);
    return order ? order : compare_sizes(a->line, b->line);
}

static void check_function_names(ag__checker *c, const ag__mil_program *program) {
    const ag__mil_function *function = program->functions;
    look_at(c, function->line, "func", function->name, NULL);
    if (function->next || strcmp(function->name, "main") != 0)
        ag__checker_report(c, AG__RULE_SINGLE_FUNCTION, "the program is not one function called main");

    size_t count = 0;
    for (; function; function = function->next)
        count++;
    ag__mil_function *sorted = calloc(count, sizeof *sorted);
    c->out_of_memory |= !sorted;
    if (!sorted) return;
    for (count = 0, function = program->functions; function; function = function->next)
        sorted[count++] = *function;
    qsort(sorted, count, sizeof *sorted, compare_functions);
    for (size_t i = 1; i < count; i++) {
        look_at(c, sorted[i].line, "func", sorted[i].name, NULL);
        if (strcmp(sorted[i - 1].name, sorted[i].name) == 0)
            ag__checker_report(c, AG__RULE_WELL_FORMED, "the name is already taken");
    }
    free(sorted);
}

static int compare_blob_uses(const void *left, const void *right) {
    const ag__blob_use *a = left, *b = right;
    int                 order = strcmp(a->path, b->path);
    if (order) return order;
    return a->offset != b->offset ? compare_sizes(a->offset, b->offset) : compare_sizes(a->line, b->line);
}

static void check_blob_totals(ag__checker *c) {
    ag__blob_use *uses = c->blob_uses.items;
    if (c->blob_uses.count) qsort(uses, c->blob_uses.count, sizeof *uses, compare_blob_uses);
    size_t total_bytes = 0, n_in_file = 0;
    for (size_t i = 0; i < c->blob_uses.count; i++) {
        bool same_file = i > 0 && strcmp(uses[i - 1].path, uses[i].path) == 0;
        if (same_file && uses[i - 1].offset == uses[i].offset) continue;
        look_at(c, uses[i].line, "file", uses[i].path, NULL);
        n_in_file = same_file ? n_in_file + 1 : 1;
        if (n_in_file == 2) ag__checker_report(c, AG__RULE_BLOB_PER_TENSOR, "it holds several tensors");
        bool fitted = total_bytes <= MAX_CONSTANT_BYTES;
        total_bytes = ag__size_add(total_bytes, uses[i].size_bytes);
        if (fitted && total_bytes > MAX_CONSTANT_BYTES)
            ag__checker_report(c, AG__RULE_PROGRAM_SIZE, "the program's constants pass 2 GB here");
    }
}

ag_status ag__mil_check(const ag__mil_program *program, ag__mil_files *files, unsigned chips,
                        ag__findings *out) {
    *out          = (ag__findings){0};
    ag__checker c = {.files = files, .chips = chips, .findings = out};
    check_function_names(&c, program);
    for (const ag__mil_function *function = program->functions; function; function = function->next)
        check_function(&c, function);
    check_blob_totals(&c);
    free(c.blob_uses.items);
    if (c.out_of_memory) {
        ag__findings_free(out);
        return AG__NO_MEMORY();
    }
    if (out->list.count) qsort(out->list.items, out->list.count, sizeof *out->list.items, compare_findings);
    return AG_OK;
}

ag_status ag__findings_status(const ag__findings *findings) {
    for (size_t i = 0; i < findings->list.count; i++) {
        const ag__finding *finding = &findings->list.items[i];
        const ag__rule    *rule    = ag__rule_at(finding->rule);
        if (finding->severity == AG__ERROR)
            return AG__FAIL(AG_ERR_UNSUPPORTED, "line %zu: %s [%s]. %s", finding->line, finding->message,
                            rule->name, rule->remedy);
    }
    return AG_OK;
}

ag_status ag__mil_require_rules(const ag__mil_program *program, ag__mil_files *files, unsigned chips) {
    ag__findings findings;
    AG__TRY(ag__mil_check(program, files, chips, &findings));
    ag_status status = ag__findings_status(&findings);
    ag__findings_free(&findings);
    return status;
}

ag_status ag__require_safe_slices(const ag__func *func, unsigned chips) {
    const ag__rule *rule = ag__rule_at(AG__RULE_WIDTH_SLICE_RANGE);
    for (size_t i = 1; (rule->chips & chips) && i < func->ops.count; i++) {
        const ag__op *op = ag__op_at(func, (ag__id)i);
        if (!ag__is_width_slice(op)) continue;
        ag__opcode source = ag__op_at(func, op->operands[0])->code;
        if (source != AG__OP_SOFTMAX && source != AG__OP_SIGMOID)
            return AG__FAIL(AG_ERR_UNSUPPORTED, "slice_by_size(%s) starts past 0 on the last axis [%s]. %s",
                            ag__shape_text(&op->shape).text, rule->name, rule->remedy);
    }
    return AG_OK;
}
