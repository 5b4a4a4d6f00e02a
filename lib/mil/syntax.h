/* MIL text as a tree: the parser, the printer, and ways to read values out of the tree.
 *
 * The tree holds whatever the grammar allows, valid for the ANE or not, and literals keep their
 * spelling, so printing loses nothing. Lists are chained through `next`. */
#ifndef AG_MIL_SYNTAX_H
#define AG_MIL_SYNTAX_H

#include "base/error.h"
#include "base/memory.h"

enum {
    AG__MIL_MAX_TEXT_BYTES  = 64 << 20,
    AG__MIL_MAX_TOKENS      = 8 << 20,
    AG__MIL_MAX_TOKEN_BYTES = 1024, /* of a name or a number; strings may be longer */
    AG__MIL_MAX_DEPTH       = 64,   /* of brackets */
    AG__MIL_MAX_RANK        = 16
};

#define AG__MIL_UNKNOWN_EXTENT SIZE_MAX /* "?" */

/* An element type. Blob files number those that they can hold. */
typedef struct ag__mil_element {
    const char *name;
    unsigned    bits, blob_code;
    bool        is_float, is_signed;
} ag__mil_element;

const ag__mil_element *ag__mil_element_named(const char *name); /* NULL if there is none */

typedef enum ag__mil_type_kind {
    AG__MIL_TENSOR,    /* `name` is the element type; a scalar has rank 0. A tensor_buffer is one too */
    AG__MIL_CONTAINER, /* `name` is state, dict, tuple or list; a list's length is dim[0] */
    AG__MIL_OPAQUE     /* any other type; `name` is all of its text */
} ag__mil_type_kind;

typedef struct ag__mil_type {
    ag__mil_type_kind    kind;
    const char          *name;
    size_t               rank;
    const size_t        *dim;
    const size_t        *stride;       /* in elements, of a tensor_buffer; NULL for any other type */
    struct ag__mil_type *first, *next; /* a container's types */
} ag__mil_type;

typedef enum ag__mil_node_kind {
    AG__MIL_NAME,   /* a use of a variable */
    AG__MIL_NUMBER, /* inf and nan too */
    AG__MIL_STRING, /* `text` is what stands between the quotes */
    AG__MIL_BOOL,
    AG__MIL_VALUE,    /* type(first) */
    AG__MIL_BLOB,     /* BLOBFILE(path = ..., offset = ...) */
    AG__MIL_BRACKETS, /* [...] */
    AG__MIL_PARENS,   /* (...) */
    AG__MIL_BRACES    /* {...} */
} ag__mil_node_kind;

typedef struct ag__mil_node {
    ag__mil_node_kind          kind;
    const char                *key; /* of an argument or attribute */
    const char                *text;
    const ag__mil_type        *type;
    const struct ag__mil_decl *decl; /* what a name refers to; NULL if nothing before it defines it */
    struct ag__mil_node       *first, *next;
} ag__mil_node;

/* A variable: a function's input or a statement's result. */
typedef struct ag__mil_decl {
    const char                     *name;
    const ag__mil_type             *type;
    const struct ag__mil_statement *statement; /* NULL for an input */
    size_t                          line;
    size_t                          index;    /* counts the function's variables from 0 */
    bool                            repeated; /* an earlier variable has this name */
    struct ag__mil_decl            *next;
} ag__mil_decl;

typedef struct ag__mil_statement {
    const char               *op;
    const char               *opset; /* as in op<ios17>(...); NULL if it is the function's */
    ag__mil_decl             *results;
    ag__mil_node             *arguments, *attributes;
    size_t                    line;
    struct ag__mil_statement *next;
} ag__mil_statement;

typedef struct ag__mil_function {
    const char              *name, *opset;
    ag__mil_decl            *inputs;
    ag__mil_node            *attributes;
    ag__mil_statement       *statements;
    ag__mil_node            *outputs; /* names */
    size_t                   n_decls;
    size_t                   line, outputs_line;
    struct ag__mil_function *next;
} ag__mil_function;

typedef struct ag__mil_program {
    const char       *version; /* "1.0" spells scalars as rank-0 tensors */
    ag__mil_node     *attributes;
    ag__mil_function *functions; /* at least one */
    ag__arena         arena;
} ag__mil_program;

/* A syntax error is AG_ERR_FILE, "line L, column C: ...". The text is not kept. */
ag_status ag__mil_parse(const char *text, size_t length, ag__mil_program **out);
void      ag__mil_program_destroy(ag__mil_program *program);

/* In the layout of Apple's compiler, with a final newline. *out is freed with free(). */
ag_status ag__mil_print(const ag__mil_program *program, char **out);

/* ---- Reading the tree. Where a node is asked for, NULL is accepted and gives NULL or false. ---- */

/* NULL takes "main", or the only function. */
ag_status ag__mil_find_function(const ag__mil_program *program, const char *name,
                                const ag__mil_function **out);

const ag__mil_node *ag__mil_find(const ag__mil_node *list, const char *key);
/* The type of a variable's name or of a typed value. */
const ag__mil_type *ag__mil_type_of(const ag__mil_node *operand);
/* The typed value that an operand is, or that its `const` statement has. */
const ag__mil_node *ag__mil_constant(const ag__mil_node *operand);

/* Each is false, or NULL, unless the operand is an inline constant of the right kind. */
bool        ag__mil_read_number(const ag__mil_node *operand, double *out); /* has one element */
bool        ag__mil_read_flag(const ag__mil_node *operand, bool *out);
const char *ag__mil_read_string(const ag__mil_node *operand);
/* An integer or boolean scalar or vector of at most AG__MIL_MAX_RANK elements. */
typedef struct ag__mil_integers {
    size_t  count;
    int64_t at[AG__MIL_MAX_RANK];
} ag__mil_integers;
bool ag__mil_read_integers(const ag__mil_node *operand, ag__mil_integers *out);

/* Checks that an inline tensor value has its type's shape and kind of element. Unless `out` is NULL,
 * it gets the numbers, row-major. */
bool ag__mil_read_tensor(const ag__mil_node *value, double *out);

bool   ag__mil_is_tensor_of(const ag__mil_type *type, const char *element); /* accepts NULL */
bool   ag__mil_type_equal(const ag__mil_type *a, const ag__mil_type *b);
bool   ag__mil_type_is_static(const ag__mil_type *type); /* a tensor with no "?" */
size_t ag__mil_type_size(const ag__mil_type *type);      /* elements; saturates */

/* "fp16 [1,768,1,256]", for messages: .text lives to the end of the statement. */
typedef struct ag__mil_type_string {
    char text[128];
} ag__mil_type_string;
ag__mil_type_string ag__mil_type_text(const ag__mil_type *type);

/* The value of a number's spelling, in any locale. False if it is not a number. */
bool ag__mil_number_value(const char *text, size_t length, double *out);

#endif
