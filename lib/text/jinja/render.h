/* What the parts of the interpreter share. */
#ifndef AG_TEXT_JINJA_RENDER_H
#define AG_TEXT_JINJA_RENDER_H

#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

/* How a run of statements ended. */
typedef enum ag__flow { AG__FLOW_NEXT, AG__FLOW_BREAK, AG__FLOW_CONTINUE } ag__flow;

/* render.c */
ag__flow ag__jinja_run(ag__jinja *jinja, ag__variables *scope, const ag__syntax *statements);
void     ag__jinja_assign(ag__jinja *jinja, ag__variables *scope, const ag__syntax *target, ag__value value);

/* evaluate.c */
ag__value ag__jinja_evaluate(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node);
/* Runs a chain of filters on the text of a block. */
ag__value ag__jinja_filter_block(ag__jinja *jinja, ag__variables *scope, const ag__syntax *filter,
                                 ag__value text);

/* call.c */
ag__arguments ag__jinja_arguments(ag__jinja *jinja, ag__variables *scope, const ag__syntax *list);
ag__value     ag__jinja_call(ag__jinja *jinja, ag__value callee, ag__arguments arguments);

/* loop.c */
ag__flow  ag__jinja_run_loop(ag__jinja *jinja, ag__variables *scope, const ag__syntax *statement);
ag__value ag__jinja_loop_attribute(ag__jinja *jinja, ag__value value, ag__span name);
extern const ag__builtin ag__loop_methods[];

#endif
