/* cJSON builds the tree, but it accepts and misreads some malformed text and cannot say what is wrong
 * with the rest. So the text is first checked against RFC 8259. */
#include "base/json.h"

#include "base/c_locale.h"
#include "base/encoding.h"
#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { END = -1, LONGEST_NUMBER = 63 /* cJSON's buffer */, ESCAPE_BYTES = 6 /* \uXXXX */ };

typedef struct checker {
    const ag__json_source *source;
    const char            *start, *at, *end;
    size_t                 n_values;
    bool                   needs_rewrite; /* it has a NUL, NaN or Infinity, which cJSON cannot take */
} checker;

static int peek(const checker *c) {
    return c->at < c->end ? (unsigned char)*c->at : END;
}

static bool take(checker *c, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(c->end - c->at) < length || memcmp(c->at, word, length) != 0) return false;
    c->at += length;
    return true;
}

static void skip_space(checker *c) {
    while (peek(c) == ' ' || peek(c) == '\n' || peek(c) == '\t' || peek(c) == '\r')
        c->at++;
}

/* Puts the checker's place before the thread's message. */
static ag_status locate(const checker *c) {
    size_t line = ag__max(c->source->first_line, 1), column = c->source->first_column + 1;
    for (const char *at = c->start; at < c->at; at++) {
        line += *at == '\n';
        column = *at == '\n' ? 1 : column + ((*at & 0xc0) != 0x80);
    }
    return AG__CONTEXT(AG_ERR_FILE, "%s:%zu:%zu", c->source->name, line, column);
}

static ag_status refuse(const checker *c, const char *cause) {
    ag__set_error("invalid JSON: %s%s", peek(c) == END ? "the text is cut short: " : "", cause);
    return locate(c);
}

/* For text that the grammar allows, and that is therefore not called invalid. */
#define DECLINE(c, ...) (ag__set_error(__VA_ARGS__), locate(c))

/* Where something else was expected, a common slip is a better cause. */
static ag_status expected(const checker *c, const char *cause) {
    checker ahead = *c;
    if (peek(c) == '/' || peek(c) == '#') return refuse(c, "comments are not allowed");
    if (peek(c) == '\'' || take(&ahead, "\xe2\x80\x9c")) return refuse(c, "strings take plain double quotes");
    if (take(&ahead, "NaN") || take(&ahead, "Infinity")) return refuse(c, "a number must be finite");
    if (take(&ahead, "True") || take(&ahead, "False") || take(&ahead, "None"))
        return refuse(c, "write true, false and null in lower case, not as in Python");
    return refuse(c, cause);
}

/* The code unit of a \uXXXX at the checker's place, which it passes; or -1. */
static long take_unit(checker *c) {
    char digits[5] = {0};
    if (c->end - c->at < ESCAPE_BYTES || memcmp(c->at, "\\u", 2) != 0) return -1;
    memcpy(digits, c->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4) return -1;
    c->at += ESCAPE_BYTES;
    return strtol(digits, NULL, 16);
}

static ag_status check_escape(checker *c) {
    if (c->end - c->at >= 2 && c->at[1] && strchr("\"\\/bfnrt", c->at[1])) {
        c->at += 2;
        return AG_OK;
    }
    const checker before = *c;
    long          unit   = take_unit(c);
    if (unit < 0) return refuse(&before, "an unknown escape; a backslash is written \\\\");
    if (unit == 0 && !c->source->allow_nul) return DECLINE(&before, "\\u0000 is not allowed here");
    c->needs_rewrite |= unit == 0;
    if (unit < 0xd800 || unit > 0xdfff) return AG_OK;
    long low = unit <= 0xdbff ? take_unit(c) : -1;
    if (low >= 0xdc00 && low <= 0xdfff) return AG_OK;
    return DECLINE(&before, "\\u%04lx is half of a surrogate pair, which is no character",
                   (unsigned long)unit);
}

static ag_status check_string(checker *c) {
    for (c->at++; peek(c) != '"';) {
        if (peek(c) == END || peek(c) == '\n') return refuse(c, "a string has no closing quote");
        if (peek(c) < ' ') return refuse(c, "a tab or control character in a string must be escaped");
        if (peek(c) == '\\')
            AG__TRY(check_escape(c));
        else
            c->at++;
    }
    c->at++;
    return AG_OK;
}

static bool take_digits(checker *c) {
    const char *first = c->at;
    while (peek(c) >= '0' && peek(c) <= '9')
        c->at++;
    return c->at > first;
}

static ag_status check_number(checker *c) {
    const checker before = *c;
    take(c, "-");
    if (take(c, "0")) {
        if (take_digits(c)) return refuse(&before, "a number has a leading zero");
    } else if (!take_digits(c))
        return expected(c, "expected a value");
    if (take(c, ".") && !take_digits(c)) return refuse(c, "expected a digit after the point");
    if (take(c, "e") || take(c, "E")) {
        if (!take(c, "+")) take(c, "-");
        if (!take_digits(c)) return refuse(c, "expected the digits of an exponent");
    }
    return c->at - before.at > LONGEST_NUMBER ? DECLINE(&before, "a number has over 63 characters") : AG_OK;
}

static ag_status check_key(checker *c) {
    if (peek(c) != '"') return expected(c, "expected a key in double quotes");
    AG__TRY(check_string(c));
    skip_space(c);
    return take(c, ":") ? AG_OK : expected(c, "expected ':'");
}

static ag_status check_value(checker *c, int depth);

static ag_status check_members(checker *c, int depth) {
    if (depth == AG__JSON_MAX_DEPTH) return DECLINE(c, "nested deeper than the limit of 64");
    bool        is_object = *c->at++ == '{';
    const char *close     = is_object ? "}" : "]";
    skip_space(c);
    while (!take(c, close)) {
        if (is_object) AG__TRY(check_key(c));
        AG__TRY(check_value(c, depth + 1));
        skip_space(c);
        if (peek(c) == *close) continue;
        const checker comma = *c;
        if (!take(c, ",")) return expected(c, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
        skip_space(c);
        if (peek(c) == *close) return refuse(&comma, "a trailing comma");
    }
    return AG_OK;
}

static ag_status check_value(checker *c, int depth) {
    skip_space(c);
    size_t limit = c->source->max_values ? c->source->max_values : AG__JSON_MAX_VALUES;
    if (++c->n_values > limit) return DECLINE(c, "more values than the limit of %zu", limit);
    if (peek(c) == '{' || peek(c) == '[') return check_members(c, depth);
    if (peek(c) == '"') return check_string(c);
    if (c->source->allow_nan && (take(c, "NaN") || take(c, "Infinity") || take(c, "-Infinity"))) {
        c->needs_rewrite = true;
        return AG_OK;
    }
    return take(c, "true") || take(c, "false") || take(c, "null") ? AG_OK : check_number(c);
}

static ag_status check_text(checker *c) {
    size_t valid = ag__utf8_valid_length(c->start, (size_t)(c->end - c->start));
    if (c->start + valid < c->end) {
        c->at += valid;
        return refuse(c, "not valid UTF-8");
    }
    skip_space(c);
    if (peek(c) == END) return AG__FAIL(AG_ERR_FILE, "%s: empty, where JSON was expected", c->source->name);
    AG__TRY(check_value(c, 0));
    skip_space(c);
    return peek(c) == END ? AG_OK : expected(c, "more text after the end of the value");
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

typedef AG__LIST(const char *) key_list;

/* Of two equal keys cJSON finds the first and Python the last. `keys` is scratch room. */
static ag_status check_repeats(const ag__json_source *source, const cJSON *item, key_list *keys) {
    const cJSON *child;
    keys->count = 0;
    cJSON_ArrayForEach (child, item) {
        if (!child->string) break;
        const char **slot = AG__PUSH(keys);
        if (!slot) return AG__NO_MEMORY();
        *slot = child->string;
    }
    if (keys->count > 1) qsort(keys->items, keys->count, sizeof *keys->items, compare_keys);
    for (size_t i = 1; i < keys->count; i++) {
        if (strcmp(keys->items[i - 1], keys->items[i]) != 0) continue;
        ag__set_error("the key \"%.200s\" stands twice in one object", keys->items[i]);
        if (source->first_line) return AG__CONTEXT(AG_ERR_FILE, "%s:%zu", source->name, source->first_line);
        return AG__CONTEXT(AG_ERR_FILE, "%s", source->name);
    }
    cJSON_ArrayForEach (child, item) {
        if (child->child) AG__TRY(check_repeats(source, child, keys));
    }
    return AG_OK;
}

/* Moves past the next number of checked text, and returns where it starts. */
static const char *take_next_number(checker *c) {
    while (peek(c) != '-' && !(peek(c) >= '0' && peek(c) <= '9')) {
        if (*c->at++ != '"') continue;
        while (*c->at != '"')
            c->at += *c->at == '\\' ? 2 : 1;
        c->at++;
    }
    const char *start = c->at;
    check_number(c);
    return start;
}

/* The tree and the text have their numbers in the same order. False when memory runs out. */
static bool keep_number_text(cJSON *item, checker *c) {
    for (cJSON *child = item->child; child; child = child->next)
        if (!keep_number_text(child, c)) return false;
    if (!cJSON_IsNumber(item)) return true;
    char        text[LONGEST_NUMBER + 1] = "";
    const char *start                    = take_next_number(c);
    size_t      length                   = (size_t)(c->at - start);
    memcpy(text, start, length);
    if (item->valuedouble != floor(item->valuedouble) || (length <= 15 && !strpbrk(text, ".eE"))) return true;
    item->valuestring = cJSON_malloc(length + 1);
    if (item->valuestring) memcpy(item->valuestring, text, length + 1);
    return item->valuestring != NULL;
}

/* The text has passed the check, so NULL means that memory ran out. */
static cJSON *build_tree(const ag__json_source *source, const char *text, size_t length) {
    locale_t previous;
    if (!ag__c_locale_enter(&previous)) return NULL;
    cJSON *tree = cJSON_ParseWithLength(text, length);
    ag__c_locale_leave(previous);
    checker c = {source, text, text, .end = text + length};
    if (!tree || !source->keep_number_text || keep_number_text(tree, &c)) return tree;
    cJSON_Delete(tree);
    return NULL;
}

static cJSON *build_rewritten_tree(checker c) {
    ag__string copy         = {0};
    bool       is_in_string = false;
    for (c.at = c.start; c.at < c.end;) {
        const char *other  = is_in_string           ? (take(&c, "\\u0000") ? "\xc0\x80" : NULL)
                             : take(&c, "NaN")      ? "null"
                             : take(&c, "Infinity") ? "1e999"
                                                    : NULL;
        size_t      length = other ? strlen(other) : *c.at == '\\' ? 2 : 1;
        ag__string_append(&copy, other ? other : c.at, length);
        if (other) continue;
        is_in_string ^= *c.at == '"';
        c.at += length;
    }
    cJSON *tree = copy.failed ? NULL : build_tree(c.source, copy.data, copy.length);
    free(copy.data);
    return tree;
}

ag_status ag__json_parse(const ag__json_source *source, const char *text, size_t length, cJSON **out) {
    checker c = {source, text, text, .end = text + length};
    *out      = NULL;
    AG__TRY(check_text(&c));
    cJSON *tree = c.needs_rewrite ? build_rewritten_tree(c) : build_tree(source, text, length);
    if (!tree) return AG__NO_MEMORY();
    key_list  keys   = {0};
    ag_status status = check_repeats(source, tree, &keys);
    free(keys.items);
    if (status == AG_OK)
        *out = tree;
    else
        cJSON_Delete(tree);
    return status;
}

ag_status ag__json_read(const char *path, size_t limit_bytes, cJSON **out) {
    char  *text;
    size_t length;
    *out = NULL;
    AG__TRY(ag__text_read(path, limit_bytes, &text, &length));
    ag_status status =
        ag__json_parse(&(ag__json_source){path, .max_values = AG__JSON_MAX_SMALL_VALUES}, text, length, out);
    free(text);
    if (status != AG_OK || cJSON_IsObject(*out)) return status;
    ag__set_error("%s: holds %s, where a JSON object was expected", path, ag__json_kind(*out));
    cJSON_Delete(*out);
    *out = NULL;
    return AG_ERR_FILE;
}

size_t ag__json_restore_nul(char *string) {
    size_t length = 0;
    for (const char *at = string; *at; at++) {
        bool is_nul      = (unsigned char)*at == 0xc0 && at[1];
        string[length++] = (char)(is_nul ? '\0' : *at);
        at += is_nul;
    }
    string[length] = '\0';
    return length;
}
