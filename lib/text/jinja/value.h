/* The values of a template, and what Jinja and Python do with them.
 *
 * A failed operation gives an error value, which spreads to whatever uses it. So both sides of "and",
 * "or" and "if" can be worked out as they are read, and only the side that is taken can fail. */
#ifndef AG_TEXT_JINJA_VALUE_H
#define AG_TEXT_JINJA_VALUE_H

#include "base/memory.h"
#include "text/span.h"

#include <time.h>

typedef enum ag__value_kind {
    AG__VALUE_UNDEFINED,
    AG__VALUE_NONE,
    AG__VALUE_BOOLEAN,
    AG__VALUE_INTEGER,
    AG__VALUE_STRING,
    AG__VALUE_LIST,
    AG__VALUE_OBJECT,   /* its items have names */
    AG__VALUE_FUNCTION, /* `text` says which */
    AG__VALUE_ERROR     /* `text` says why */
} ag__value_kind;

typedef struct ag__value {
    ag__value_kind    kind;
    int64_t           number;
    ag__span          text;
    struct ag__value *items;
    size_t            count;
    ag__span          name; /* as a variable, a member or a keyword argument */
} ag__value;

/* What the values of one rendering share. */
typedef struct ag__jinja {
    ag__arena arena;
    size_t    budget; /* the steps and bytes left: a template cannot run or grow without end */
    bool      is_out_of_memory;
    struct tm today;
    bool      has_read_date;
} ag__jinja;

static inline ag__value ag__value_string(ag__span text) {
    return (ag__value){AG__VALUE_STRING, .text = text};
}

static inline ag__value ag__value_integer(int64_t number) {
    return (ag__value){AG__VALUE_INTEGER, .number = number};
}

static inline ag__value ag__value_boolean(bool truth) {
    return (ag__value){AG__VALUE_BOOLEAN, .number = truth};
}

static inline ag__value ag__value_named(const char *name, ag__value value) {
    value.name = ag__span_of(name);
    return value;
}

/* Takes from the budget; false once it or memory has run out. */
bool ag__jinja_spend(ag__jinja *jinja, size_t cost);

/* An error that says "<what> "<name>" is not supported". */
ag__value ag__value_unsupported(ag__jinja *jinja, const char *what, ag__span name);
/* A list or an object with a copy of `items`; with NULL, its items are undefined. */
ag__value ag__value_collect(ag__jinja *jinja, ag__value_kind kind, const ag__value *items, size_t count);

bool       ag__value_is_true(ag__value value);
ag__value *ag__value_member(ag__value object, ag__span name); /* or NULL */
ag__value  ag__value_to_string(ag__jinja *jinja, ag__value value);

/* a[key] and a.key */
ag__value ag__value_index(ag__jinja *jinja, ag__value a, ag__value key);
/* a[start:stop:step], with none for a part that is left out */
ag__value ag__value_slice(ag__jinja *jinja, ag__value a, const ag__value bounds[3]);
/* + - * % ~ == != < <= > >= in */
ag__value ag__value_binary(ag__jinja *jinja, ag__span symbol, ag__value a, ag__value b);
/* a is name */
ag__value ag__value_test(ag__jinja *jinja, ag__value a, ag__span name);
/* a | name(arguments), a.name(arguments) and name(arguments). `arguments` is an object. */
ag__value ag__value_filter(ag__jinja *jinja, ag__value a, ag__span name, ag__value arguments);
ag__value ag__value_method(ag__jinja *jinja, ag__value a, ag__span name, ag__value arguments);
ag__value ag__value_call(ag__jinja *jinja, ag__value function, ag__value arguments);

#endif
