#include "mil/importer.h"

#include "mil/signature.h"

#include <stdio.h>
#include <stdlib.h>

/* ---- Types ---- */

static bool dtype_of(const ag__mil_type *type, ag__dtype *out) {
    static const ag__dtype dtypes[] = {AG__F16, AG__F32, AG__BF16, AG__I8};
    for (size_t i = 0; i < AG__COUNT(dtypes); i++) {
        *out = dtypes[i];
        if (ag__mil_is_tensor_of(type, ag__dtype_name(dtypes[i]))) return true;
    }
    return false;
}

/* Fails unless the IR can hold a value of this type. */
static bool shape_of(ag__importer *im, const ag__mil_type *type, ag__shape *shape, ag__dtype *dtype) {
    const char *problem = NULL;
    if (!dtype_of(type, dtype))
        problem = AG__NOT_A_FLOAT;
    else if (!ag__mil_type_is_static(type))
        problem = "every extent must be fixed";
    else if (type->rank > AG__MAX_RANK)
        problem = "a tensor has at most 5 axes";
    else if (ag__mil_type_size(type) == 0 || ag__mil_type_size(type) > (size_t)1 << 40)
        problem = "a tensor has from 1 to 2^40 elements";
    if (problem) {
        ag__func_fail(im->func, AG_ERR_UNSUPPORTED, "%s: %s", ag__mil_type_text(type).text, problem);
        return false;
    }
    *shape = (ag__shape){.rank = type->rank};
    for (size_t axis = 0; axis < type->rank; axis++)
        shape->dim[axis] = type->dim[axis];
    return true;
}

/* ---- Constants ---- */

static void *allocate(ag__importer *im, size_t count, ag__dtype dtype) {
    void *data = ag__arena_alloc(&im->func->arena, count, ag__dtype_bytes(dtype));
    if (!data) ag__func_fail(im->func, AG_ERR_MEMORY, "out of memory");
    return data;
}

static ag__id import_blob(ag__importer *im, const ag__mil_node *value, ag__shape shape, ag__dtype dtype) {
    ag__blob_record record;
    ag_status       status = ag__mil_files_read(im->files, value, &record);
    if (status != AG_OK) return ag__func_fail(im->func, status, "%s", ag_last_error());
    void *data = allocate(im, ag__shape_size(&shape), dtype);
    if (!data) return 0;
    memcpy(data, record.data, record.size_bytes);
    return ag__constant(im->func, shape, data, dtype);
}

static ag__id import_literal(ag__importer *im, const ag__mil_node *value, ag__shape shape, ag__dtype dtype) {
    /* This comes first, so that memory is bounded by the text and not by what its type claims. */
    if (!ag__mil_read_tensor(value, NULL))
        return ag__func_fail(im->func, AG_ERR_INVALID, "the value written is not of type %s",
                             ag__mil_type_text(value->type).text);
    size_t  count   = ag__shape_size(&shape);
    void   *data    = allocate(im, count, dtype);
    double *numbers = data ? calloc(count, sizeof *numbers) : NULL;
    if (!numbers) return ag__func_fail(im->func, AG_ERR_MEMORY, "out of memory");
    ag__mil_read_tensor(value, numbers);
    for (size_t i = 0; i < count; i++)
        ag__dtype_set(data, dtype, i, (float)numbers[i] * (dtype == AG__I8 ? AG__I8_UNIT : 1));
    free(numbers);
    if (shape.rank == 0) return ag__scalar(im->func, ag__dtype_get(data, dtype, 0));
    return ag__constant(im->func, shape, data, dtype);
}

/* ---- Operands and results ---- */

static ag__id value_of(ag__importer *im, const ag__mil_node *operand) {
    const ag__mil_type *type = ag__mil_type_of(operand);
    ag__shape           shape;
    ag__dtype           dtype;
    if (!type && operand->kind == AG__MIL_NAME)
        return ag__func_fail(im->func, AG_ERR_INVALID, "%s is not defined before its use", operand->text);
    if (!type)
        return ag__func_fail(im->func, AG_ERR_INVALID, "an operand is neither a name nor a typed value");
    if (im->func->status != AG_OK || !shape_of(im, type, &shape, &dtype)) return 0;
    if (!im->values) return ag__emit(im->func, (ag__op){.code = AG__OP_CONST, .shape = shape});
    if (operand->decl && im->values[operand->decl->index]) return im->values[operand->decl->index];

    const ag__mil_node *value = ag__mil_constant(operand);
    if (!value || !ag__mil_type_equal(value->type, type))
        return ag__func_fail(im->func, AG_ERR_INVALID, "%s has no val of its type", operand->text);
    ag__id id = value->first->kind == AG__MIL_BLOB ? import_blob(im, value, shape, dtype)
                                                   : import_literal(im, value, shape, dtype);
    if (operand->decl) im->values[operand->decl->index] = id;
    return id;
}

ag__id ag__import_stored(ag__importer *im, const ag__mil_node *operand, const char *key) {
    if (!operand) return ag__func_fail(im->func, AG_ERR_INVALID, "argument %s is missing", key);
    return value_of(im, operand);
}

static bool require_float(ag__importer *im, const ag__mil_type *type) {
    if (!ag__mil_is_tensor_of(type, "int8")) return true;
    ag__func_fail(im->func, AG_ERR_UNSUPPORTED, "%s: " AG__NOT_A_FLOAT, ag__mil_type_text(type).text);
    return false;
}

ag__id ag__import_operand(ag__importer *im, const ag__mil_node *operand, const char *key) {
    ag__id id = ag__import_stored(im, operand, key);
    if (!id || !require_float(im, ag__mil_type_of(operand))) return 0;
    if (ag__mil_type_of(operand)->stride)
        return ag__func_fail(im->func, AG_ERR_INVALID, "%s is a tensor_buffer, and not a tensor", key);
    const char *element = ag__mil_type_of(operand)->name;
    if (!im->element) im->element = element;
    /* Only conv may have weights of another type than its input. */
    if (strcmp(im->element, element) != 0 && strcmp(im->statement->op, "conv") != 0)
        return ag__func_fail(im->func, AG_ERR_INVALID, "its operands mix %s and %s", im->element, element);
    return id;
}

void ag__import_result(ag__importer *im, ag__id value) {
    const ag__mil_decl *decl = im->result;
    ag__shape           declared, inferred = ag__shape_of(im->func, value);
    ag__dtype           dtype;
    if (!decl) ag__func_fail(im->func, AG_ERR_INVALID, "it has more results than are declared");
    if (!decl || im->func->status != AG_OK || !shape_of(im, decl->type, &declared, &dtype)) return;
    if (strcmp(im->statement->op, "cast") == 0 && !require_float(im, decl->type)) return;
    if (!ag__shape_equal(&declared, &inferred) || !ag__mil_is_tensor_of(decl->type, im->element))
        ag__func_fail(im->func, AG_ERR_INVALID, "%s is declared %s, but the op gives %s %s", decl->name,
                      ag__mil_type_text(decl->type).text, im->element, ag__shape_text(&inferred).text);
    if (im->values) im->values[decl->index] = value;
    im->result = decl->next;
}

/* ---- Statements and functions ---- */

static void import_statement(ag__importer *im, const ag__mil_statement *statement) {
    im->statement = statement;
    im->result    = statement->results;
    im->element   = NULL;
    if (strcmp(statement->op, "const") == 0) return; /* it is read where it is used */

    const char *signature = ag__mil_signature(statement->op);
    for (const ag__mil_node *node = statement->arguments; signature && node; node = node->next) {
        if (!ag__mil_has_parameter(signature, node->key))
            ag__func_fail(im->func, AG_ERR_INVALID, "it takes no argument called %s", node->key);
        if (im->func->status != AG_OK) return;
        if (ag__mil_find(statement->arguments, node->key) != node)
            ag__func_fail(im->func, AG_ERR_INVALID, "argument %s is given twice", node->key);
    }
    if (!ag__import_int8_op(im)) ag__import_op(im);
    if (im->result) ag__func_fail(im->func, AG_ERR_INVALID, "it has fewer results than are declared");
}

static void name_ops_from(ag__func *func, size_t first, const char *name) {
    const char *copy = ag__arena_string(&func->arena, name, strlen(name));
    if (!copy) ag__func_fail(func, AG_ERR_MEMORY, "out of memory");
    for (size_t id = first; id < func->ops.count; id++)
        func->ops.items[id].name = copy;
}

static void require_unique(ag__importer *im, const ag__mil_decl *decls) {
    for (const ag__mil_decl *decl = decls; decl; decl = decl->next)
        if (decl->repeated) ag__func_fail(im->func, AG_ERR_INVALID, "%s is defined twice", decl->name);
}

static void require_port_name(ag__importer *im, const char *name) {
    if (strlen(name) >= AG__NAME_BYTES)
        ag__func_fail(im->func, AG_ERR_UNSUPPORTED, "a port's name has at most %d bytes", AG__NAME_BYTES - 1);
}

static ag_status status_at(const ag__func *func, size_t line, const char *what, const char *name) {
    if (func->status == AG_OK) return AG_OK;
    return AG__FAIL(func->status, "line %zu: %s%s%s: %s", line, what, name[0] ? " " : "", name,
                    func->message);
}

static ag_status import_function(ag__importer *im, const ag__mil_function *function) {
    ag__func *func = im->func;
    ag__shape shape;
    ag__dtype dtype = AG__F16;
    require_unique(im, function->inputs);
    for (const ag__mil_decl *input = function->inputs; input; input = input->next) {
        require_port_name(im, input->name);
        if (shape_of(im, input->type, &shape, &dtype))
            im->values[input->index] = ag__input(func, input->name, shape, dtype);
        AG__TRY(status_at(func, input->line, "input", input->name));
    }
    for (const ag__mil_statement *statement = function->statements; statement; statement = statement->next) {
        const char *name  = statement->results ? statement->results->name : "";
        size_t      first = func->ops.count;
        require_unique(im, statement->results);
        import_statement(im, statement);
        if (first < func->ops.count) name_ops_from(func, first, name);
        AG__TRY(status_at(func, statement->line, statement->op, name));
    }
    for (const ag__mil_node *output = function->outputs; output; output = output->next) {
        require_port_name(im, output->text);
        ag__id value = value_of(im, output);
        if (value && require_float(im, ag__mil_type_of(output)) && dtype_of(ag__mil_type_of(output), &dtype))
            ag__output(func, output->text, value, dtype);
        AG__TRY(status_at(func, function->outputs_line, "output", output->text));
    }
    return AG_OK;
}

ag_status ag__mil_import(const ag__mil_function *function, ag__mil_files *files, ag__func **out) {
    char name[AG__NAME_BYTES];
    snprintf(name, sizeof name, "%s", function->name);
    AG__TRY(ag__func_create(name, out));
    ag__importer im = {.func = *out, .files = files, .values = calloc(function->n_decls + 1, sizeof(ag__id))};
    ag_status    status = im.values ? import_function(&im, function) : AG__NO_MEMORY();
    free(im.values);
    if (status == AG_OK) return AG_OK;
    ag__func_destroy(*out);
    *out = NULL;
    return status;
}

ag_status ag__mil_verify_statement(const ag__mil_statement *statement) {
    ag__importer im = {0};
    AG__TRY(ag__func_create("", &im.func));
    import_statement(&im, statement);
    ag_status status = im.func->status == AG_OK ? AG_OK : AG__FAIL(im.func->status, "%s", im.func->message);
    ag__func_destroy(im.func);
    return status;
}
