/* What import.c, which walks a function, shares with import_ops.c and import_int8.c, which translate each
 * MIL op to the IR. Errors are the IR function's sticky ones. */
#ifndef AG_MIL_IMPORTER_H
#define AG_MIL_IMPORTER_H

#include "mil/import.h"

#define AG__NOT_A_FLOAT "only tensors of fp16, bf16 or fp32 can be computed with"

typedef struct ag__importer {
    ag__func      *func;
    ag__mil_files *files;
    /* By variable; 0 for a constant that has not been used yet. NULL when only types are being
     * checked: every operand is then a blank of its shape. */
    ag__id *values;

    const ag__mil_statement *statement;
    const ag__mil_decl      *result;  /* the next one to be given */
    const char              *element; /* of the statement's first operand, and so of its results */
} ag__importer;

/* The value of one of the statement's tensor operands. A NULL operand is an error that names `key`. */
ag__id ag__import_operand(ag__importer *importer, const ag__mil_node *operand, const char *key);
/* The same, but it may be int8 or a tensor_buffer, and has no say in the results' element type. */
ag__id ag__import_stored(ag__importer *importer, const ag__mil_node *operand, const char *key);
/* Gives the statement's next result, whose declared type must fit. */
void ag__import_result(ag__importer *importer, ag__id value);
/* Reads the statement's operands and gives its results. */
void ag__import_op(ag__importer *importer);
/* The same for an op that makes or expands int8. False if the statement is none of those. */
bool ag__import_int8_op(ag__importer *importer);

#endif
