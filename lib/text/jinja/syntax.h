/* A template's lexemes and its tree, and what the two halves of the parser share. */
#ifndef AG_TEXT_JINJA_SYNTAX_H
#define AG_TEXT_JINJA_SYNTAX_H

#include "text/jinja/value.h"

typedef enum ag__lexeme_kind {
    AG__LEX_TEXT,
    AG__LEX_OUTPUT,    /* {{ */
    AG__LEX_STATEMENT, /* {% */
    AG__LEX_CLOSE,     /* }} or %} */
    AG__LEX_NAME,
    AG__LEX_SYMBOL,
    AG__LEX_STRING, /* its text has the escapes undone */
    AG__LEX_NUMBER,
    AG__LEX_END
} ag__lexeme_kind;

typedef struct ag__lexeme {
    ag__lexeme_kind kind;
    uint32_t        line;
    ag__span        text;
} ag__lexeme;

typedef AG__LIST(ag__lexeme) ag__lexemes;

/* The lexemes end with AG__LEX_END, and their text lies in the arena. */
ag_status ag__template_lex(ag__span source, ag__arena *arena, ag__lexemes *lexemes);

/* Each comment shows where the fields of ag__syntax stand. `list` and `body` are chains through `next`. */
typedef enum ag__syntax_kind {
    AG__SYNTAX_CONSTANT,  /* value */
    AG__SYNTAX_NAME,      /* name */
    AG__SYNTAX_LIST,      /* [list] */
    AG__SYNTAX_TUPLE,     /* (list) */
    AG__SYNTAX_DICT,      /* {list}, in which keys and values alternate */
    AG__SYNTAX_ATTRIBUTE, /* a.name */
    AG__SYNTAX_INDEX,     /* a[b] */
    AG__SYNTAX_SLICE,     /* a[list], with three bounds */
    AG__SYNTAX_CALL,      /* a(list) */
    AG__SYNTAX_FILTER,    /* a | name(list); `a` is NULL where a block gives the value */
    AG__SYNTAX_TEST,      /* a is name(list) */
    AG__SYNTAX_KEYWORD,   /* name=a, as an argument or a parameter; a parameter may lack `a` */
    AG__SYNTAX_SPREAD,    /* *a or **a, as `name` says */
    AG__SYNTAX_NOT,       /* not a */
    AG__SYNTAX_SIGN,      /* -a or +a, as `value` is -1 or 1 */
    AG__SYNTAX_BINARY,    /* a op b */
    AG__SYNTAX_CHAIN,     /* a list, as in x < y < z; each item has an `op` and its right side in `b` */
    AG__SYNTAX_AND,       /* a and b */
    AG__SYNTAX_OR,        /* a or b */
    AG__SYNTAX_CHOICE,    /* b if a else c */

    AG__SYNTAX_OUTPUT,     /* {{ a }}, or text */
    AG__SYNTAX_IF,         /* {% if a %} body {% else %} list */
    AG__SYNTAX_FOR,        /* {% for a in b if c %} body {% else %} list */
    AG__SYNTAX_SET,        /* {% set a = b %} */
    AG__SYNTAX_BLOCK,      /* {% set a | b %} body, or with no `a`, {% filter b %} body */
    AG__SYNTAX_WITH,       /* {% with list %} body, where each item is a SET */
    AG__SYNTAX_MACRO,      /* {% macro name(list) %} body */
    AG__SYNTAX_CALL_BLOCK, /* {% call a %}, with its body as the macro `b` */
    AG__SYNTAX_BREAK,
    AG__SYNTAX_CONTINUE
} ag__syntax_kind;

typedef struct ag__syntax {
    ag__syntax_kind           kind;
    ag__operator              op;
    uint32_t                  line;
    bool                      takes_varargs, takes_kwargs; /* a macro whose body reads these names */
    ag__span                  name;
    ag__value                 value;
    const struct ag__builtin *builtin; /* of a filter or a test; NULL if we have none of that name */
    struct ag__syntax        *a, *b, *c, *list, *body, *next;
} ag__syntax;

/* The first failure is kept. After it nothing is accepted, and `spare` stands in for every new node. */
typedef struct ag__template_parser {
    const ag__lexeme *at;
    ag__arena        *arena;
    ag_status         status;
    size_t            depth;
    bool              is_in_loop;
    ag__syntax       *macro; /* the innermost, or NULL */
    ag__syntax        spare;
} ag__template_parser;

ag__syntax *ag__syntax_make(ag__template_parser *p, ag__syntax_kind kind);
/* Fails with "line N: expected <wanted>, not <the next lexeme>". */
void ag__syntax_expected(ag__template_parser *p, const char *wanted);
/* After true, the caller decrements p->depth when it is done. */
bool     ag__syntax_descend(ag__template_parser *p);
bool     ag__syntax_is_at(const ag__template_parser *p, const char *word);
bool     ag__syntax_accept(ag__template_parser *p, const char *word);
void     ag__syntax_expect(ag__template_parser *p, const char *word);
ag__span ag__syntax_name(ag__template_parser *p);

ag__syntax *ag__syntax_expression(ag__template_parser *p);
/* An expression with no "if" of its own, as after "{% if" and "in". */
ag__syntax *ag__syntax_disjunction(ag__template_parser *p);
/* One item, or a tuple of several with commas between them. */
ag__syntax *ag__syntax_tuple(ag__template_parser *p, ag__syntax *(*item)(ag__template_parser *));
/* A filter's name and arguments, after the "|". */
ag__syntax *ag__syntax_filter(ag__template_parser *p, ag__syntax *input);

#endif
