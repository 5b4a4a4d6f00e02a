/* Filters, tests, methods and global functions. Each is a row of a table, and all are called in one way. */
#ifndef AG_TEXT_JINJA_BUILTIN_H
#define AG_TEXT_JINJA_BUILTIN_H

#include "text/jinja/value.h"

typedef struct ag__arguments {
    ag__value positional; /* a list */
    ag__value keywords;   /* a dict */
} ag__arguments;

enum { AG__MAX_PARAMETERS = 4 };

typedef struct ag__builtin_call {
    ag__jinja    *jinja;
    const char   *name;
    int           variant;                    /* from the table */
    ag__value     self;                       /* what is filtered or tested, or a method's object */
    ag__value     values[AG__MAX_PARAMETERS]; /* for each parameter; AG__VALUE_ABSENT if it was not given */
    ag__arguments given;
} ag__builtin_call;

typedef struct ag__builtin {
    const char *name;
    ag__value (*run)(const ag__builtin_call *call); /* NULL for what Python has and we do not */
    /* Names with spaces between them. A "?" follows an optional one. "*" takes any arguments, in `given`. */
    const char *parameters;
    int         variant; /* tells apart the rows that share a function */
} ag__builtin;

/* A table ends with a row that has no name. These give NULL if nothing has the name. */
const ag__builtin *ag__builtin_find(const ag__builtin *table, ag__span name);
const ag__builtin *ag__jinja_filter(ag__span name);
const ag__builtin *ag__jinja_list_filter(ag__span name);
const ag__builtin *ag__jinja_test(ag__span name);
const ag__builtin *ag__jinja_function(ag__span name);
const ag__builtin *ag__jinja_method(ag__value object, ag__span name);

ag__value ag__builtin_run(ag__jinja *jinja, const ag__builtin *builtin, ag__value self,
                          ag__arguments arguments);
/* An argument as a string or a whole number, or else a failure. An absent one gives `otherwise`. */
ag__span ag__builtin_text(const ag__builtin_call *call, size_t index, const char *otherwise);
int64_t  ag__builtin_integer(const ag__builtin_call *call, size_t index, int64_t otherwise);

/* ---- Python's string operations (strings.c) ---- */

typedef enum ag__strip_sides { AG__STRIP_LEFT = 1, AG__STRIP_RIGHT = 2, AG__STRIP_BOTH = 3 } ag__strip_sides;

typedef enum ag__letter_case {
    AG__CASE_LOWER,
    AG__CASE_UPPER,
    AG__CASE_CAPITALIZED,
    AG__CASE_TITLE,       /* str.title: a word is a run of letters */
    AG__CASE_JINJA_TITLE, /* the filter: a word starts after white space, a hyphen or an opening bracket */
} ag__letter_case;

bool     ag__python_is_space(int32_t character);
ag__span ag__python_strip(ag__span text, ag__strip_sides sides); /* of white space; not metered */

/* These take strings. `characters` and `separator` may be absent or none, which means white space. A
 * negative `most` is no limit. */
ag__value ag__value_strip(ag__jinja *jinja, ag__value text, ag__strip_sides sides, ag__value characters);
ag__value ag__value_split(ag__jinja *jinja, ag__span text, ag__value separator, int64_t most,
                          bool from_right);
ag__value ag__value_split_lines(ag__jinja *jinja, ag__span text, bool keeps_ends);
ag__value ag__value_replace(ag__jinja *jinja, ag__span text, ag__span old, ag__span replacement,
                            int64_t most);
ag__value ag__value_change_case(ag__jinja *jinja, ag__value value, ag__letter_case letter_case);
/* ag__span_find, or ag__span_find_last before `from`, with the cost paid. */
size_t ag__jinja_find(ag__jinja *jinja, ag__span text, size_t from, ag__span needle, bool is_backward);
/* Whether the text has cased letters, and all of them are in this case: lower or upper. */
bool ag__value_has_case(ag__jinja *jinja, ag__span text, ag__letter_case letter_case);

/* ---- Formatting (format.c) ---- */

ag__value ag__value_format(ag__jinja *jinja, ag__span format, ag__arguments arguments); /* str.format */
ag__value ag__value_percent(ag__jinja *jinja, ag__span format, ag__value values);       /* format % values */
ag__value ag__jinja_date(ag__jinja *jinja, ag__span format);                            /* strftime */

#endif
