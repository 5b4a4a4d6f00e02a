/* Works out the value of an expression. */
#include "text/jinja/render.h"

static size_t count_nodes(const ag__syntax *list) {
    size_t count = 0;
    for (; list; list = list->next)
        count++;
    return count;
}

static ag__value variable(ag__jinja *jinja, const ag__variables *scope, ag__span name) {
    const ag__value *found = ag__variables_find(jinja, scope, name);
    if (found) return *found;
    const ag__builtin *function = ag__jinja_function(name);
    return function ? (ag__value){AG__VALUE_FUNCTION, .builtin = function}
                    : (ag__value){AG__VALUE_UNDEFINED, .text = name};
}

static ag__value sequence(ag__jinja *jinja, ag__variables *scope, ag__value_kind kind,
                          const ag__syntax *item) {
    ag__value list = ag__value_collection(jinja, kind, count_nodes(item));
    for (size_t i = 0; item && i < list.count; i++, item = item->next)
        list.items[i] = ag__jinja_evaluate(jinja, scope, item);
    return list;
}

/* The keys and values are laid out as a dict's already. Putting each pair again drops repeated keys. */
static ag__value dict(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    ag__value pairs  = sequence(jinja, scope, AG__VALUE_LIST, node->list);
    ag__value result = {AG__VALUE_DICT, .items = pairs.items};
    for (size_t i = 0; i < pairs.count; i += 2)
        ag__dict_put(jinja, &result, pairs.items[i], pairs.items[i + 1]);
    return result;
}

static ag__value slice(ag__jinja *jinja, ag__variables *scope, ag__value whole, const ag__syntax *bound) {
    ag__value bounds[3];
    for (size_t i = 0; i < 3; i++, bound = bound->next)
        bounds[i] = ag__jinja_evaluate(jinja, scope, bound);
    return ag__value_slice(jinja, whole, bounds);
}

static ag__value chain(ag__jinja *jinja, ag__variables *scope, ag__value left, const ag__syntax *link) {
    for (; link; link = link->next) {
        ag__value right = ag__jinja_evaluate(jinja, scope, link->b);
        if (!ag__value_is_true(ag__value_binary(jinja, link->op, left, right))) break;
        left = right;
    }
    return ag__value_boolean(!link);
}

static ag__value apply(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node, ag__value input) {
    if (!node->builtin)
        return ag__jinja_refuse(jinja, node->kind == AG__SYNTAX_TEST ? "the test" : "the filter", node->name);
    return ag__builtin_run(jinja, node->builtin, input, ag__jinja_arguments(jinja, scope, node->list));
}

ag__value ag__jinja_filter_block(ag__jinja *jinja, ag__variables *scope, const ag__syntax *filter,
                                 ag__value text) {
    if (!filter || !ag__jinja_descend(jinja)) return text;
    ag__value value = apply(jinja, scope, filter, ag__jinja_filter_block(jinja, scope, filter->a, text));
    jinja->depth--;
    return value;
}

/* `a` is the value of the node's first operand, where it has one. */
static ag__value finish(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node, ag__value a) {
    switch (node->kind) {
    case AG__SYNTAX_NAME: return variable(jinja, scope, node->name);
    case AG__SYNTAX_LIST: return sequence(jinja, scope, AG__VALUE_LIST, node->list);
    case AG__SYNTAX_TUPLE: return sequence(jinja, scope, AG__VALUE_TUPLE, node->list);
    case AG__SYNTAX_DICT: return dict(jinja, scope, node);
    case AG__SYNTAX_ATTRIBUTE: return ag__value_attribute(jinja, a, node->name);
    case AG__SYNTAX_INDEX: return ag__value_index(jinja, a, ag__jinja_evaluate(jinja, scope, node->b));
    case AG__SYNTAX_SLICE: return slice(jinja, scope, a, node->list);
    case AG__SYNTAX_CALL: return ag__jinja_call(jinja, a, ag__jinja_arguments(jinja, scope, node->list));
    case AG__SYNTAX_FILTER:
    case AG__SYNTAX_TEST: return apply(jinja, scope, node, a);
    case AG__SYNTAX_NOT: return ag__value_boolean(!ag__value_is_true(a));
    case AG__SYNTAX_SIGN:
        return ag__value_is_number(a) ? ag__value_binary(jinja, AG__JINJA_MULTIPLY, a, node->value)
                                      : ag__jinja_reject(jinja, "-", a);
    case AG__SYNTAX_BINARY:
        return ag__value_binary(jinja, node->op, a, ag__jinja_evaluate(jinja, scope, node->b));
    case AG__SYNTAX_CHAIN: return chain(jinja, scope, a, node->list);
    case AG__SYNTAX_AND: return ag__value_is_true(a) ? ag__jinja_evaluate(jinja, scope, node->b) : a;
    case AG__SYNTAX_OR: return ag__value_is_true(a) ? a : ag__jinja_evaluate(jinja, scope, node->b);
    case AG__SYNTAX_CHOICE: return ag__jinja_evaluate(jinja, scope, ag__value_is_true(a) ? node->b : node->c);
    case AG__SYNTAX_CONSTANT: return node->value;
    default: return a; /* a keyword or spread argument */
    }
}

ag__value ag__jinja_evaluate(ag__jinja *jinja, ag__variables *scope, const ag__syntax *node) {
    if (!ag__jinja_descend(jinja)) return AG__UNDEFINED;
    ag__value value =
        finish(jinja, scope, node, node->a ? ag__jinja_evaluate(jinja, scope, node->a) : AG__NONE);
    jinja->depth--;
    if (jinja->status == AG_OK) return value;
    if (!jinja->failed_line) jinja->failed_line = node->line;
    return AG__UNDEFINED;
}
