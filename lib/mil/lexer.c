#include "mil/lexer.h"

#include "mil/syntax.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* <ctype.h> follows the host program's locale; these do not. */
static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(char c, char lower_case) {
    return (c | 0x20) == lower_case;
}

static bool is_hex_digit(char c) {
    return is_digit(c) || ((c | 0x20) >= 'a' && (c | 0x20) <= 'f');
}

static bool is_name_part(char c) {
    return is_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

static bool is_sign(char c) {
    return c == '-' || c == '+';
}

ag__lexer ag__lexer_start(const char *text, size_t length) {
    size_t mark = length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return (ag__lexer){.at = text + mark, .end = text + length, .line_start = text + mark, .line = 1};
}

/* Lines end in LF, CRLF or CR. */
static void skip_space(ag__lexer *lexer) {
    while (lexer->at < lexer->end && *lexer->at && strchr(" \t\r\n\f\v", *lexer->at)) {
        char c = *lexer->at++;
        if (c == '\n' || (c == '\r' && (lexer->at == lexer->end || *lexer->at != '\n'))) {
            lexer->line++;
            lexer->line_start = lexer->at;
        }
    }
}

static int scan_string(ag__lexer *lexer) {
    bool escaped = false;
    while (lexer->at < lexer->end && *lexer->at && *lexer->at != '\n' && *lexer->at != '\r') {
        char c = *lexer->at++;
        if (c == '"' && !escaped) return AG__TOKEN_STRING;
        escaped = c == '\\' && !escaped;
    }
    return AG__TOKEN_OPEN_STRING;
}

static int scan_number(ag__lexer *lexer) {
    for (; lexer->at < lexer->end; lexer->at++) {
        bool after_exponent = is_letter(lexer->at[-1], 'e') || is_letter(lexer->at[-1], 'p');
        if (!is_name_part(*lexer->at) && *lexer->at != '.' && !(after_exponent && is_sign(*lexer->at))) break;
    }
    return AG__TOKEN_NUMBER;
}

static int scan(ag__lexer *lexer) {
    if (lexer->at == lexer->end) return AG__TOKEN_END;
    char first = *lexer->at++;
    if (first == '"') return scan_string(lexer);
    if (first == '-' && lexer->at < lexer->end && *lexer->at == '>') {
        lexer->at++;
        return AG__TOKEN_ARROW;
    }
    if (is_digit(first) || is_sign(first) || first == '.') return scan_number(lexer);
    if (!is_name_part(first)) return first && strchr("()[]{}<>,;=?", first) ? first : AG__TOKEN_STRAY;
    while (lexer->at < lexer->end && is_name_part(*lexer->at))
        lexer->at++;
    return AG__TOKEN_NAME;
}

ag__token ag__lexer_next(ag__lexer *lexer) {
    skip_space(lexer);
    ag__token token = {
        .text = lexer->at, .line = lexer->line, .column = (size_t)(lexer->at - lexer->line_start) + 1};
    token.kind   = scan(lexer);
    token.length = (size_t)(lexer->at - token.text);
    return token;
}

/* Reads what follows the "e" or "p". It saturates far beyond the range of a double. */
static bool read_exponent(const char *at, const char *end, long *exponent) {
    bool negative = at < end && *at == '-';
    if (at < end && is_sign(*at)) at++;
    if (at == end) return false;
    for (*exponent = 0; at < end; at++) {
        if (!is_digit(*at)) return false;
        if (*exponent < 1000000) *exponent = *exponent * 10 + (*at - '0');
    }
    if (negative) *exponent = -*exponent;
    return true;
}

/* strtod takes its decimal point from the locale, so it is given none: 1.25e3 is read as 125e1. */
static bool read_magnitude(const char *at, const char *end, double *out) {
    bool   hex = end - at > 2 && at[0] == '0' && is_letter(at[1], 'x'), after_point = false;
    char   digits[AG__MIL_MAX_TOKEN_BYTES + 32] = "0x";
    size_t prefix = hex ? 2 : 0, length = prefix;
    long   shift = 0, exponent = 0;
    for (at += prefix; at < end; at++) {
        if (*at == '.' && !after_point) {
            after_point = true;
        } else if (hex ? is_hex_digit(*at) : is_digit(*at)) {
            digits[length++] = *at;
            if (after_point) shift += hex ? 4 : 1;
        } else {
            break;
        }
    }
    char mark = hex ? 'p' : 'e';
    if (length == prefix) return false;
    if (at < end && !(is_letter(*at, mark) && read_exponent(at + 1, end, &exponent))) return false;
    snprintf(digits + length, sizeof digits - length, "%c%ld", mark, exponent - shift);
    *out = strtod(digits, NULL);
    return true;
}

bool ag__mil_number_value(const char *text, size_t length, double *out) {
    if (length == 0 || length > AG__MIL_MAX_TOKEN_BYTES) return false;
    const char *at = text + is_sign(*text), *end = text + length;
    if (end - at == 3 && memcmp(at, "inf", 3) == 0)
        *out = INFINITY;
    else if (end - at == 3 && memcmp(at, "nan", 3) == 0)
        *out = NAN;
    else if (!read_magnitude(at, end, out))
        return false;
    if (*text == '-') *out = -*out;
    return true;
}
