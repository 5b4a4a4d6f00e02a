/* Parses a template's text and statements. Each parser starts after its keyword, and ends after its last tag.
 */
#include "text/jinja/syntax.h"

#include <stdlib.h>

typedef ag__template_parser parser;

static ag__syntax *statements(parser *p);

static void close_tag(parser *p) {
    if (p->at->kind == AG__LEX_CLOSE)
        p->at++;
    else
        ag__syntax_expected(p, "the end of the tag");
}

/* The rest of a tag, and the statements after it. It stops at the keyword of the tag that ends them. */
static ag__syntax *block(parser *p) {
    ag__syntax_accept(p, ":");
    close_tag(p);
    if (!ag__syntax_descend(p)) return NULL;
    ag__syntax *body = statements(p);
    p->depth--;
    return body;
}

/* A block that "break" and "continue" can leave only if it is a loop's own. */
static ag__syntax *inner_block(parser *p, bool is_loop) {
    bool was_in_loop = p->is_in_loop;
    p->is_in_loop    = is_loop;
    ag__syntax *body = block(p);
    p->is_in_loop    = was_in_loop;
    return body;
}

static void end_block(parser *p, const char *keyword) {
    ag__syntax_expect(p, keyword);
    close_tag(p);
}

/* A name, or names in brackets. */
static ag__syntax *target(parser *p) {
    if (ag__syntax_accept(p, "(") && ag__syntax_descend(p)) {
        ag__syntax *inner = ag__syntax_tuple(p, target);
        ag__syntax_expect(p, ")");
        p->depth--;
        return inner;
    }
    ag__syntax *node = ag__syntax_make(p, AG__SYNTAX_NAME);
    node->name       = ag__syntax_name(p);
    return node;
}

static void parse_if(parser *p, ag__syntax *node) {
    for (;; node = node->list) {
        node->a    = ag__syntax_tuple(p, ag__syntax_disjunction);
        node->body = block(p);
        if (!ag__syntax_accept(p, "elif")) break;
        node->list = ag__syntax_make(p, AG__SYNTAX_IF);
    }
    if (ag__syntax_accept(p, "else")) node->list = block(p);
    end_block(p, "endif");
}

static void refuse(parser *p, const char *what) {
    if (p->status != AG_OK) return;
    p->status = AG__FAIL(AG_ERR_UNSUPPORTED, "line %u: %s \"%.*s\" is not supported", p->at->line, what,
                         (int)ag__min(p->at->text.length, 40), p->at->text.data);
}

static void parse_for(parser *p, ag__syntax *node) {
    node->a = ag__syntax_tuple(p, target);
    ag__syntax_expect(p, "in");
    node->b = ag__syntax_tuple(p, ag__syntax_disjunction);
    if (ag__syntax_accept(p, "if")) node->c = ag__syntax_expression(p);
    if (ag__syntax_is_at(p, "recursive")) refuse(p, "a loop that is");
    node->body = inner_block(p, true);
    if (ag__syntax_accept(p, "else")) node->list = block(p);
    end_block(p, "endfor");
}

static ag__syntax *more_filters(parser *p, ag__syntax *filter) {
    while (ag__syntax_accept(p, "|"))
        filter = ag__syntax_filter(p, filter);
    return filter;
}

static void parse_set(parser *p, ag__syntax *node) {
    node->a = ag__syntax_tuple(p, target);
    if (node->a->kind == AG__SYNTAX_NAME && ag__syntax_accept(p, ".")) {
        ag__syntax *member = ag__syntax_make(p, AG__SYNTAX_ATTRIBUTE);
        member->a          = node->a;
        member->name       = ag__syntax_name(p);
        node->a            = member;
    }
    if (ag__syntax_accept(p, "=")) {
        node->b = ag__syntax_tuple(p, ag__syntax_expression);
        close_tag(p);
        return;
    }
    node->kind = AG__SYNTAX_BLOCK;
    node->b    = more_filters(p, NULL);
    node->body = inner_block(p, false);
    end_block(p, "endset");
}

static void parse_filter(parser *p, ag__syntax *node) {
    node->b    = more_filters(p, ag__syntax_filter(p, NULL));
    node->body = inner_block(p, false);
    end_block(p, "endfilter");
}

static void parse_with(parser *p, ag__syntax *node) {
    for (ag__syntax **link = &node->list; p->at->kind != AG__LEX_CLOSE && p->status == AG_OK;
         link              = &(*link)->next) {
        if (node->list) ag__syntax_expect(p, ",");
        ag__syntax *set = *link = ag__syntax_make(p, AG__SYNTAX_SET);
        set->a                  = target(p);
        ag__syntax_expect(p, "=");
        set->b = ag__syntax_expression(p);
    }
    node->body = block(p);
    end_block(p, "endwith");
}

/* transformers' mark around a reply. It prints its body, in a scope of its own. */
static void parse_generation(parser *p, ag__syntax *node) {
    node->body = inner_block(p, false);
    end_block(p, "endgeneration");
}

static void parameters(parser *p, ag__syntax *macro) {
    ag__syntax_expect(p, "(");
    for (ag__syntax **link = &macro->list; !ag__syntax_is_at(p, ")"); link = &(*link)->next) {
        ag__syntax *parameter = *link = ag__syntax_make(p, AG__SYNTAX_KEYWORD);
        parameter->name               = ag__syntax_name(p);
        if (ag__syntax_accept(p, "=")) parameter->a = ag__syntax_expression(p);
        if (!ag__syntax_accept(p, ",")) break;
    }
    ag__syntax_expect(p, ")");
}

static void macro_body(parser *p, ag__syntax *macro, const char *end) {
    ag__syntax *outer = p->macro;
    p->macro          = macro;
    macro->body       = inner_block(p, false);
    p->macro          = outer;
    end_block(p, end);
}

static void parse_macro(parser *p, ag__syntax *node) {
    node->name = ag__syntax_name(p);
    parameters(p, node);
    macro_body(p, node, "endmacro");
}

static void parse_call(parser *p, ag__syntax *node) {
    node->b       = ag__syntax_make(p, AG__SYNTAX_MACRO);
    node->b->name = ag__span_of("caller");
    if (ag__syntax_is_at(p, "(")) parameters(p, node->b);
    node->a = ag__syntax_expression(p);
    if (node->a->kind != AG__SYNTAX_CALL) ag__syntax_expected(p, "a call");
    macro_body(p, node->b, "endcall");
}

static void parse_jump(parser *p, ag__syntax *node) {
    (void)node;
    if (!p->is_in_loop) {
        p->at--;
        refuse(p, "outside the body of a loop,");
    }
    close_tag(p);
}

static ag__syntax *statement(parser *p) {
    static const struct {
        const char     *keyword;
        ag__syntax_kind kind;
        void (*parse)(parser *p, ag__syntax *node);
    } known[] = {
        {"if", AG__SYNTAX_IF, parse_if},          {"for", AG__SYNTAX_FOR, parse_for},
        {"set", AG__SYNTAX_SET, parse_set},       {"filter", AG__SYNTAX_BLOCK, parse_filter},
        {"with", AG__SYNTAX_WITH, parse_with},    {"generation", AG__SYNTAX_WITH, parse_generation},
        {"macro", AG__SYNTAX_MACRO, parse_macro}, {"call", AG__SYNTAX_CALL_BLOCK, parse_call},
        {"break", AG__SYNTAX_BREAK, parse_jump},  {"continue", AG__SYNTAX_CONTINUE, parse_jump},
    };
    for (size_t i = 0; i < AG__COUNT(known); i++) {
        if (!ag__syntax_accept(p, known[i].keyword)) continue;
        ag__syntax *node = ag__syntax_make(p, known[i].kind);
        known[i].parse(p, node);
        return node;
    }
    refuse(p, "the statement");
    return &p->spare;
}

static ag__syntax *output(parser *p, const ag__lexeme *opening) {
    ag__syntax *node = ag__syntax_make(p, AG__SYNTAX_OUTPUT);
    if (opening->kind == AG__LEX_TEXT) {
        node->a        = ag__syntax_make(p, AG__SYNTAX_CONSTANT);
        node->a->value = ag__value_string(opening->text);
    } else {
        node->a = ag__syntax_tuple(p, ag__syntax_expression);
        close_tag(p);
    }
    return node;
}

static bool is_at_end_of_block(const parser *p) {
    return ag__syntax_is_at(p, "else") || ag__syntax_is_at(p, "elif") ||
           (p->at->kind == AG__LEX_NAME && ag__span_starts_with(p->at->text, ag__span_of("end")));
}

static ag__syntax *statements(parser *p) {
    ag__syntax *first = NULL;
    for (ag__syntax **link = &first; p->status == AG_OK && p->at->kind != AG__LEX_END;
         link              = &(*link)->next) {
        const ag__lexeme *opening = p->at++;
        if (opening->kind == AG__LEX_STATEMENT && is_at_end_of_block(p)) break;
        *link = opening->kind == AG__LEX_STATEMENT ? statement(p) : output(p, opening);
    }
    return first;
}

ag_status ag__template_parse(ag__span source, ag__template *template) {
    enum { MAX_SOURCE_BYTES = 16 << 20 };
    if (source.length > MAX_SOURCE_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it is longer than the limit of 16 MB");
    ag__lexemes lexemes = {0};
    ag_status   status  = ag__template_lex(source, &template->arena, &lexemes);
    parser      p       = {lexemes.items, &template->arena, .status = status};
    if (status == AG_OK) {
        template->body = statements(&p);
        if (p.at->kind != AG__LEX_END) ag__syntax_expected(&p, "a statement");
    }
    if (p.status != AG_OK) template->body = NULL;
    free(lexemes.items);
    return p.status;
}
