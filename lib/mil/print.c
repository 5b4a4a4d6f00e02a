/* Prints a tree in the layout of Apple's compiler. */
#include "mil/syntax.h"

#include "base/string.h"

#include <string.h>

typedef struct printer {
    ag__string text;
    bool       scalars_as_tensors;
} printer;

static void put(printer *p, const char *text) {
    ag__string_append(&p->text, text, strlen(text));
}

static void print_extent(printer *p, size_t extent) {
    if (extent == AG__MIL_UNKNOWN_EXTENT)
        put(p, "?");
    else
        ag__string_printf(&p->text, "%zu", extent);
}

static void print_extents(printer *p, const char *open, const size_t *extents, size_t rank) {
    put(p, open);
    for (size_t axis = 0; axis < rank; axis++) {
        if (axis) put(p, ", ");
        print_extent(p, extents ? extents[axis] : 1);
    }
    put(p, "]");
}

static void print_tensor_type(printer *p, const ag__mil_type *type) {
    if (type->rank == 0 && !p->scalars_as_tensors && ag__mil_element_named(type->name)) {
        put(p, type->name);
        return;
    }
    ag__string_printf(&p->text, "%s<%s", type->stride ? "tensor_buffer" : "tensor", type->name);
    print_extents(p, type->stride ? ", shape=[" : ", [", type->dim, type->rank);
    if (type->stride) {
        print_extents(p, ", strides=[", type->stride, type->rank);
        print_extents(p, ", interleave_factors=[", NULL, type->rank);
    }
    put(p, ">");
}

static void print_type(printer *p, const ag__mil_type *type) {
    if (type->kind == AG__MIL_TENSOR) {
        print_tensor_type(p, type);
        return;
    }
    put(p, type->name);
    if (type->kind == AG__MIL_OPAQUE) return;
    put(p, "<");
    for (const ag__mil_type *part = type->first; part; part = part->next) {
        print_type(p, part);
        if (part->next || type->rank) put(p, ", ");
    }
    if (type->rank) print_extent(p, type->dim[0]);
    put(p, ">");
}

static void print_node(printer *p, const ag__mil_node *node);

static void print_list(printer *p, const char *open, const ag__mil_node *list, const char *close) {
    put(p, open);
    for (const ag__mil_node *node = list; node; node = node->next) {
        if (node->key) ag__string_printf(&p->text, "%s = ", node->key);
        print_node(p, node);
        if (node->next) put(p, ", ");
    }
    put(p, close);
}

static void print_node(printer *p, const ag__mil_node *node) {
    switch (node->kind) {
    case AG__MIL_NAME:
    case AG__MIL_NUMBER:
    case AG__MIL_BOOL: put(p, node->text); break;
    case AG__MIL_STRING: ag__string_printf(&p->text, "\"%s\"", node->text); break;
    case AG__MIL_BLOB: print_list(p, "BLOBFILE(", node->first, ")"); break;
    case AG__MIL_BRACKETS: print_list(p, "[", node->first, "]"); break;
    case AG__MIL_BRACES: print_list(p, "{", node->first, "}"); break;
    case AG__MIL_PARENS: print_list(p, "(", node->first, ")"); break;
    case AG__MIL_VALUE:
        print_type(p, node->type);
        print_list(p, "(", node->first, ")");
        break;
    }
}

static void print_decls(printer *p, const ag__mil_decl *decls) {
    for (const ag__mil_decl *decl = decls; decl; decl = decl->next) {
        print_type(p, decl->type);
        ag__string_printf(&p->text, " %s%s", decl->name, decl->next ? ", " : "");
    }
}

static void print_statement(printer *p, const ag__mil_statement *statement) {
    put(p, "            ");
    print_decls(p, statement->results);
    if (statement->results) put(p, " = ");
    put(p, statement->op);
    if (statement->opset) ag__string_printf(&p->text, "<%s>", statement->opset);
    print_list(p, "(", statement->arguments, ")");
    if (statement->attributes) print_list(p, "[", statement->attributes, "]");
    put(p, ";\n");
}

static void print_function(printer *p, const ag__mil_function *function) {
    ag__string_printf(&p->text, "    func %s<%s>(", function->name, function->opset);
    print_decls(p, function->inputs);
    put(p, ") ");
    if (function->attributes) print_list(p, "[", function->attributes, "] ");
    put(p, "{\n");
    for (const ag__mil_statement *statement = function->statements; statement; statement = statement->next)
        print_statement(p, statement);
    print_list(p, "        } -> (", function->outputs, ");\n");
}

ag_status ag__mil_print(const ag__mil_program *program, char **out) {
    printer p = {.scalars_as_tensors = strcmp(program->version, "1.0") == 0};
    ag__string_printf(&p.text, "program(%s)\n", program->version);
    if (program->attributes) print_list(&p, "[", program->attributes, "]\n");
    put(&p, "{\n");
    for (const ag__mil_function *function = program->functions; function; function = function->next)
        print_function(&p, function);
    put(&p, "}\n");
    return ag__string_finish(&p.text, out);
}
