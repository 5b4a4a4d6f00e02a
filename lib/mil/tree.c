/* Reading types and values out of a parsed program. */
#include "mil/syntax.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* The codes are those of coremltools, MILBlob/Blob/BlobDataType.hpp. */
static const ag__mil_element elements[] = {
    {"fp16", 16, 1, true, true},      {"int32", 32, 14, false, true},  {"string", 0, 0, false, false},
    {"bool", 8, 0, false, false},     {"fp32", 32, 2, true, true},     {"bf16", 16, 5, true, true},
    {"fp64", 64, 0, true, true},      {"int4", 4, 8, false, true},     {"int8", 8, 4, false, true},
    {"int16", 16, 6, false, true},    {"int64", 64, 0, false, true},   {"uint1", 1, 9, false, false},
    {"uint2", 2, 10, false, false},   {"uint3", 3, 12, false, false},  {"uint4", 4, 11, false, false},
    {"uint6", 6, 13, false, false},   {"uint8", 8, 3, false, false},   {"uint16", 16, 7, false, false},
    {"uint32", 32, 15, false, false}, {"uint64", 64, 0, false, false},
};

const ag__mil_element *ag__mil_element_named(const char *name) {
    for (size_t i = 0; i < AG__COUNT(elements); i++)
        if (strcmp(elements[i].name, name) == 0) return &elements[i];
    return NULL;
}

/* ---- Types ---- */

bool ag__mil_is_tensor_of(const ag__mil_type *type, const char *element) {
    return type && type->kind == AG__MIL_TENSOR && strcmp(type->name, element) == 0;
}

bool ag__mil_type_equal(const ag__mil_type *a, const ag__mil_type *b) {
    if (a->kind != b->kind || a->rank != b->rank || strcmp(a->name, b->name) != 0) return false;
    if (a->rank && memcmp(a->dim, b->dim, a->rank * sizeof *a->dim) != 0) return false;
    if (!a->stride != !b->stride) return false;
    if (a->stride && memcmp(a->stride, b->stride, a->rank * sizeof *a->stride) != 0) return false;
    for (a = a->first, b = b->first; a && b; a = a->next, b = b->next)
        if (!ag__mil_type_equal(a, b)) return false;
    return !a && !b;
}

bool ag__mil_type_is_static(const ag__mil_type *type) {
    if (!type || type->kind != AG__MIL_TENSOR) return false;
    for (size_t axis = 0; axis < type->rank; axis++)
        if (type->dim[axis] == AG__MIL_UNKNOWN_EXTENT) return false;
    return true;
}

size_t ag__mil_type_size(const ag__mil_type *type) {
    size_t size = 1;
    for (size_t axis = 0; axis < type->rank; axis++)
        size = ag__size_mul(size, type->dim[axis]);
    return size;
}

ag__mil_type_string ag__mil_type_text(const ag__mil_type *type) {
    ag__mil_type_string string;
    char               *text = string.text;
    const size_t        room = sizeof string.text;
    if (type->kind == AG__MIL_CONTAINER) {
        snprintf(text, room, "%.8s<%.100s%s>", type->name, ag__mil_type_text(type->first).text,
                 type->first->next ? ", ..." : "");
        return string;
    }
    size_t length = (size_t)snprintf(text, room, "%.100s", type->name);
    for (size_t axis = 0; axis < type->rank && length < room; axis++) {
        char extent[24] = "?";
        if (type->dim[axis] != AG__MIL_UNKNOWN_EXTENT)
            snprintf(extent, sizeof extent, "%zu", type->dim[axis]);
        length += (size_t)snprintf(text + length, room - length, "%s%s%s", axis ? "," : " [", extent,
                                   axis + 1 == type->rank ? "]" : "");
    }
    return string;
}

/* ---- Finding ---- */

ag_status ag__mil_find_function(const ag__mil_program *program, const char *name,
                                const ag__mil_function **out) {
    const char *first = program->functions->name;
    if (!name) name = program->functions->next ? "main" : first;
    for (*out = program->functions; *out; *out = (*out)->next)
        if (strcmp((*out)->name, name) == 0) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID, "there is no function called %s; the first is called %s", name, first);
}

const ag__mil_node *ag__mil_find(const ag__mil_node *list, const char *key) {
    while (list && !(list->key && strcmp(list->key, key) == 0))
        list = list->next;
    return list;
}

const ag__mil_type *ag__mil_type_of(const ag__mil_node *operand) {
    if (!operand) return NULL;
    return operand->decl ? operand->decl->type : operand->type;
}

const ag__mil_node *ag__mil_constant(const ag__mil_node *operand) {
    const ag__mil_statement *statement = operand && operand->decl ? operand->decl->statement : NULL;
    if (statement && strcmp(statement->op, "const") == 0)
        operand = ag__mil_find(statement->attributes, "val");
    return operand && operand->kind == AG__MIL_VALUE ? operand : NULL;
}

/* ---- Values ---- */

static bool holds_integer(const ag__mil_element *element, double number) {
    double limit = ldexp(1, (int)element->bits - element->is_signed);
    return number == floor(number) && number < limit && number >= (element->is_signed ? -limit : 0);
}

static bool read_element(const ag__mil_node *node, const ag__mil_element *element, double *number) {
    *number = 0;
    if (strcmp(element->name, "string") == 0) return node->kind == AG__MIL_STRING;
    if (strcmp(element->name, "bool") == 0) {
        *number = node->kind == AG__MIL_BOOL && node->text[0] == 't';
        return node->kind == AG__MIL_BOOL;
    }
    return node->kind == AG__MIL_NUMBER && ag__mil_number_value(node->text, strlen(node->text), number) &&
           (element->is_float || holds_integer(element, *number));
}

typedef struct tensor_reader {
    const ag__mil_type    *type;
    const ag__mil_element *element;
    double                *out;
} tensor_reader;

/* Never writes more elements than the type has. */
static bool read_axis(tensor_reader *reader, const ag__mil_node *node, size_t axis) {
    if (axis == reader->type->rank) {
        double ignored;
        return read_element(node, reader->element, reader->out ? reader->out++ : &ignored);
    }
    if (node->kind != AG__MIL_BRACKETS) return false;
    size_t count = 0;
    for (const ag__mil_node *item = node->first; item; item = item->next)
        if (++count > reader->type->dim[axis] || !read_axis(reader, item, axis + 1)) return false;
    return count == reader->type->dim[axis];
}

bool ag__mil_read_tensor(const ag__mil_node *value, double *out) {
    if (!value || value->kind != AG__MIL_VALUE || !ag__mil_type_is_static(value->type)) return false;
    tensor_reader reader = {value->type, ag__mil_element_named(value->type->name), out};
    return reader.element && read_axis(&reader, value->first, 0);
}

bool ag__mil_read_number(const ag__mil_node *operand, double *out) {
    const ag__mil_node *value = ag__mil_constant(operand);
    return value && ag__mil_type_size(value->type) == 1 && !ag__mil_is_tensor_of(value->type, "string") &&
           ag__mil_read_tensor(value, out);
}

bool ag__mil_read_flag(const ag__mil_node *operand, bool *out) {
    const ag__mil_node *value  = ag__mil_constant(operand);
    double              number = 0;
    if (!value || !ag__mil_is_tensor_of(value->type, "bool") || !ag__mil_read_number(value, &number))
        return false;
    *out = number != 0;
    return true;
}

const char *ag__mil_read_string(const ag__mil_node *operand) {
    const ag__mil_node *value = ag__mil_constant(operand);
    if (!value || !ag__mil_is_tensor_of(value->type, "string") || value->type->rank != 0) return NULL;
    return value->first->kind == AG__MIL_STRING ? value->first->text : NULL;
}

bool ag__mil_read_integers(const ag__mil_node *operand, ag__mil_integers *out) {
    const ag__mil_node *value = ag__mil_constant(operand);
    if (!value || value->type->rank > 1 || ag__mil_type_size(value->type) > AG__MIL_MAX_RANK) return false;
    const ag__mil_element *element                   = ag__mil_element_named(value->type->name);
    double                 numbers[AG__MIL_MAX_RANK] = {0};
    if (!element || element->is_float || element->bits == 0 || !ag__mil_read_tensor(value, numbers))
        return false;
    out->count = ag__mil_type_size(value->type);
    for (size_t i = 0; i < out->count; i++) {
        if (fabs(numbers[i]) > 0x1p53) return false; /* past that, a double has lost digits */
        out->at[i] = (int64_t)numbers[i];
    }
    return true;
}
