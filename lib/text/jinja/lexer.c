/* Cuts a template into lexemes, and strips the white space around its tags. */
#include "text/jinja/builtin.h"
#include "text/jinja/syntax.h"

#include <stdlib.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

typedef struct lexer {
    ag__lexemes *lexemes;
    ag__arena   *arena;
    const char  *start, *at, *end; /* in a NUL-terminated copy */
    const char  *counted;          /* `line` is the line of this place */
    uint32_t     line;
} lexer;

static uint32_t current_line(lexer *l) {
    for (; l->counted < l->at; l->counted++)
        l->line += *l->counted == '\n';
    return l->line;
}

static ag_status malformed(lexer *l, const char *cause) {
    return AG__FAIL(AG_ERR_UNSUPPORTED, "line %u: %s", current_line(l), cause);
}

static ag_status emit(lexer *l, ag__lexeme_kind kind, const char *start, const char *end) {
    enum { MAX_LEXEMES = 1000000 }; /* each may become a node of the tree, which takes about 100 bytes */
    if (l->lexemes->count == MAX_LEXEMES)
        return malformed(l, "it has more than a million names, values and signs");
    ag__lexeme *lexeme = AG__PUSH(l->lexemes);
    if (!lexeme) return AG__NO_MEMORY();
    *lexeme = (ag__lexeme){kind, current_line(l), {start, (size_t)(end - start)}};
    return AG_OK;
}

static const char *skip_space(const lexer *l, const char *at) {
    return ag__python_strip((ag__span){at, (size_t)(l->end - at)}, AG__STRIP_LEFT).data;
}

/* The value of at most `most` digits, which it passes; -1 if there are fewer than `least`. */
static int64_t read_digits(const char **at, int base, size_t least, size_t most) {
    char   digits[9] = {0};
    size_t count     = 0;
    for (; count < most && **at && strchr(base == 8 ? "01234567" : DIGITS "abcdefABCDEF", **at); ++*at)
        digits[count++] = **at;
    return count < least ? -1 : strtoll(digits, NULL, base);
}

/* Python's escapes. `at` is after the backslash, and an unknown escape keeps it. */
static bool read_escape(const char **at, ag__string *text) {
    static const char letters[] = "nrtabfv\\'\"", meanings[] = "\n\r\t\a\b\f\v\\'\"";
    char              first     = **at;
    const char       *letter    = first ? strchr(letters, first) : NULL;
    size_t            n_hex     = first == 'x' ? 2 : first == 'u' ? 4 : first == 'U' ? 8 : 0;
    int64_t           character = letter ? meanings[letter - letters] : '\\';
    if (letter || n_hex || first == '\n') ++*at;
    if (first == '\n') return true;
    if (n_hex) character = read_digits(at, 16, n_hex, n_hex);
    if (first >= '0' && first <= '7') character = read_digits(at, 8, 1, 3);
    if (first == 'N' || character < 0 || character > 0x10FFFF || (character >= 0xD800 && character <= 0xDFFF))
        return false;
    ag__append_character(text, (int32_t)character);
    return true;
}

static ag_status lex_string(lexer *l) {
    const char  stops[] = {*l->at, '\\', '\0'}, *at = l->at + 1;
    ag__string  text  = {0};
    const char *fault = NULL;
    while (!fault && *at != stops[0]) {
        size_t length = strcspn(at, stops);
        ag__string_append(&text, at, length);
        at += length;
        if (!*at) fault = "a string has no end";
        if (*at != '\\') continue;
        at++;
        if (!read_escape(&at, &text)) fault = "a string has an escape that is malformed or not supported";
    }
    char *copy = text.failed ? NULL : ag__arena_string(l->arena, ag__span_of_string(&text).data, text.length);
    free(text.data);
    if (fault) return malformed(l, fault);
    AG__TRY(copy ? emit(l, AG__LEX_STRING, copy, copy + text.length) : AG__NO_MEMORY());
    l->at = at + 1;
    return AG_OK;
}

static bool is_digit(char character) {
    return character >= '0' && character <= '9';
}

/* After a dot, as in "row.0.1", a number is an index and has no fraction. */
static const char *number_end(const char *at) {
    if (at[0] == '0' && at[1] && strchr("xXoObB", at[1])) return at + strspn(at, NAME_CHARACTERS);
    const char *end = at + strspn(at, DIGITS "_");
    if (at[-1] == '.') return end;
    if (end[0] == '.' && is_digit(end[1])) end += 1 + strspn(end + 1, DIGITS "_");
    if (*end != 'e' && *end != 'E') return end;
    const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
    return is_digit(*exponent) ? exponent + strspn(exponent, DIGITS "_") : end;
}

static ag_status lex_word(lexer *l) {
    const char *start = l->at;
    if (*start == '\'' || *start == '"') return lex_string(l);
    size_t length = strspn(start, NAME_CHARACTERS);
    if (length > 0) {
        l->at = is_digit(*start) ? number_end(start) : start + length;
        return emit(l, is_digit(*start) ? AG__LEX_NUMBER : AG__LEX_NAME, start, l->at);
    }
    if ((strchr("=!<>", *start) && start[1] == '=') || (strchr("*/", *start) && start[1] == *start))
        length = 2;
    else
        ag__span_next((ag__span){start, (size_t)(l->end - start)}, &length);
    l->at += length;
    return emit(l, AG__LEX_SYMBOL, start, l->at);
}

/* Moves past "}}", "%}" or "#}", and past the white space that it takes with it. */
static void leave_tag(lexer *l, const char *closer) {
    int sign = closer > l->at ? closer[-1] : 0;
    l->at    = closer + 2;
    if (sign == '-')
        l->at = skip_space(l, l->at);
    else if (*closer != '}' && sign != '+' && *l->at == '\n')
        l->at++;
}

/* Emits the text before a tag. "{%-" takes all the white space before it, and "{%" its line's indentation. */
static ag_status lex_text(lexer *l, const char *tag) {
    ag__span text = {l->at, (size_t)(tag - l->at)};
    if (*tag && tag[2] != '+' && (tag[1] != '{' || tag[2] == '-')) {
        size_t kept = ag__python_strip(text, AG__STRIP_RIGHT).length, line_start = text.length;
        while (line_start > kept && text.data[line_start - 1] != '\n')
            line_start--;
        if (tag[2] == '-')
            text.length = kept;
        else if (text.data + line_start == l->start || text.data[(ptrdiff_t)line_start - 1] == '\n')
            text.length = line_start;
    }
    AG__TRY(text.length ? emit(l, AG__LEX_TEXT, text.data, text.data + text.length) : AG_OK);
    l->at = tag;
    return AG_OK;
}

/* The "%}" of a statement at `tag` that holds only this word, or NULL. */
static const char *lone_word_closer(const lexer *l, const char *tag, const char *word) {
    const char *at = skip_space(l, tag + 2 + (tag[2] == '-' || tag[2] == '+'));
    if (tag[1] != '%' || strncmp(at, word, strlen(word)) != 0) return NULL;
    at = skip_space(l, at + strlen(word));
    at += *at == '-' || *at == '+';
    return strncmp(at, "%}", 2) == 0 ? at : NULL;
}

static ag_status lex_raw(lexer *l, const char *closer) {
    l->at = closer[-1] == '-' ? skip_space(l, closer + 2) : closer + 2;
    for (const char *tag = l->at; *tag; tag++) {
        closer = tag[0] == '{' && tag[1] == '%' ? lone_word_closer(l, tag, "endraw") : NULL;
        if (!closer) continue;
        AG__TRY(lex_text(l, tag));
        leave_tag(l, closer);
        return AG_OK;
    }
    return malformed(l, "\"raw\" has no end");
}

static ag_status lex_tag(lexer *l) {
    char        kind   = l->at[1];
    const char *closer = lone_word_closer(l, l->at, "raw");
    if (closer) return lex_raw(l, closer);
    l->at += l->at[2] == '-' || l->at[2] == '+' ? 3 : 2;
    if (kind == '#') {
        for (closer = l->at; closer[0] != '#' || closer[1] != '}'; closer++)
            if (!*closer) return malformed(l, "a comment has no end");
        leave_tag(l, closer);
        return AG_OK;
    }
    AG__TRY(emit(l, kind == '{' ? AG__LEX_OUTPUT : AG__LEX_STATEMENT, l->at, l->at));
    for (ptrdiff_t n_braces = 0;;) { /* inside a dict, "}}" closes no tag */
        l->at = skip_space(l, l->at);
        if (!*l->at) return malformed(l, "a tag has no end");
        closer = l->at + (*l->at == '-' || (*l->at == '+' && kind == '%'));
        if (n_braces <= 0 && strncmp(closer, kind == '{' ? "}}" : "%}", 2) == 0) break;
        n_braces += (*l->at == '{') - (*l->at == '}');
        AG__TRY(lex_word(l));
    }
    AG__TRY(emit(l, AG__LEX_CLOSE, closer, closer + 2));
    leave_tag(l, closer);
    return AG_OK;
}

ag_status ag__template_lex(ag__span source, ag__arena *arena, ag__lexemes *lexemes) {
    char *copy = ag__arena_alloc(arena, source.length + 1, 1), *end = copy;
    if (!copy) return AG__NO_MEMORY();
    for (size_t i = 0; i < source.length; i++) { /* Jinja reads any line end as LF, and drops the last */
        if (source.data[i] == '\n' && i > 0 && source.data[i - 1] == '\r') continue;
        *end++ = (char)(source.data[i] == '\r' ? '\n' : source.data[i]);
    }
    if (end > copy && end[-1] == '\n') *--end = '\0';

    lexer l = {lexemes, arena, copy, copy, end, copy, 1};
    while (*l.at) {
        const char *tag = l.at;
        while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
            tag++;
        AG__TRY(lex_text(&l, tag));
        if (*tag) AG__TRY(lex_tag(&l));
    }
    return emit(&l, AG__LEX_END, l.at, l.at);
}
