/* MIL's ops: how each stands on the ANE, and the arguments of those that have been seen to run there. */
#ifndef AG_MIL_SIGNATURE_H
#define AG_MIL_SIGNATURE_H

#include <stdbool.h>

typedef enum ag__mil_standing {
    AG__MIL_NO_SUCH_OP,
    AG__MIL_PROVEN,
    AG__MIL_UNPROVEN,
    AG__MIL_FAILS,
    AG__MIL_STATE_OP,
    AG__MIL_INDEXING_OP
} ag__mil_standing;

ag__mil_standing ag__mil_op_standing(const char *op);

typedef enum ag__mil_parameter_kind {
    AG__MIL_TAKES_TENSOR   = 't',
    AG__MIL_TAKES_TENSORS  = 'T', /* (a, b, ...) */
    AG__MIL_TAKES_INTEGER  = 'i',
    AG__MIL_TAKES_INTEGERS = 'I',
    AG__MIL_TAKES_FLAG     = 'b',
    AG__MIL_TAKES_FLAGS    = 'B',
    AG__MIL_TAKES_FLOAT    = 'f',
    AG__MIL_TAKES_STRING   = 's'
} ag__mil_parameter_kind;

typedef struct ag__mil_parameter {
    char                   name[24];
    ag__mil_parameter_kind kind;
    bool                   optional; /* in the text too, which has none of Python's defaults */
} ag__mil_parameter;

/* A cursor over an op's parameters, or NULL if they are not known. */
const char *ag__mil_signature(const char *op);
bool        ag__mil_next_parameter(const char **cursor, ag__mil_parameter *out);
bool        ag__mil_has_parameter(const char *signature, const char *name);

/* `words` are separated by spaces. */
bool ag__mil_is_one_of(const char *word, const char *words);

#endif
