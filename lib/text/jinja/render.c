/* Runs a template straight from its lexemes, by recursive descent. */
#include "text/jinja/template.h"

#include <stdlib.h>

enum { MAX_DEPTH = 64, MAX_ITEMS = 16, MAX_VARIABLES = 128 };

typedef struct renderer {
    const ag__lexeme *lexemes, *at;
    ag__jinja        *jinja;
    ag__string       *out;
    ag__value         variables[MAX_VARIABLES];
    size_t            n_variables;
    size_t            scope; /* the first variable of the innermost loop */
    size_t            depth;
    ag__value         failure; /* the first error that counts; reading stops at it */
} renderer;

static const ag__value none = {.kind = AG__VALUE_NONE};

static bool has_failed(const renderer *r) {
    return r->failure.kind == AG__VALUE_ERROR || !ag__jinja_spend(r->jinja, 1);
}

/* Where a value is used, its error counts. */
static ag__value use(renderer *r, ag__value value) {
    if (value.kind == AG__VALUE_ERROR && r->failure.kind != AG__VALUE_ERROR) r->failure = value;
    return value;
}

static ag__value refuse(renderer *r, const char *what) {
    return use(r, ag__value_unsupported(r->jinja, what, r->at->text));
}

static bool is_word(const ag__lexeme *lexeme, const char *word) {
    return lexeme->kind == AG__LEX_WORD && lexeme->text.data[0] == word[0] && ag__span_is(lexeme->text, word);
}

static bool accept(renderer *r, const char *word) {
    if (!is_word(r->at, word) || has_failed(r)) return false;
    r->at++;
    return true;
}

static void expect(renderer *r, const char *word) {
    if (!accept(r, word)) refuse(r, "the syntax at");
}

static ag__span read_name(renderer *r) {
    const ag__lexeme *lexeme = r->at;
    int               first  = lexeme->kind == AG__LEX_WORD ? lexeme->text.data[0] : 0;
    if (first == '_' || ((first | 0x20) >= 'a' && (first | 0x20) <= 'z'))
        r->at++;
    else
        refuse(r, "the syntax at");
    return lexeme->text;
}

static void close_tag(renderer *r) {
    if (r->at->kind == AG__LEX_CLOSE)
        r->at++;
    else
        refuse(r, "the syntax at");
}

static ag__value *find_variable(renderer *r, ag__span name, size_t first) {
    for (size_t i = r->n_variables; i-- > first;)
        if (ag__span_equal(r->variables[i].name, name)) return &r->variables[i];
    return NULL;
}

static void assign(renderer *r, ag__span name, ag__value value) {
    ag__value *variable = find_variable(r, name, r->scope);
    if (!variable && r->n_variables < MAX_VARIABLES) variable = &r->variables[r->n_variables++];
    value.name = name;
    if (variable)
        *variable = value;
    else
        use(r, ag__value_unsupported(r->jinja, "one more variable,", name));
}

/* ---- Expressions, from the tightest binding to the loosest. ---- */

static ag__value expression(renderer *r);

/* "a, b, name=c" and the bracket after it. */
static ag__value items(renderer *r, ag__value_kind kind, const char *bracket) {
    ag__value found[MAX_ITEMS];
    size_t    count = 0;
    while (count < MAX_ITEMS && !is_word(r->at, bracket) && !has_failed(r)) {
        ag__span name = {"", 0};
        if (r->at->kind == AG__LEX_WORD && is_word(r->at + 1, "=")) {
            name = read_name(r);
            expect(r, "=");
        }
        found[count]        = expression(r);
        found[count++].name = name;
        if (!accept(r, ",")) break;
    }
    expect(r, bracket);
    return ag__value_collect(r->jinja, kind, found, count);
}

static ag__value variable(renderer *r) {
    static const char *const functions[] = {"namespace", "range", "raise_exception", "strftime_now"};
    ag__span                 name        = read_name(r);
    const ag__value         *found       = find_variable(r, name, 0);
    for (size_t i = 0; !found && i < AG__COUNT(functions); i++)
        if (ag__span_is(name, functions[i])) return (ag__value){AG__VALUE_FUNCTION, .text = name};
    return found ? *found : (ag__value){.kind = AG__VALUE_UNDEFINED};
}

static ag__value primary(renderer *r) {
    if (r->at->kind == AG__LEX_STRING) return ag__value_string(r->at++->text);
    if (r->at->kind == AG__LEX_INTEGER) return ag__value_integer(strtol(r->at++->text.data, NULL, 10));
    if (accept(r, "true") || accept(r, "True")) return ag__value_boolean(true);
    if (accept(r, "false") || accept(r, "False")) return ag__value_boolean(false);
    if (accept(r, "none") || accept(r, "None")) return none;
    if (accept(r, "[")) return items(r, AG__VALUE_LIST, "]");
    if (!accept(r, "(")) return variable(r);
    ag__value inner = expression(r);
    expect(r, ")");
    return inner;
}

static ag__value subscript(renderer *r, ag__value value) {
    ag__value parts[3] = {none, none, none};
    size_t    count    = 0;
    do {
        if (!is_word(r->at, ":") && !is_word(r->at, "]")) parts[count] = expression(r);
    } while (++count < 3 && accept(r, ":"));
    expect(r, "]");
    return count == 1 ? ag__value_index(r->jinja, value, parts[0]) : ag__value_slice(r->jinja, value, parts);
}

static ag__value negation(ag__value value) {
    return value.kind == AG__VALUE_ERROR ? value : ag__value_boolean(!ag__value_is_true(value));
}

static ag__value postfix(renderer *r) {
    bool      is_negative = accept(r, "-");
    ag__value value       = primary(r);
    for (;;) {
        if (accept(r, "[")) {
            value = subscript(r, value);
        } else if (accept(r, "(")) {
            value = ag__value_call(r->jinja, value, items(r, AG__VALUE_OBJECT, ")"));
        } else if (accept(r, ".")) {
            ag__span name = read_name(r);
            value = accept(r, "(") ? ag__value_method(r->jinja, value, name, items(r, AG__VALUE_OBJECT, ")"))
                                   : ag__value_index(r->jinja, value, ag__value_string(name));
        } else {
            return is_negative ? ag__value_binary(r->jinja, ag__span_of("-"), ag__value_integer(0), value)
                               : value;
        }
    }
}

static ag__value filtered(renderer *r) {
    ag__value value = postfix(r);
    for (;;) {
        if (accept(r, "|")) {
            ag__span  name      = read_name(r);
            ag__value arguments = accept(r, "(") ? items(r, AG__VALUE_OBJECT, ")") : none;
            value               = ag__value_filter(r->jinja, value, name, arguments);
        } else if (accept(r, "is")) {
            bool is_negated = accept(r, "not");
            value           = ag__value_test(r->jinja, value, read_name(r));
            if (is_negated) value = negation(value);
        } else {
            return value;
        }
    }
}

static ag__value arithmetic(renderer *r, size_t level) {
    static const char *const levels[][2] = {{"+", "-"}, {"~", "~"}, {"*", "%"}};
    if (level == AG__COUNT(levels)) return filtered(r);
    ag__value value = arithmetic(r, level + 1);
    while (accept(r, levels[level][0]) || accept(r, levels[level][1])) {
        ag__span symbol = r->at[-1].text;
        value           = ag__value_binary(r->jinja, symbol, value, arithmetic(r, level + 1));
    }
    return value;
}

static ag__value comparison(renderer *r) {
    static const char *const symbols[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    ag__value                left      = arithmetic(r, 0);
    bool is_negated = is_word(r->at, "not") && is_word(r->at + 1, "in") && accept(r, "not");
    for (size_t i = 0; i < AG__COUNT(symbols); i++) {
        if (!accept(r, symbols[i])) continue;
        ag__value result = ag__value_binary(r->jinja, ag__span_of(symbols[i]), left, arithmetic(r, 0));
        return is_negated ? negation(result) : result;
    }
    return left;
}

static ag__value inversion(renderer *r) {
    size_t count = 0;
    while (accept(r, "not"))
        count++;
    ag__value value = comparison(r);
    while (count-- > 0)
        value = negation(value);
    return value;
}

static ag__value conjunction(renderer *r) {
    ag__value value = inversion(r);
    while (accept(r, "and")) {
        ag__value right = inversion(r);
        if (value.kind != AG__VALUE_ERROR && ag__value_is_true(value)) value = right;
    }
    return value;
}

static ag__value disjunction(renderer *r) {
    ag__value value = conjunction(r);
    while (accept(r, "or")) {
        ag__value right = conjunction(r);
        if (value.kind != AG__VALUE_ERROR && !ag__value_is_true(value)) value = right;
    }
    return value;
}

static ag__value expression(renderer *r) {
    if (r->depth == MAX_DEPTH) return refuse(r, "the depth of nesting at");
    r->depth++;
    ag__value value = disjunction(r);
    if (accept(r, "if")) {
        ag__value condition = disjunction(r);
        ag__value otherwise = accept(r, "else") ? expression(r) : (ag__value){.kind = AG__VALUE_UNDEFINED};
        value               = condition.kind == AG__VALUE_ERROR ? condition
                              : ag__value_is_true(condition)    ? value
                                                                : otherwise;
    }
    r->depth--;
    return value;
}

/* ---- Statements. Each starts after its keyword, and ends after its last tag. ---- */

static void run_until(renderer *r, const ag__lexeme *end);

static void run_if(renderer *r, const ag__lexeme *clause) {
    for (bool is_done = false; !is_word(clause + 1, "endif") && !has_failed(r);) {
        const ag__lexeme *next = r->lexemes + clause->next_clause;
        if (!is_done) {
            r->at   = clause + 2;
            is_done = is_word(clause + 1, "else") || ag__value_is_true(use(r, disjunction(r)));
            close_tag(r);
            if (is_done) run_until(r, next);
        }
        clause = next;
    }
    r->at = clause + 2;
    close_tag(r);
}

static ag__value loop_state(ag__jinja *jinja, ag__value list, size_t index) {
    ag__value missing  = {.kind = AG__VALUE_UNDEFINED};
    ag__value fields[] = {
        ag__value_named("index0", ag__value_integer((int64_t)index)),
        ag__value_named("index", ag__value_integer((int64_t)index + 1)),
        ag__value_named("revindex0", ag__value_integer((int64_t)(list.count - index) - 1)),
        ag__value_named("revindex", ag__value_integer((int64_t)(list.count - index))),
        ag__value_named("length", ag__value_integer((int64_t)list.count)),
        ag__value_named("first", ag__value_boolean(index == 0)),
        ag__value_named("last", ag__value_boolean(index + 1 == list.count)),
        ag__value_named("previtem", index > 0 ? list.items[index - 1] : missing),
        ag__value_named("nextitem", index + 1 < list.count ? list.items[index + 1] : missing),
    };
    return ag__value_collect(jinja, AG__VALUE_OBJECT, fields, AG__COUNT(fields));
}

static void run_for(renderer *r, const ag__lexeme *clause) {
    ag__span name = read_name(r);
    expect(r, "in");
    ag__value list = use(r, disjunction(r));
    if (list.kind != AG__VALUE_LIST && list.kind != AG__VALUE_UNDEFINED)
        use(r, ag__value_unsupported(r->jinja, "over what is no list,", ag__span_of("for")));
    close_tag(r);

    const ag__lexeme *body = r->at, *end = r->lexemes + clause->next_clause;
    size_t            outer_scope = r->scope;
    r->scope                      = r->n_variables;
    for (size_t i = 0; i < list.count && !has_failed(r); i++) {
        assign(r, name, list.items[i]);
        assign(r, ag__span_of("loop"), loop_state(r->jinja, list, i));
        r->at = body;
        run_until(r, end);
        r->n_variables = r->scope;
    }
    r->scope = outer_scope;
    r->at    = end + 2;
    close_tag(r);
}

static void run_set(renderer *r) {
    ag__span   name   = read_name(r);
    ag__value *member = NULL;
    if (accept(r, ".")) {
        const ag__value *object = find_variable(r, name, 0);
        name                    = read_name(r);
        member                  = object ? ag__value_member(*object, name) : NULL;
        if (!member) use(r, ag__value_unsupported(r->jinja, "adding the member", name));
    }
    expect(r, "=");
    ag__value value = use(r, expression(r));
    value.name      = name;
    if (member)
        *member = value;
    else
        assign(r, name, value);
    close_tag(r);
}

static void run_statement(renderer *r, const ag__lexeme *tag) {
    if (accept(r, "if"))
        run_if(r, tag);
    else if (accept(r, "for"))
        run_for(r, tag);
    else if (accept(r, "set"))
        run_set(r);
    else if (accept(r, "generation") || accept(r, "endgeneration")) /* transformers' marks around a reply */
        close_tag(r);
    else
        refuse(r, "the statement");
}

static void write_text(renderer *r, ag__span text) {
    if (ag__jinja_spend(r->jinja, text.length)) ag__span_append(r->out, text);
}

static void run_until(renderer *r, const ag__lexeme *end) {
    while (r->at < end && !has_failed(r)) {
        const ag__lexeme *lexeme = r->at++;
        if (lexeme->kind == AG__LEX_STATEMENT) {
            run_statement(r, lexeme);
        } else if (lexeme->kind == AG__LEX_OUTPUT) {
            write_text(r, use(r, ag__value_to_string(r->jinja, expression(r))).text);
            close_tag(r);
        } else {
            write_text(r, lexeme->text);
        }
    }
}

ag_status ag__template_render(const ag__template *template, ag__jinja *jinja, const ag__value *globals,
                              size_t n_globals, ag__string *out) {
    renderer r = {
        .lexemes = template->lexemes.items, .at = template->lexemes.items, .jinja = jinja, .out = out};
    for (size_t i = 0; i < n_globals; i++)
        assign(&r, globals[i].name, use(&r, globals[i]));
    run_until(&r, r.lexemes + template->lexemes.count - 1);
    if (jinja->is_out_of_memory || out->failed) return AG__NO_MEMORY();
    if (jinja->budget == 0) return AG__FAIL(AG_ERR_UNSUPPORTED, "it takes too many steps");
    if (r.failure.kind != AG__VALUE_ERROR) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "%.*s", (int)ag__min(r.failure.text.length, 400),
                    r.failure.text.data);
}
