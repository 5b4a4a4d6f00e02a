/* The values of a template, which behave as Python's do, and the state of one rendering.
 *
 * The first failure is kept in that state. After it every operation returns at once, with a harmless value,
 * so callers check only where they would loop or follow a pointer. Every step and every byte is paid for
 * from a budget, so a template can neither run nor grow without end. */
#ifndef AG_TEXT_JINJA_VALUE_H
#define AG_TEXT_JINJA_VALUE_H

#include "base/json.h"
#include "text/jinja/template.h"

#include <time.h>

typedef enum ag__value_kind {
    AG__VALUE_UNDEFINED, /* `text` is the name that was looked up */
    AG__VALUE_ABSENT,    /* an optional argument that was not given; templates never see it */
    AG__VALUE_NONE,
    AG__VALUE_BOOLEAN,
    AG__VALUE_INTEGER,
    AG__VALUE_FLOAT,
    AG__VALUE_BIG_INTEGER, /* beyond 64 bits: `text` has its digits, and it can only be printed */
    AG__VALUE_STRING,
    AG__VALUE_LIST,
    AG__VALUE_TUPLE,
    AG__VALUE_RANGE,
    AG__VALUE_VIEW,      /* a dict's keys, values or items: like a list, but with no indexing */
    AG__VALUE_GENERATOR, /* `target` is the list of the items left; it can be read only once */
    AG__VALUE_DICT,      /* `items` holds `count` pairs of a key and its value */
    AG__VALUE_NAMESPACE,
    AG__VALUE_LOOP,
    AG__VALUE_MACRO,
    AG__VALUE_FUNCTION /* a method has its object in `target` */
} ag__value_kind;

typedef struct ag__value {
    ag__value_kind kind;
    bool           is_markup; /* a string marked "safe": a plain string added to it is escaped as HTML */
    union {
        ag__span text;
        int64_t  integer; /* also a boolean's 0 or 1 */
        double   real;
        struct {
            struct ag__value *items;
            size_t            count;
        };
        struct {
            struct ag__value         *target;
            const struct ag__builtin *builtin;
        };
        struct {
            struct ag__variables    *variables; /* a namespace's own, or those that a macro can see */
            const struct ag__syntax *definition;
        };
        struct ag__jinja_loop *loop;
    };
} ag__value;

#define AG__IS(value, name) ((value).kind == AG__VALUE_##name)
#define AG__UNDEFINED ((ag__value){AG__VALUE_UNDEFINED, .text = {"", 0}})
#define AG__NONE ((ag__value){.kind = AG__VALUE_NONE})

/* Set `budget` and `now`, and zero the rest. */
typedef struct ag__jinja {
    size_t    budget; /* a byte that is read, written or allocated costs 1, and a step AG__JINJA_STEP */
    struct tm now;
    bool      has_read_date;
    /* AG_ERR_INVALID where Python would fail too, and AG_ERR_UNSUPPORTED for what only we cannot do. */
    ag_status  status;
    size_t     failed_line;
    size_t     depth;
    ag__string out; /* the output; new strings are also built at its end, and then taken off */
    ag__arena  arena;
} ag__jinja;

enum { AG__JINJA_STEP = 8, AG__JINJA_MAX_DEPTH = 400 };

/* Runs a template, with a dict of variables, and leaves its text in jinja->out. */
ag_status ag__template_render(const ag__template *template, ag__jinja *jinja, ag__value globals);
void      ag__jinja_free(ag__jinja *jinja);

/* ---- Failing and metering (value.c) ---- */

ag__value ag__jinja_fail(ag__jinja *jinja, const char *format, ...) AG__PRINTF(2);
/* Fails with: <what> "<name>" is not supported. */
ag__value ag__jinja_refuse(ag__jinja *jinja, const char *what, ag__span name);
/* Fails because `operation` cannot take such a value. */
ag__value ag__jinja_reject(ag__jinja *jinja, const char *operation, ag__value value);
bool      ag__jinja_exhaust(ag__jinja *jinja);

/* False once the rendering has failed, now or earlier. */
static inline bool ag__jinja_spend(ag__jinja *jinja, size_t cost) {
    if (cost > jinja->budget) return ag__jinja_exhaust(jinja);
    jinja->budget -= cost;
    return jinja->status == AG_OK;
}

/* Spends a step and goes one level deeper. After true, the caller decrements jinja->depth when it is done. */
bool  ag__jinja_descend(ag__jinja *jinja);
void *ag__jinja_allocate(ag__jinja *jinja, size_t count, size_t item_bytes); /* zeroed, or NULL */

void ag__jinja_write(ag__jinja *jinja, ag__span text);
void ag__jinja_write_text(ag__jinja *jinja, const char *text);
void ag__jinja_write_character(ag__jinja *jinja, int32_t character);
void ag__jinja_write_repeated(ag__jinja *jinja, ag__span text, int64_t times);
/* Takes all that was written from `start` on out of the output, as a string. */
ag__value ag__jinja_take(ag__jinja *jinja, size_t start);

/* ---- Making and reading values (value.c) ---- */

static inline ag__value ag__value_string(ag__span text) {
    return (ag__value){AG__VALUE_STRING, .text = text};
}

static inline ag__value ag__value_text(const char *text) {
    return ag__value_string(ag__span_of(text));
}

static inline ag__value ag__value_integer(int64_t integer) {
    return (ag__value){AG__VALUE_INTEGER, .integer = integer};
}

static inline ag__value ag__value_float(double real) {
    return (ag__value){AG__VALUE_FLOAT, .real = real};
}

static inline ag__value ag__value_boolean(bool truth) {
    return (ag__value){AG__VALUE_BOOLEAN, .integer = truth};
}

static inline bool ag__value_is_whole(ag__value value) {
    return AG__IS(value, INTEGER) || AG__IS(value, BOOLEAN);
}

static inline bool ag__value_is_number(ag__value value) {
    return ag__value_is_whole(value) || AG__IS(value, FLOAT);
}

static inline double ag__value_real(ag__value number) {
    return AG__IS(number, FLOAT) ? number.real : (double)number.integer;
}

static inline bool ag__value_is_indexed(ag__value value) {
    return AG__IS(value, LIST) || AG__IS(value, TUPLE) || AG__IS(value, RANGE);
}

/* False for an optional argument that is absent or none. */
static inline bool ag__value_is_given(ag__value value) {
    return !AG__IS(value, ABSENT) && !AG__IS(value, NONE);
}

/* A list, tuple, range, view or dict with `count` undefined items or pairs, or with none after a failure. */
ag__value ag__value_collection(ag__jinja *jinja, ag__value_kind kind, size_t count);
ag__value ag__value_generator(ag__jinja *jinja, ag__value list);
ag__value ag__value_from_json(ag__jinja *jinja, const cJSON *item);

const char *ag__value_kind_name(ag__value value); /* "a list", "none" and so on */
bool        ag__value_is_true(ag__value value);
bool        ag__value_equal(ag__jinja *jinja, ag__value a, ag__value b);
/* Below, at or above 0 as a is to b; AG__UNORDERED if either is NaN. */
enum { AG__UNORDERED = 2 };
int ag__value_compare(ag__jinja *jinja, ag__value a, ag__value b);
/* What iterating over the value gives, as a list that must not be changed. */
ag__value ag__value_items(ag__jinja *jinja, ag__value value);
/* A sorted copy of a list, in the order of the matching `keys`. Equal keys keep their order. */
ag__value ag__value_sort(ag__jinja *jinja, ag__value list, ag__value keys, bool is_reversed);

ag__value *ag__dict_find(ag__jinja *jinja, ag__value dict, ag__value key); /* or NULL */
/* For a dict that is being built, and has room for one more pair. */
void ag__dict_put(ag__jinja *jinja, ag__value *dict, ag__value key, ag__value value);
/* A copy of the dict's pairs, with room for `n_more`. */
ag__value ag__dict_copy(ag__jinja *jinja, ag__value dict, size_t n_more);
typedef enum ag__dict_part { AG__DICT_KEYS, AG__DICT_VALUES, AG__DICT_ITEMS } ag__dict_part;
ag__value ag__dict_list(ag__jinja *jinja, ag__value dict, ag__dict_part part);

/* A scope, or a namespace's members. Zeroed is empty. */
typedef struct ag__variables {
    const struct ag__variables *outer;
    ag__value                   dict;
    size_t                      capacity;
} ag__variables;

ag__variables *ag__variables_make(ag__jinja *jinja, const ag__variables *outer); /* or NULL */
void           ag__variables_set(ag__jinja *jinja, ag__variables *variables, ag__span name, ag__value value);
/* Looks from the innermost scope outwards. */
const ag__value *ag__variables_find(ag__jinja *jinja, const ag__variables *variables, ag__span name);

/* ---- Operators (operators.c) ---- */

typedef enum ag__operator {
    AG__JINJA_ADD,
    AG__JINJA_SUBTRACT,
    AG__JINJA_JOIN, /* ~ */
    AG__JINJA_MULTIPLY,
    AG__JINJA_DIVIDE,
    AG__JINJA_FLOOR_DIVIDE,
    AG__JINJA_MODULO,
    AG__JINJA_POWER,
    AG__JINJA_EQUAL,
    AG__JINJA_UNEQUAL,
    AG__JINJA_LESS,
    AG__JINJA_AT_MOST,
    AG__JINJA_GREATER,
    AG__JINJA_AT_LEAST,
    AG__JINJA_IN,
    AG__JINJA_NOT_IN
} ag__operator;

extern const char *const ag__operator_symbols[];

ag__value ag__value_binary(ag__jinja *jinja, ag__operator op, ag__value a, ag__value b);
/* a.name tries a method before an item, and a[key] an item before a method. */
ag__value ag__value_attribute(ag__jinja *jinja, ag__value a, ag__span name);
ag__value ag__value_index(ag__jinja *jinja, ag__value a, ag__value key);
/* a[start:stop:step], with none for a part that is left out. */
ag__value ag__value_slice(ag__jinja *jinja, ag__value a, const ag__value bounds[3]);

/* ---- Values as text (print.c) ---- */

void      ag__value_write(ag__jinja *jinja, ag__value value);      /* as Python's str() */
void      ag__value_write_repr(ag__jinja *jinja, ag__value value); /* as its repr() */
ag__value ag__value_to_string(ag__jinja *jinja, ag__value value);
ag__value ag__value_escape(ag__jinja *jinja, ag__value value); /* as HTML, unless it is markup */
/* As printf writes "%.*e", "%.*f" or "%.*g" in the C locale. A negative precision takes the fewest digits
 * that read back as the same number. */
void ag__jinja_write_float(ag__jinja *jinja, char conversion, int precision, double real);

/* The arguments of Python's json.dumps. */
typedef struct ag__json_style {
    ag__span item_separator, key_separator;
    ag__span indent; /* its data is NULL for text on one line */
    bool     is_ascii, sorts_keys;
} ag__json_style;

#define AG__PLAIN_JSON_STYLE ((ag__json_style){.item_separator = {", ", 2}, .key_separator = {": ", 2}})

ag__value ag__value_to_json(ag__jinja *jinja, ag__value value, ag__json_style style);

#endif
