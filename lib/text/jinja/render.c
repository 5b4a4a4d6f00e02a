/* Runs statements. A loop's body, a macro and a block each have a scope of their own; "if" has none. */
#include "text/jinja/render.h"

static void unpack(ag__jinja *jinja, ag__variables *scope, const ag__syntax *targets, ag__value value) {
    ag__value list  = ag__value_items(jinja, value);
    size_t    count = 0;
    for (const ag__syntax *target = targets; target; target = target->next, count++)
        if (count < list.count) ag__jinja_assign(jinja, scope, target, list.items[count]);
    if (count != list.count) ag__jinja_fail(jinja, "it unpacks %zu values into %zu names", list.count, count);
}

void ag__jinja_assign(ag__jinja *jinja, ag__variables *scope, const ag__syntax *target, ag__value value) {
    if (!ag__jinja_spend(jinja, AG__JINJA_STEP)) return;
    if (target->kind == AG__SYNTAX_NAME) {
        ag__variables_set(jinja, scope, target->name, value);
    } else if (target->kind == AG__SYNTAX_TUPLE) {
        unpack(jinja, scope, target->list, value);
    } else {
        ag__value object = ag__jinja_evaluate(jinja, scope, target->a);
        if (AG__IS(object, NAMESPACE))
            ag__variables_set(jinja, object.variables, target->name, value);
        else
            ag__jinja_fail(jinja, "it sets a member of %s, which is not a namespace",
                           ag__value_kind_name(object));
    }
}

/* An "elif" is an IF that stands alone in the "else" of the one before. A long chain needs no recursion. */
static ag__flow run_if(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    while (!ag__value_is_true(ag__jinja_evaluate(jinja, scope, node->a))) {
        node = node->list;
        if (!node || node->kind != AG__SYNTAX_IF || node->next) return ag__jinja_run(jinja, scope, node);
    }
    return ag__jinja_run(jinja, scope, node->body);
}

static void run_block(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    size_t         start = jinja->out.length;
    ag__variables *inner = ag__variables_make(jinja, scope);
    ag__jinja_run(jinja, inner, node->body);
    ag__value value = ag__jinja_filter_block(jinja, inner, node->b, ag__jinja_take(jinja, start));
    if (node->a)
        ag__jinja_assign(jinja, scope, node->a, value);
    else
        ag__value_write(jinja, value);
}

static ag__flow run_with(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    ag__variables *inner = ag__variables_make(jinja, scope);
    for (const ag__syntax *set = node->list; set; set = set->next)
        ag__jinja_assign(jinja, inner, set->a, ag__jinja_evaluate(jinja, scope, set->b));
    return ag__jinja_run(jinja, inner, node->body);
}

static ag__value make_macro(ag__variables *scope, const ag__syntax *definition) {
    return (ag__value){AG__VALUE_MACRO, .variables = scope, .definition = definition};
}

static void run_call_block(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    ag__value     callee    = ag__jinja_evaluate(jinja, scope, node->a->a);
    ag__arguments arguments = ag__jinja_arguments(jinja, scope, node->a->list);
    arguments.keywords      = ag__dict_copy(jinja, arguments.keywords, 1);
    ag__dict_put(jinja, &arguments.keywords, ag__value_text("caller"), make_macro(scope, node->b));
    ag__value_write(jinja, ag__jinja_call(jinja, callee, arguments));
}

static ag__flow run_statement(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    switch (node->kind) {
    case AG__SYNTAX_IF: return run_if(jinja, scope, node);
    case AG__SYNTAX_FOR: return ag__jinja_run_loop(jinja, scope, node);
    case AG__SYNTAX_WITH: return run_with(jinja, scope, node);
    case AG__SYNTAX_BREAK: return AG__FLOW_BREAK;
    case AG__SYNTAX_CONTINUE: return AG__FLOW_CONTINUE;
    case AG__SYNTAX_SET:
        ag__jinja_assign(jinja, scope, node->a, ag__jinja_evaluate(jinja, scope, node->b));
        break;
    case AG__SYNTAX_BLOCK: run_block(jinja, scope, node); break;
    case AG__SYNTAX_MACRO: ag__variables_set(jinja, scope, node->name, make_macro(scope, node)); break;
    case AG__SYNTAX_CALL_BLOCK: run_call_block(jinja, scope, node); break;
    default: ag__value_write(jinja, ag__jinja_evaluate(jinja, scope, node->a));
    }
    return AG__FLOW_NEXT;
}

ag__flow ag__jinja_run(ag__jinja *jinja, ag__variables *scope, const ag__syntax *statements) {
    ag__flow flow = AG__FLOW_NEXT;
    for (const ag__syntax *node = statements; node && flow == AG__FLOW_NEXT && ag__jinja_descend(jinja);
         node                   = node->next) {
        flow = run_statement(jinja, scope, node);
        jinja->depth--;
        if (jinja->status != AG_OK && !jinja->failed_line) jinja->failed_line = node->line;
    }
    return flow;
}

ag_status ag__template_render(const ag__template *template, ag__jinja *jinja, ag__value globals) {
    ag__variables outermost = {.dict = globals};
    ag__jinja_run(jinja, ag__variables_make(jinja, &outermost), template->body);
    if (jinja->status == AG_OK || jinja->status == AG_ERR_MEMORY || !jinja->failed_line) return jinja->status;
    return AG__CONTEXT(jinja->status, "line %zu", jinja->failed_line);
}
