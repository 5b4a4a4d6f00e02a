#include "text/tokenizer/regex.h"

#include "base/memory.h"

#include <stdlib.h>

enum { MAX_PATTERN_BYTES = 16384, MAX_DEPTH = 32, END = -2, NOT_ONE_CHARACTER = -1 };

typedef struct translator {
    ag__span pattern;
    size_t   at, depth;
    bool     ignores_case;
    size_t   fault; /* where the first construct that does not carry over starts, or SIZE_MAX */
} translator;

static int peek(const translator *t) {
    return t->at < t->pattern.length && t->fault == SIZE_MAX ? (unsigned char)t->pattern.data[t->at] : END;
}

static bool take(translator *t, const char *text) {
    if (peek(t) == END || !ag__span_starts_with(ag__span_from(t->pattern, t->at), ag__span_of(text)))
        return false;
    t->at += strlen(text);
    return true;
}

static void refuse(translator *t, size_t start) {
    if (t->fault == SIZE_MAX) t->fault = start;
}

static void append(ag__string *out, const char *text) {
    ag__span_append(out, ag__span_of(text));
}

/* Writes the part between two brackets, and frees it. */
static void enclose(ag__string *out, const char *before, ag__string *part, const char *after) {
    append(out, before);
    ag__span_append(out, ag__span_of_string(part));
    append(out, after);
    out->failed |= part->failed;
    free(part->data);
    *part = (ag__string){0};
}

static void append_literal(ag__string *out, int32_t character) {
    ag__string_printf(out, "\\x{%X}", (unsigned)character);
}

void ag__regex_quote(ag__span text, ag__string *out) {
    for (size_t at = 0; at < text.length;)
        append_literal(out, ag__span_next(text, &at));
}

/* ---- Sets of characters ---- */

/* PCRE2's own \s would take U+180E too. Outside a class, Oniguruma's \w has six more from Latin-1. */
static bool append_shorthand(int letter, bool is_in_class, ag__string *out) {
    static const char *const in_words[] = {"L", "M", "Nd", "Nl", "Pc"};
    if (letter == 's') append(out, "\\t-\\r\\x{85}\\p{Z}");
    if (letter == 'd') ag__regex_property("Nd", out);
    if (letter == 'h') append(out, "0-9a-fA-F");
    if (letter != 'w') return letter == 's' || letter == 'd' || letter == 'h';
    for (size_t i = 0; i < AG__COUNT(in_words); i++)
        ag__regex_property(in_words[i], out);
    append(out, "\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}");
    if (!is_in_class) append(out, "\\x{B2}\\x{B3}\\x{B9}\\x{BC}-\\x{BE}");
    return true;
}

/* After "\p" or "\P". */
static void read_property(translator *t, size_t start, bool *is_negated, ag__string *inside) {
    char   name[16] = {0};
    size_t length   = 0;
    if (!take(t, "{")) refuse(t, start);
    *is_negated ^= take(t, "^");
    while (peek(t) != END && peek(t) != '}' && length + 1 < sizeof name)
        name[length++] = t->pattern.data[t->at++];
    if (!take(t, "}") || !ag__regex_property(name, inside)) refuse(t, start);
}

static int32_t read_hex(translator *t, size_t start, size_t least, size_t most) {
    char   digits[8] = {0};
    size_t count     = 0;
    while (count < most && peek(t) > 0 && strchr("0123456789abcdefABCDEF", peek(t)))
        digits[count++] = t->pattern.data[t->at++];
    if (count < least) refuse(t, start);
    return (int32_t)strtol(digits, NULL, 16);
}

/* Reads one character, and returns it. An escape that stands for a set fills `inside` instead. */
static int32_t read_character(translator *t, bool is_in_class, bool *is_negated, ag__string *inside) {
    static const char letters[] = "tnrfvae", meanings[] = "\t\n\r\f\v\a\x1B";
    size_t            start = t->at;
    if (!take(t, "\\")) return ag__span_next(t->pattern, &t->at);
    if (peek(t) == END) {
        refuse(t, start);
        return '\\';
    }
    int32_t letter = ag__span_next(t->pattern, &t->at), small = letter | 0x20;
    if (!(small >= 'a' && small <= 'z') && !(letter >= '0' && letter <= '9')) return letter;
    if (strchr(letters, letter)) return meanings[strchr(letters, letter) - letters];
    if (letter == 'u') return read_hex(t, start, 4, 4);
    if (letter == 'x') { /* with no braces it is a byte, which is a character only in ASCII */
        bool    has_braces = take(t, "{");
        int32_t character  = read_hex(t, start, 1, has_braces ? 6 : 2);
        if (has_braces ? !take(t, "}") : character > 0x7F) refuse(t, start);
        return character;
    }
    *is_negated = letter != small;
    if (small == 'p')
        read_property(t, start, is_negated, inside);
    else if (!append_shorthand(small, is_in_class, inside))
        refuse(t, start);
    if (t->ignores_case && (*is_negated || small == 'p' || small == 'w')) refuse(t, start);
    return NOT_ONE_CHARACTER;
}

/* The members of a class, up to "&&" or "]". PCRE2 has no nested classes, so those become alternatives. */
typedef struct members {
    ag__string inside, alternatives;
} members;

static void read_class(translator *t, ag__string *out);

static void read_member(translator *t, members *m) {
    size_t start = t->at;
    if (take(t, "[")) {
        append(&m->alternatives, "|");
        read_class(t, &m->alternatives);
        return;
    }
    ag__string set        = {0};
    bool       is_negated = false;
    int32_t    first = read_character(t, true, &is_negated, &set), last = first;
    if (take(t, "-]")) {
        t->at -= 2;
    } else if (take(t, "-")) {
        last =
            peek(t) == END || peek(t) == '[' ? NOT_ONE_CHARACTER : read_character(t, true, &is_negated, &set);
        if (first < 0 || last < first) refuse(t, start);
    }
    if (t->ignores_case && last > 0x7F) refuse(t, start);
    if (first >= 0) ag__string_printf(&m->inside, "\\x{%X}-\\x{%X}", (unsigned)first, (unsigned)last);
    enclose(is_negated ? &m->alternatives : &m->inside, is_negated ? "|[^" : "", &set, is_negated ? "]" : "");
}

/* Writes a pattern that matches one of the members, and frees them. */
static void write_members(members *m, ag__string *out) {
    append(out, "(?>");
    if (m->inside.length)
        enclose(out, "[", &m->inside, "]");
    else
        enclose(out, "(?!)", &m->inside, "");
    enclose(out, "", &m->alternatives, ")");
}

/* After "[". An intersection becomes a lookahead for each side but the last. */
static void read_class(translator *t, ag__string *out) {
    size_t     start      = t->at - 1;
    bool       is_negated = take(t, "^");
    members    m          = {0};
    ag__string conditions = {0};
    if (peek(t) == ':' || peek(t) == ']' || t->depth++ == MAX_DEPTH || (is_negated && t->ignores_case))
        refuse(t, start);
    while (peek(t) != END && peek(t) != ']') {
        if (!take(t, "&&")) {
            read_member(t, &m);
            continue;
        }
        append(&conditions, "(?=");
        write_members(&m, &conditions);
        append(&conditions, ")");
    }
    t->depth--;
    if (!take(t, "]")) refuse(t, start);
    if (!conditions.length && !m.alternatives.length) {
        enclose(out, is_negated ? "[^" : "[", &m.inside, "]");
        out->failed |= conditions.failed || m.alternatives.failed;
        return;
    }
    write_members(&m, &conditions);
    enclose(out, is_negated ? "(?:(?!" : "(?:", &conditions, is_negated ? ")(?s:.))" : ")");
}

/* ---- Atoms, repeats and groups ---- */

static void read_alternatives(translator *t, ag__string *out);

static void write_word_boundary(bool is_wanted, ag__string *out) {
    append(out, "(?(?<=[");
    append_shorthand('w', false, out);
    append(out, is_wanted ? "])(?![" : "])(?=[");
    append_shorthand('w', false, out);
    append(out, is_wanted ? "])|(?=[" : "])|(?![");
    append_shorthand('w', false, out);
    append(out, "]))");
}

/* After "(". Nothing is captured, since only the whole match counts. */
static void read_group(translator *t, ag__string *out) {
    static const char *const kinds[] = {"?:", "?=", "?!", "?<=", "?<!", "?>", "?i:"};
    size_t                   start   = t->at - 1;
    const char              *kind    = NULL;
    for (size_t i = 0; !kind && i < AG__COUNT(kinds); i++)
        if (take(t, kinds[i])) kind = kinds[i];
    if (peek(t) == '?' || peek(t) == '*' || t->depth++ == MAX_DEPTH) refuse(t, start);
    bool ignored_case = t->ignores_case;
    t->ignores_case |= kind && kind[1] == 'i';
    ag__string_printf(out, "(%s", kind ? kind : "?:");
    read_alternatives(t, out);
    append(out, ")");
    t->ignores_case = ignored_case;
    t->depth--;
    if (!take(t, ")")) refuse(t, start);
}

/* Where case is ignored, Oniguruma also matches pairs such as "ss" with one character, and PCRE2 does not. */
static bool folds_to_one(int32_t first, int second) {
    static const char pairs[] = "ssstfffifl";
    for (const char *pair = pairs; *pair; pair += 2)
        if ((first | 0x20) == pair[0] && (second | 0x20) == pair[1]) return true;
    return first > 0x7F;
}

static void read_atom(translator *t, ag__string *out) {
    static const char *const unchanged[] = {".", "^", "$", "\\A", "\\z", "\\Z"};
    size_t                   start       = t->at;
    for (size_t i = 0; i < AG__COUNT(unchanged); i++) {
        if (!take(t, unchanged[i])) continue;
        append(out, unchanged[i]);
        return;
    }
    if (take(t, "(")) {
        read_group(t, out);
    } else if (take(t, "[")) {
        read_class(t, out);
    } else if (take(t, "\\b") || take(t, "\\B")) {
        write_word_boundary(t->pattern.data[t->at - 1] == 'b', out);
    } else {
        ag__string set        = {0};
        bool       is_negated = false, is_repeat = peek(t) == '*' || peek(t) == '+' || peek(t) == '?';
        int32_t    character = read_character(t, false, &is_negated, &set);
        if (is_repeat || (t->ignores_case && folds_to_one(character, peek(t)))) refuse(t, start);
        if (character >= 0)
            append_literal(out, character);
        else
            enclose(out, is_negated ? "[^" : "[", &set, "]");
    }
}

static ag__span read_digits(translator *t) {
    size_t start = t->at;
    while (peek(t) >= '0' && peek(t) <= '9')
        t->at++;
    return ag__span_slice(t->pattern, start, t->at);
}

/* "{n}", "{n,}", "{,m}" or "{n,m}". Any other brace stands for itself. */
static bool read_interval(translator *t, ag__string *out) {
    size_t start = t->at;
    if (!take(t, "{")) return false;
    ag__span least     = read_digits(t);
    bool     has_comma = take(t, ",");
    ag__span most      = read_digits(t);
    if (least.length + most.length == 0 || !take(t, "}")) {
        t->at = start;
        return false;
    }
    ag__string_printf(out, "{%s%.*s%s%.*s}", least.length ? "" : "0", (int)least.length, least.data,
                      has_comma ? "," : "", (int)most.length, most.data);
    if (has_comma && take(t, "?")) append(out, "?");
    return true;
}

static bool read_repeat(translator *t, ag__string *out) {
    size_t start = t->at;
    if (!take(t, "*") && !take(t, "+") && !take(t, "?")) return read_interval(t, out);
    if (!take(t, "?")) take(t, "+");
    ag__span_append(out, ag__span_slice(t->pattern, start, t->at));
    return true;
}

/* To Oniguruma, "a{1,3}+" is "(a{1,3})+" and not a possessive repeat, and "a{2}?" is "(a{2})?". */
static void read_repeated_atom(translator *t, ag__string *out) {
    ag__string atom = {0}, second = {0};
    read_atom(t, &atom);
    bool   is_repeated_twice = read_repeat(t, &atom) && read_repeat(t, &second);
    size_t end               = t->at;
    if (is_repeated_twice && read_repeat(t, &second)) refuse(t, end);
    enclose(out, is_repeated_twice ? "(?:" : "", &atom, is_repeated_twice ? ")" : "");
    enclose(out, "", &second, "");
}

static void read_alternatives(translator *t, ag__string *out) {
    while (peek(t) != END && peek(t) != ')') {
        if (take(t, "|"))
            append(out, "|");
        else
            read_repeated_atom(t, out);
    }
}

ag_status ag__regex_translate(ag__span pattern, ag__string *out) {
    if (pattern.length > MAX_PATTERN_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it is longer than the limit of %d bytes", MAX_PATTERN_BYTES);
    translator t   = {pattern, .fault = SIZE_MAX};
    t.ignores_case = take(&t, "(?i)");
    append(out, t.ignores_case ? "(?i)" : "");
    read_alternatives(&t, out);
    if (t.at < pattern.length) refuse(&t, t.at);
    if (out->failed) return AG__NO_MEMORY();
    if (t.fault == SIZE_MAX) return AG_OK;
    size_t end = t.fault;
    while (end < pattern.length && end < t.fault + 12)
        ag__span_next(pattern, &end);
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "what starts at \"%.*s\" is malformed, or PCRE2 might not match it as Oniguruma does",
                    (int)(end - t.fault), pattern.data + t.fault);
}
