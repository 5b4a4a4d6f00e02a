/* Jinja, as transformers sets it up for chat templates: sandboxed, with trim_blocks, lstrip_blocks, loop
 * controls and its own tojson. A template becomes lexemes (lexer.c), then a tree (parse_*.c), which is run
 * directly (render.c, evaluate.c). Reaching a construct that is not implemented is an error that names it. */
#ifndef AG_TEXT_JINJA_TEMPLATE_H
#define AG_TEXT_JINJA_TEMPLATE_H

#include "base/memory.h"
#include "text/span.h"

/* Zeroed is empty. A parsed template never changes, so threads may share it. */
typedef struct ag__template {
    const struct ag__syntax *body;
    ag__arena                arena; /* ag__arena_free ends the template */
} ag__template;

/* A syntax error is AG_ERR_UNSUPPORTED, with its line. */
ag_status ag__template_parse(ag__span source, ag__template *template);

#endif
