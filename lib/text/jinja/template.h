/* The part of Jinja that chat templates use for plain conversations, with the settings of transformers
 * (trim_blocks and lstrip_blocks). Reaching anything else is an error that names it. */
#ifndef AG_TEXT_JINJA_TEMPLATE_H
#define AG_TEXT_JINJA_TEMPLATE_H

#include "text/jinja/value.h"

typedef enum ag__lexeme_kind {
    AG__LEX_TEXT,
    AG__LEX_OUTPUT,    /* {{ */
    AG__LEX_STATEMENT, /* {% */
    AG__LEX_CLOSE,     /* }} or %} */
    AG__LEX_WORD,      /* a name or an operator */
    AG__LEX_STRING,
    AG__LEX_INTEGER,
    AG__LEX_END
} ag__lexeme_kind;

typedef struct ag__lexeme {
    ag__lexeme_kind kind;
    ag__span        text;        /* of a string, with its escapes undone */
    size_t          next_clause; /* for the {% of if, elif, else and for: the {% that ends its body */
} ag__lexeme;

/* Zeroed is empty. */
typedef struct ag__template {
    AG__LIST(ag__lexeme) lexemes;
    ag__arena arena;
} ag__template;

ag_status ag__template_parse(ag__span source, ag__template *template);
void      ag__template_free(ag__template *template);

/* Appends the template's output. `globals` are named values. */
ag_status ag__template_render(const ag__template *template, ag__jinja *jinja, const ag__value *globals,
                              size_t n_globals, ag__string *out);

#endif
