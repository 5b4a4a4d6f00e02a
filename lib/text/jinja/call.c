/* Calls: works out the arguments, and binds them to the parameters of a builtin or a macro. */
#include "text/jinja/render.h"

static void add_keywords(ag__jinja *jinja, ag__value *keywords, ag__value more) {
    if (!AG__IS(more, DICT)) {
        ag__jinja_reject(jinja, "**", more);
        return;
    }
    *keywords = ag__dict_copy(jinja, *keywords, more.count);
    for (size_t i = 0; i < more.count; i++)
        ag__dict_put(jinja, keywords, more.items[2 * i], more.items[2 * i + 1]);
}

/* The first pass takes the plain arguments, whose number is known. The second adds *list and **dict. */
ag__arguments ag__jinja_arguments(ag__jinja *jinja, ag__variables *scope, const ag__syntax *list) {
    ag__arguments all          = {{.kind = AG__VALUE_LIST}, {.kind = AG__VALUE_DICT}};
    size_t        n_positional = 0, n_keywords = 0;
    for (const ag__syntax *node = list; node; node = node->next)
        ++*(node->kind == AG__SYNTAX_KEYWORD ? &n_keywords : &n_positional);
    if (n_positional) all.positional.items = ag__value_collection(jinja, AG__VALUE_LIST, n_positional).items;
    if (n_keywords) all.keywords.items = ag__value_collection(jinja, AG__VALUE_DICT, n_keywords).items;
    for (const ag__syntax *node = list; node && jinja->status == AG_OK; node = node->next) {
        if (node->kind == AG__SYNTAX_SPREAD) continue;
        ag__value value = ag__jinja_evaluate(jinja, scope, node);
        if (node->kind == AG__SYNTAX_KEYWORD)
            ag__dict_put(jinja, &all.keywords, ag__value_string(node->name), value);
        else if (all.positional.items)
            all.positional.items[all.positional.count++] = value;
    }
    for (const ag__syntax *node = list; node && jinja->status == AG_OK; node = node->next) {
        if (node->kind != AG__SYNTAX_SPREAD) continue;
        ag__value value = ag__jinja_evaluate(jinja, scope, node);
        if (ag__span_is(node->name, "**"))
            add_keywords(jinja, &all.keywords, value);
        else
            all.positional =
                ag__value_binary(jinja, AG__JINJA_ADD, all.positional, ag__value_items(jinja, value));
    }
    return all;
}

const ag__builtin *ag__builtin_find(const ag__builtin *table, ag__span name) {
    for (; name.length && table->name; table++)
        if (table->name[0] == name.data[0] && ag__span_is(name, table->name)) return table;
    return NULL;
}

static void bind(ag__builtin_call *call, const char *parameters) {
    ag__arguments given  = call->given;
    size_t        n_used = 0;
    for (size_t i = 0; i < AG__MAX_PARAMETERS; i++) {
        ag__span name = {parameters, strcspn(parameters, "? ")};
        parameters += name.length;
        const ag__value *value = name.length == 0 ? NULL
                                 : i < given.positional.count
                                     ? &given.positional.items[i]
                                     : ag__dict_find(call->jinja, given.keywords, ag__value_string(name));
        if (!value && name.length && *parameters != '?')
            ag__jinja_fail(call->jinja, "\"%s\" needs its argument \"%.*s\"", call->name, (int)name.length,
                           name.data);
        call->values[i] = value ? *value : (ag__value){.kind = AG__VALUE_ABSENT};
        n_used += value != NULL;
        parameters += strspn(parameters, "? ");
    }
    if (n_used < given.positional.count + given.keywords.count)
        ag__jinja_refuse(call->jinja, "with these arguments,", ag__span_of(call->name));
}

ag__value ag__builtin_run(ag__jinja *jinja, const ag__builtin *builtin, ag__value self,
                          ag__arguments arguments) {
    if (!builtin->run) return ag__jinja_refuse(jinja, "calling", ag__span_of(builtin->name));
    ag__builtin_call call = {jinja, builtin->name, builtin->variant, self, .given = arguments};
    if (builtin->parameters[0] != '*') bind(&call, builtin->parameters);
    if (!ag__jinja_descend(jinja)) return AG__UNDEFINED;
    ag__value result = builtin->run(&call);
    jinja->depth--;
    return jinja->status == AG_OK ? result : AG__UNDEFINED;
}

ag__span ag__builtin_text(const ag__builtin_call *call, size_t index, const char *otherwise) {
    ag__value value = call->values[index];
    if (AG__IS(value, STRING)) return value.text;
    if (!AG__IS(value, ABSENT)) ag__jinja_reject(call->jinja, call->name, value);
    return ag__span_of(otherwise);
}

int64_t ag__builtin_integer(const ag__builtin_call *call, size_t index, int64_t otherwise) {
    ag__value value = call->values[index];
    if (ag__value_is_whole(value)) return value.integer;
    if (!AG__IS(value, ABSENT)) ag__jinja_reject(call->jinja, call->name, value);
    return otherwise;
}

/* Binds what the call gives, and leaves in `rest` the arguments that no parameter took. */
static void bind_macro(ag__jinja *jinja, const ag__syntax *macro, ag__variables *scope, ag__arguments *rest) {
    for (const ag__syntax *parameter = macro->list; parameter && rest->positional.count;
         parameter                   = parameter->next) {
        ag__variables_set(jinja, scope, parameter->name, *rest->positional.items++);
        rest->positional.count--;
    }
    ag__value keywords   = rest->keywords;
    rest->keywords.count = 0;
    for (size_t i = 0; i < keywords.count && jinja->status == AG_OK; i++) {
        ag__value key = keywords.items[2 * i], value = keywords.items[2 * i + 1];
        if (!AG__IS(key, STRING)) {
            ag__jinja_reject(jinja, "**", key);
            return;
        }
        bool is_parameter = ag__span_is(key.text, "caller");
        for (const ag__syntax *parameter = macro->list; parameter && ag__jinja_spend(jinja, AG__JINJA_STEP);
             parameter                   = parameter->next)
            is_parameter |= ag__span_equal(parameter->name, key.text);
        if (is_parameter && !ag__dict_find(jinja, scope->dict, key))
            ag__variables_set(jinja, scope, key.text, value);
        else
            ag__dict_put(jinja, &rest->keywords, key, value);
    }
}

/* A macro's value is the text that it prints. */
static ag__value call_macro(ag__jinja *jinja, ag__value callee, ag__arguments rest) {
    const ag__syntax *macro = callee.definition;
    ag__variables    *scope = ag__variables_make(jinja, callee.variables);
    if (!scope) return AG__UNDEFINED;
    bind_macro(jinja, macro, scope, &rest);
    if ((rest.positional.count && !macro->takes_varargs) || (rest.keywords.count && !macro->takes_kwargs))
        return ag__jinja_fail(jinja, "the macro \"%.*s\" does not take these arguments",
                              (int)ag__min(macro->name.length, 40), macro->name.data);
    rest.positional.kind = AG__VALUE_TUPLE;
    if (macro->takes_varargs) ag__variables_set(jinja, scope, ag__span_of("varargs"), rest.positional);
    if (macro->takes_kwargs) ag__variables_set(jinja, scope, ag__span_of("kwargs"), rest.keywords);
    for (const ag__syntax *parameter = macro->list; parameter && jinja->status == AG_OK;
         parameter                   = parameter->next) {
        if (ag__dict_find(jinja, scope->dict, ag__value_string(parameter->name))) continue;
        ag__value missing = {AG__VALUE_UNDEFINED, .text = parameter->name};
        ag__variables_set(jinja, scope, parameter->name,
                          parameter->a ? ag__jinja_evaluate(jinja, scope, parameter->a) : missing);
    }
    size_t start = jinja->out.length;
    ag__jinja_run(jinja, scope, macro->body);
    return ag__jinja_take(jinja, start);
}

ag__value ag__jinja_call(ag__jinja *jinja, ag__value callee, ag__arguments arguments) {
    if (AG__IS(callee, MACRO)) return call_macro(jinja, callee, arguments);
    if (!AG__IS(callee, FUNCTION)) return ag__jinja_reject(jinja, "()", callee);
    return ag__builtin_run(jinja, callee.builtin, callee.target ? *callee.target : AG__NONE, arguments);
}
