/* Cuts a template into lexemes, strips the white space around its tags and pairs up its blocks. */
#include "text/jinja/template.h"

#include <stdlib.h>

enum { MAX_BLOCK_DEPTH = 32 };

#define MALFORMED(...) AG__FAIL(AG_ERR_UNSUPPORTED, __VA_ARGS__)

typedef struct lexer {
    ag__template *template;
    const char *start, *at; /* in a NUL-terminated copy */
} lexer;

static const char white_space[] = " \t\n\v\f";

static ag_status emit(lexer *l, ag__lexeme_kind kind, const char *start, const char *end) {
    ag__lexeme *lexeme = AG__PUSH(&l->template->lexemes);
    if (!lexeme) return AG__NO_MEMORY();
    *lexeme = (ag__lexeme){.kind = kind, .text = {start, (size_t)(end - start)}};
    return AG_OK;
}

static ag_status lex_string(lexer *l) {
    static const char letters[] = "nrt\\'\"", meanings[] = "\n\r\t\\'\"";
    char             *start = (char *)l->at, *end = start; /* unescaped in place */
    char              quote = *l->at++;
    for (; *l->at != quote; l->at++) {
        if (!*l->at) return MALFORMED("a string has no end");
        const char *letter = *l->at == '\\' && l->at[1] ? strchr(letters, l->at[1]) : NULL;
        if (*l->at == '\\' && !letter) return MALFORMED("the escape \"%.2s\" is not supported", l->at);
        if (letter) l->at++;
        *end++ = *(letter ? &meanings[letter - letters] : l->at);
    }
    l->at++;
    return emit(l, AG__LEX_STRING, start, end);
}

static ag_status lex_operand_or_operator(lexer *l) {
    static const char name_characters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
    const char       *start             = l->at;
    if (*start == '\'' || *start == '"') return lex_string(l);
    size_t digits = strspn(start, "0123456789"), length = strspn(start, name_characters);
    if (length == 0) length = strchr("=!<>", *start) && start[1] == '=' ? 2 : 1;
    l->at += length;
    return emit(l, digits == length && digits < 10 ? AG__LEX_INTEGER : AG__LEX_WORD, start, l->at);
}

/* Moves past "}}", "%}" or "#}", and past the white space that it takes with it. */
static void leave_tag(lexer *l, const char *closer) {
    l->at = closer + 2;
    if (closer[-1] == '-')
        l->at += strspn(l->at, white_space);
    else if (*closer != '}' && closer[-1] != '+' && *l->at == '\n')
        l->at++;
}

static ag_status lex_tag(lexer *l) {
    char        kind   = l->at[1];
    const char *closer = kind == '{' ? "}}" : "%}";
    l->at += l->at[2] == '-' || l->at[2] == '+' ? 3 : 2;
    if (kind == '#') {
        closer = strstr(l->at, "#}");
        if (!closer) return MALFORMED("a comment has no end");
        leave_tag(l, closer);
        return AG_OK;
    }
    AG__TRY(emit(l, kind == '{' ? AG__LEX_OUTPUT : AG__LEX_STATEMENT, l->at, l->at));
    for (;;) {
        l->at += strspn(l->at, white_space);
        if (!*l->at) return MALFORMED("a tag has no end");
        const char *end = l->at + (*l->at == '-' || (*l->at == '+' && kind == '%'));
        if (strncmp(end, closer, 2) == 0) {
            leave_tag(l, end);
            return emit(l, AG__LEX_CLOSE, end, end + 2);
        }
        AG__TRY(lex_operand_or_operator(l));
    }
}

/* Where the text before `tag` ends: "{%-" takes all white space, and "{%" its line's indentation. */
static const char *text_end(const lexer *l, const char *tag) {
    if (!*tag || tag[2] == '+' || (tag[1] == '{' && tag[2] != '-')) return tag;
    const char *end = tag;
    while (end > l->at && strchr(white_space, end[-1]) && (tag[2] == '-' || end[-1] != '\n'))
        end--;
    return tag[2] == '-' || end == l->start || end[-1] == '\n' ? end : tag;
}

static ag_status lex(lexer *l) {
    while (*l->at) {
        const char *tag = l->at;
        while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
            tag++;
        const char *end = text_end(l, tag);
        if (end > l->at) AG__TRY(emit(l, AG__LEX_TEXT, l->at, end));
        l->at = tag;
        if (*tag) AG__TRY(lex_tag(l));
    }
    return emit(l, AG__LEX_END, l->at, l->at);
}

static bool may_follow(ag__span word, ag__span clause) {
    if (ag__span_is(clause, "for")) return ag__span_is(word, "endfor");
    return ag__span_is(clause, "else") ? ag__span_is(word, "endif") : !ag__span_is(word, "endfor");
}

static ag_status pair_blocks(ag__lexeme *lexemes, size_t count) {
    size_t open[MAX_BLOCK_DEPTH], depth = 0;
    for (size_t i = 0; i < count; i++) {
        if (lexemes[i].kind != AG__LEX_STATEMENT || lexemes[i + 1].kind != AG__LEX_WORD) continue;
        ag__span word      = lexemes[i + 1].text;
        bool     continues = ag__span_is(word, "elif") || ag__span_is(word, "else");
        if (continues || ag__span_is(word, "endif") || ag__span_is(word, "endfor")) {
            if (depth == 0 || !may_follow(word, lexemes[open[depth - 1] + 1].text))
                return MALFORMED("\"%.*s\" is out of place", (int)word.length, word.data);
            lexemes[open[--depth]].next_clause = i;
        }
        if (continues || ag__span_is(word, "if") || ag__span_is(word, "for")) {
            if (depth == MAX_BLOCK_DEPTH) return MALFORMED("blocks nest deeper than %d", MAX_BLOCK_DEPTH);
            open[depth++] = i;
        }
    }
    return depth == 0 ? AG_OK : MALFORMED("a block has no end");
}

ag_status ag__template_parse(ag__span source, ag__template *template) {
    char *copy = ag__arena_alloc(&template->arena, source.length + 1, 1), *end = copy;
    if (!copy) return AG__NO_MEMORY();
    for (size_t i = 0; i < source.length; i++) { /* Jinja reads any line end as LF, and drops the last */
        if (source.data[i] == '\n' && i > 0 && source.data[i - 1] == '\r') continue;
        *end++ = (char)(source.data[i] == '\r' ? '\n' : source.data[i]);
    }
    if (end > copy && end[-1] == '\n') end[-1] = '\0';
    AG__TRY(lex(&(lexer){template, copy, copy}));
    return pair_blocks(template->lexemes.items, template->lexemes.count);
}

void ag__template_free(ag__template *template) {
    free(template->lexemes.items);
    ag__arena_free(&template->arena);
}
