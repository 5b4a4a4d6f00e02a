/* Parses expressions by recursive descent, with Jinja's precedence: from the tightest binding to the loosest.
 */
#include "base/c_locale.h"
#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

#include <errno.h>
#include <stdlib.h>

enum { MAX_NESTING = 100 };

typedef ag__template_parser parser;

ag__syntax *ag__syntax_make(parser *p, ag__syntax_kind kind) {
    ag__syntax *node = p->status == AG_OK ? ag__arena_alloc(p->arena, 1, sizeof *node) : &p->spare;
    if (!node) {
        p->status = AG__NO_MEMORY();
        node      = &p->spare;
    }
    node->kind = kind;
    node->line = p->at->line;
    return node;
}

void ag__syntax_expected(parser *p, const char *wanted) {
    if (p->status != AG_OK) return;
    ag__span found = p->at->text;
    p->status      = p->at->kind == AG__LEX_END
                         ? AG__FAIL(AG_ERR_UNSUPPORTED, "it ends where \"%s\" is expected", wanted)
                         : AG__FAIL(AG_ERR_UNSUPPORTED, "line %u: expected %s, not \"%.*s\"", p->at->line, wanted,
                                    (int)ag__min(found.length, 40), found.data);
}

bool ag__syntax_descend(parser *p) {
    if (p->status == AG_OK && p->depth == MAX_NESTING)
        p->status =
            AG__FAIL(AG_ERR_UNSUPPORTED, "line %u: it nests deeper than %d levels", p->at->line, MAX_NESTING);
    p->depth += p->status == AG_OK;
    return p->status == AG_OK;
}

static bool is_word(const ag__lexeme *lexeme, const char *word) {
    return (lexeme->kind == AG__LEX_NAME || lexeme->kind == AG__LEX_SYMBOL) &&
           lexeme->text.data[0] == word[0] && ag__span_is(lexeme->text, word);
}

bool ag__syntax_is_at(const parser *p, const char *word) {
    return p->status == AG_OK && is_word(p->at, word);
}

bool ag__syntax_accept(parser *p, const char *word) {
    if (!ag__syntax_is_at(p, word)) return false;
    p->at++;
    return true;
}

void ag__syntax_expect(parser *p, const char *word) {
    if (!ag__syntax_accept(p, word)) ag__syntax_expected(p, word);
}

ag__span ag__syntax_name(parser *p) {
    if (p->at->kind == AG__LEX_NAME) return p->at++->text;
    ag__syntax_expected(p, "a name");
    return ag__span_of("");
}

static ag__syntax *constant(parser *p, ag__value value) {
    ag__syntax *node = ag__syntax_make(p, AG__SYNTAX_CONSTANT);
    node->value      = value;
    return node;
}

static ag__syntax *combine(parser *p, ag__syntax_kind kind, ag__syntax *a, ag__syntax *b) {
    ag__syntax *node = ag__syntax_make(p, kind);
    node->a          = a;
    node->b          = b;
    return node;
}

static ag__syntax *number(parser *p) {
    char   digits[64], *end = digits;
    size_t length = 0;
    for (size_t i = 0; i < p->at->text.length && length + 1 < sizeof digits; i++)
        if (p->at->text.data[i] != '_') digits[length++] = p->at->text.data[i];
    digits[length]  = '\0';
    int       mark  = length > 2 && digits[0] == '0' ? digits[1] | 0x20 : 0;
    int       base  = mark == 'x' ? 16 : mark == 'o' ? 8 : mark == 'b' ? 2 : 10;
    ag__value value = AG__NONE;
    locale_t  previous;
    errno = 0;
    if (base != 10 || !strpbrk(digits, ".eE")) {
        value = ag__value_integer(strtoll(digits + (base == 10 ? 0 : 2), &end, base));
    } else if (ag__c_locale_enter(&previous)) {
        value = ag__value_float(strtod(digits, &end));
        ag__c_locale_leave(previous);
        errno = 0;
    } else {
        p->status = AG__NO_MEMORY();
    }
    if (errno || *end || length + 1 == sizeof digits) ag__syntax_expected(p, "a number that fits 64 bits");
    p->at++;
    return constant(p, value);
}

/* Strings that stand side by side are one. */
static ag__syntax *string(parser *p) {
    if (p->at[1].kind != AG__LEX_STRING) return constant(p, ag__value_string(p->at++->text));
    size_t length = 0;
    for (const ag__lexeme *part = p->at; part->kind == AG__LEX_STRING; part++)
        length += part->text.length;
    char *text = ag__arena_alloc(p->arena, length, 1);
    if (!text) p->status = AG__NO_MEMORY();
    for (size_t at = 0; text && p->at->kind == AG__LEX_STRING; at += p->at++->text.length)
        memcpy(text + at, p->at->text.data, p->at->text.length);
    return constant(p, ag__value_string((ag__span){text, length}));
}

/* Items with commas between them, and the bracket that ends them. */
static ag__syntax *items(parser *p, ag__syntax *(*item)(parser *), const char *bracket) {
    ag__syntax *first = NULL;
    for (ag__syntax **link = &first; !ag__syntax_is_at(p, bracket);) {
        *link = item(p);
        if (!ag__syntax_accept(p, ",")) break;
        while (*link)
            link = &(*link)->next;
    }
    ag__syntax_expect(p, bracket);
    return first;
}

static ag__syntax *pair(parser *p) {
    ag__syntax *key = ag__syntax_expression(p);
    ag__syntax_expect(p, ":");
    key->next = ag__syntax_expression(p);
    return key;
}

static ag__syntax *argument(parser *p) {
    bool is_spread = ag__syntax_is_at(p, "*") || ag__syntax_is_at(p, "**");
    if (!is_spread && !(p->at->kind == AG__LEX_NAME && is_word(p->at + 1, "=")))
        return ag__syntax_expression(p);
    ag__syntax *node = ag__syntax_make(p, is_spread ? AG__SYNTAX_SPREAD : AG__SYNTAX_KEYWORD);
    node->name       = p->at->text;
    p->at += is_spread ? 1 : 2;
    node->a = ag__syntax_expression(p);
    return node;
}

static ag__syntax *collection(parser *p, ag__syntax_kind kind, ag__syntax *(*item)(parser *),
                              const char *bracket) {
    ag__syntax *node = ag__syntax_make(p, kind);
    node->list       = items(p, item, bracket);
    return node;
}

static ag__syntax *primary(parser *p) {
    if (p->status != AG_OK) return &p->spare;
    if (p->at->kind == AG__LEX_STRING) return string(p);
    if (p->at->kind == AG__LEX_NUMBER) return number(p);
    if (ag__syntax_accept(p, "true") || ag__syntax_accept(p, "True"))
        return constant(p, ag__value_boolean(true));
    if (ag__syntax_accept(p, "false") || ag__syntax_accept(p, "False"))
        return constant(p, ag__value_boolean(false));
    if (ag__syntax_accept(p, "none") || ag__syntax_accept(p, "None")) return constant(p, AG__NONE);
    if (ag__syntax_accept(p, "[")) return collection(p, AG__SYNTAX_LIST, ag__syntax_expression, "]");
    if (ag__syntax_accept(p, "{")) return collection(p, AG__SYNTAX_DICT, pair, "}");
    if (ag__syntax_accept(p, "(")) {
        ag__syntax *inner = ag__syntax_is_at(p, ")") ? ag__syntax_make(p, AG__SYNTAX_TUPLE)
                                                     : ag__syntax_tuple(p, ag__syntax_expression);
        ag__syntax_expect(p, ")");
        return inner;
    }
    if (p->at->kind != AG__LEX_NAME) ag__syntax_expected(p, "a value");
    ag__syntax *node = ag__syntax_make(p, AG__SYNTAX_NAME);
    node->name       = ag__syntax_name(p);
    if (p->macro) {
        p->macro->takes_varargs |= ag__span_is(node->name, "varargs");
        p->macro->takes_kwargs |= ag__span_is(node->name, "kwargs");
    }
    return node;
}

static ag__syntax *bound(parser *p) {
    return ag__syntax_is_at(p, ":") || ag__syntax_is_at(p, "]") ? constant(p, AG__NONE)
                                                                : ag__syntax_expression(p);
}

static ag__syntax *subscript(parser *p, ag__syntax *whole) {
    ag__syntax *node = combine(p, AG__SYNTAX_INDEX, whole, bound(p));
    if (ag__syntax_accept(p, ":")) {
        ag__syntax *stop = bound(p);
        stop->next       = ag__syntax_accept(p, ":") ? bound(p) : constant(p, AG__NONE);
        node->kind       = AG__SYNTAX_SLICE;
        node->list       = node->b;
        node->list->next = stop;
    }
    ag__syntax_expect(p, "]");
    return node;
}

static ag__syntax *call(parser *p, ag__syntax *callee) {
    ag__syntax *node = collection(p, AG__SYNTAX_CALL, argument, ")");
    node->a          = callee;
    return node;
}

static ag__syntax *postfix(parser *p, ag__syntax *node) {
    for (;;) {
        if (ag__syntax_accept(p, "[")) {
            node = subscript(p, node);
        } else if (ag__syntax_accept(p, "(")) {
            node = call(p, node);
        } else if (!ag__syntax_accept(p, ".")) {
            return node;
        } else if (p->at->kind == AG__LEX_NUMBER) {
            node = combine(p, AG__SYNTAX_INDEX, node, number(p));
        } else {
            node       = combine(p, AG__SYNTAX_ATTRIBUTE, node, NULL);
            node->name = ag__syntax_name(p);
        }
    }
}

ag__syntax *ag__syntax_filter(parser *p, ag__syntax *input) {
    ag__syntax *node = combine(p, AG__SYNTAX_FILTER, input, NULL);
    node->name       = ag__syntax_name(p);
    node->builtin    = ag__jinja_filter(node->name);
    if (ag__syntax_accept(p, "(")) node->list = items(p, argument, ")");
    return node;
}

/* A test may take one argument with no brackets, as in "x is divisibleby 3". */
static ag__syntax *test(parser *p, ag__syntax *input) {
    bool        is_negated = ag__syntax_accept(p, "not");
    ag__syntax *node       = combine(p, AG__SYNTAX_TEST, input, NULL);
    node->name             = ag__syntax_name(p);
    node->builtin          = ag__jinja_test(node->name);
    bool is_name = p->at->kind == AG__LEX_NAME && !is_word(p->at, "else") && !is_word(p->at, "or") &&
                   !is_word(p->at, "and") && !is_word(p->at, "if");
    if (ag__syntax_accept(p, "("))
        node->list = items(p, argument, ")");
    else if (is_name || p->at->kind == AG__LEX_STRING || p->at->kind == AG__LEX_NUMBER ||
             is_word(p->at, "[") || is_word(p->at, "{"))
        node->list = postfix(p, primary(p));
    return is_negated ? combine(p, AG__SYNTAX_NOT, node, NULL) : node;
}

static ag__syntax *signed_value(parser *p) {
    bool is_negative = ag__syntax_accept(p, "-");
    if (!is_negative && !ag__syntax_accept(p, "+")) return postfix(p, primary(p));
    if (!ag__syntax_descend(p)) return &p->spare;
    ag__syntax *node = combine(p, AG__SYNTAX_SIGN, signed_value(p), NULL);
    node->value      = ag__value_integer(is_negative ? -1 : 1);
    p->depth--;
    return node;
}

static ag__syntax *filtered(parser *p) {
    for (ag__syntax *node = signed_value(p);;) {
        if (ag__syntax_accept(p, "|"))
            node = ag__syntax_filter(p, node);
        else if (ag__syntax_accept(p, "is"))
            node = test(p, node);
        else if (ag__syntax_accept(p, "("))
            node = call(p, node);
        else
            return node;
    }
}

static bool accept_operator(parser *p, ag__operator first, ag__operator last, ag__operator *op) {
    for (*op = first; *op <= last; ++*op)
        if (ag__syntax_accept(p, ag__operator_symbols[*op])) return true;
    return false;
}

static ag__syntax *arithmetic(parser *p, size_t level) {
    static const ag__operator levels[][2] = {{AG__JINJA_ADD, AG__JINJA_SUBTRACT},
                                             {AG__JINJA_JOIN, AG__JINJA_JOIN},
                                             {AG__JINJA_MULTIPLY, AG__JINJA_MODULO},
                                             {AG__JINJA_POWER, AG__JINJA_POWER}};
    if (level == AG__COUNT(levels)) return filtered(p);
    ag__syntax *node = arithmetic(p, level + 1);
    for (ag__operator op; accept_operator(p, levels[level][0], levels[level][1], &op); node->op = op)
        node = combine(p, AG__SYNTAX_BINARY, node, arithmetic(p, level + 1));
    return node;
}

static ag__syntax *comparison(parser *p) {
    ag__syntax *left = arithmetic(p, 0), *first = NULL;
    for (ag__syntax **link = &first;; link = &(*link)->next) {
        ag__operator op = AG__JINJA_NOT_IN;
        if (ag__syntax_is_at(p, "not") && is_word(p->at + 1, "in"))
            p->at += 2;
        else if (!accept_operator(p, AG__JINJA_EQUAL, AG__JINJA_IN, &op))
            break;
        *link       = combine(p, AG__SYNTAX_BINARY, NULL, arithmetic(p, 0));
        (*link)->op = op;
    }
    if (!first) return left;
    ag__syntax *node = combine(p, AG__SYNTAX_CHAIN, left, NULL);
    node->list       = first;
    return node;
}

static ag__syntax *inversion(parser *p) {
    size_t count = 0;
    while (ag__syntax_accept(p, "not"))
        count++;
    ag__syntax *node = comparison(p);
    while (count-- > 0)
        node = combine(p, AG__SYNTAX_NOT, node, NULL);
    return node;
}

static ag__syntax *conjunction(parser *p) {
    ag__syntax *node = inversion(p);
    while (ag__syntax_accept(p, "and"))
        node = combine(p, AG__SYNTAX_AND, node, inversion(p));
    return node;
}

ag__syntax *ag__syntax_disjunction(parser *p) {
    ag__syntax *node = conjunction(p);
    while (ag__syntax_accept(p, "or"))
        node = combine(p, AG__SYNTAX_OR, node, conjunction(p));
    return node;
}

ag__syntax *ag__syntax_expression(parser *p) {
    if (!ag__syntax_descend(p)) return &p->spare;
    ag__syntax *node = ag__syntax_disjunction(p);
    while (ag__syntax_accept(p, "if")) {
        node    = combine(p, AG__SYNTAX_CHOICE, ag__syntax_disjunction(p), node);
        node->c = ag__syntax_accept(p, "else") ? ag__syntax_expression(p) : constant(p, AG__UNDEFINED);
    }
    p->depth--;
    return node;
}

ag__syntax *ag__syntax_tuple(parser *p, ag__syntax *(*item)(parser *)) {
    ag__syntax *last = item(p);
    if (!ag__syntax_is_at(p, ",")) return last;
    ag__syntax *tuple = ag__syntax_make(p, AG__SYNTAX_TUPLE);
    tuple->list       = last;
    while (ag__syntax_accept(p, ",") && p->at->kind != AG__LEX_CLOSE && !is_word(p->at, ")")) {
        last->next = item(p);
        last       = last->next;
    }
    return tuple;
}
