/* The global functions: Jinja's own, and the two that transformers adds. */
#include "text/jinja/builtin.h"

static ag__value range(const ag__builtin_call *call) {
    enum { MAX_ITEMS = 100000 }; /* the sandbox's limit */
    bool    has_start = !AG__IS(call->values[1], ABSENT);
    int64_t start     = has_start ? ag__builtin_integer(call, 0, 0) : 0,
            stop      = ag__builtin_integer(call, has_start, 0);
    int64_t step      = ag__builtin_integer(call, 2, 1);
    if (step == 0) return ag__jinja_fail(call->jinja, "a range has a step of zero");
    uint64_t distance = step > 0 ? (uint64_t)stop - (uint64_t)start : (uint64_t)start - (uint64_t)stop;
    uint64_t stride   = step > 0 ? (uint64_t)step : -(uint64_t)step;
    uint64_t count    = (step > 0 ? start < stop : start > stop) ? (distance - 1) / stride + 1 : 0;
    if (count > MAX_ITEMS)
        return ag__jinja_refuse(call->jinja, "for more than 100000 items,", ag__span_of(call->name));
    ag__value list = ag__value_collection(call->jinja, AG__VALUE_RANGE, (size_t)count);
    for (size_t i = 0; i < list.count; i++)
        list.items[i] = ag__value_integer((int64_t)((uint64_t)start + i * (uint64_t)step));
    return list;
}

/* From a dict or a list of pairs, and then from the keywords. */
static ag__value dict(const ag__builtin_call *call) {
    ag__jinja *jinja = call->jinja;
    ag__value  given = call->given.positional, keywords = call->given.keywords;
    if (given.count == 0) return keywords;
    if (given.count > 1)
        return ag__jinja_fail(jinja, "\"%s\" takes at most one argument by position", call->name);
    ag__value pairs = AG__IS(given.items[0], DICT) ? ag__dict_list(jinja, given.items[0], AG__DICT_ITEMS)
                                                   : ag__value_items(jinja, given.items[0]);
    ag__value result =
        ag__dict_copy(jinja, (ag__value){.kind = AG__VALUE_DICT}, pairs.count + keywords.count);
    for (size_t i = 0; i < pairs.count && jinja->status == AG_OK; i++) {
        ag__value pair = ag__value_items(jinja, pairs.items[i]);
        if (pair.count != 2) return ag__jinja_fail(jinja, "\"%s\" takes pairs", call->name);
        ag__dict_put(jinja, &result, pair.items[0], pair.items[1]);
    }
    for (size_t i = 0; i < keywords.count; i++)
        ag__dict_put(jinja, &result, keywords.items[2 * i], keywords.items[2 * i + 1]);
    return result;
}

static ag__value make_namespace(const ag__builtin_call *call) {
    ag__value      members   = dict(call);
    ag__variables *variables = ag__variables_make(call->jinja, NULL);
    if (!variables) return AG__UNDEFINED;
    variables->dict     = members;
    variables->capacity = members.count;
    return (ag__value){AG__VALUE_NAMESPACE, .variables = variables};
}

static ag__value raise_exception(const ag__builtin_call *call) {
    ag__span message = ag__value_to_string(call->jinja, call->values[0]).text;
    return ag__jinja_fail(call->jinja, "%.*s", (int)ag__min(message.length, 400), message.data);
}

static ag__value format_now(const ag__builtin_call *call) {
    return ag__jinja_date(call->jinja, ag__builtin_text(call, 0, ""));
}

static const ag__builtin functions[] = {
    {"range", range, "start stop? step?", 0},
    {"dict", dict, "*", 0},
    {"namespace", make_namespace, "*", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", format_now, "format", 0},
    {"cycler", NULL, "*", 0},
    {"joiner", NULL, "*", 0},
    {"lipsum", NULL, "*", 0},
    {0},
};

const ag__builtin *ag__jinja_function(ag__span name) {
    return ag__builtin_find(functions, name);
}
