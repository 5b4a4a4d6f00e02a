#include "text/tokenizer/patterns.h"

#include "base/memory.h"

/* The insides of character classes, as the tokenizers package has them. The ranges are the letters and
 * numbers of Unicode 15 and 16, which the PCRE2 of long-term distributions predates; and PCRE2's own \s
 * would take U+180E too. */
#define LETTER                                                                                       \
    "\\p{L}\\x{1C89}-\\x{1C8A}\\x{A7CB}-\\x{A7CD}\\x{A7DA}-\\x{A7DC}\\x{105C0}-\\x{105F3}"           \
    "\\x{10D4A}-\\x{10D65}\\x{10D6F}-\\x{10D85}\\x{10EC2}-\\x{10EC4}\\x{1123F}-\\x{11240}"           \
    "\\x{11380}-\\x{11389}\\x{1138B}\\x{1138E}\\x{11390}-\\x{113B5}\\x{113B7}\\x{113D1}\\x{113D3}"   \
    "\\x{11BC0}-\\x{11BE0}\\x{11F02}\\x{11F04}-\\x{11F10}\\x{11F12}-\\x{11F33}\\x{1342F}"            \
    "\\x{13441}-\\x{13446}\\x{13460}-\\x{143FA}\\x{16100}-\\x{1611D}\\x{16D40}-\\x{16D6C}\\x{18CFF}" \
    "\\x{1B132}\\x{1B155}\\x{1DF25}-\\x{1DF2A}\\x{1E030}-\\x{1E06D}\\x{1E4D0}-\\x{1E4EB}"            \
    "\\x{1E5D0}-\\x{1E5ED}\\x{1E5F0}\\x{2B739}\\x{2EBF0}-\\x{2EE5D}\\x{31350}-\\x{323AF}"
#define NUMBER                                                                                   \
    "\\p{N}\\x{10D40}-\\x{10D49}\\x{116D0}-\\x{116E3}\\x{11BF0}-\\x{11BF9}\\x{11F50}-\\x{11F59}" \
    "\\x{16130}-\\x{16139}\\x{16D70}-\\x{16D79}\\x{1CCF0}-\\x{1CCF9}\\x{1D2C0}-\\x{1D2D3}"       \
    "\\x{1E4F0}-\\x{1E4F9}\\x{1E5F1}-\\x{1E5FA}"
#define DIGIT NUMBER "\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}" /* its "Digits" step knows Unicode 17 */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"

#define CONTRACTION "'s|'t|'re|'ve|'m|'ll|'d"
#define SPACES "[" SPACE "]+(?![^" SPACE "])|[" SPACE "]+"

/* Qwen2 and Llama 3 differ only in how many digits make a word. */
#define GPT4_SOURCE(digits)                                                                               \
    "(?i:" CONTRACTION ")|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" \
    "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define GPT4_PCRE2(digits)                                                                   \
    "(?i:" CONTRACTION ")|[^\\r\\n" LETTER NUMBER "]?[" LETTER "]++|[" NUMBER "]" digits "|" \
    " ?[^" SPACE LETTER NUMBER "]++[\\r\\n]*+|[" SPACE "]*[\\r\\n]++|" SPACES

static const struct {
    const char *source, *pcre2;
} patterns[] = {
    [AG__PATTERN_GPT2]       = {CONTRACTION "| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+",
                                CONTRACTION "| ?[" LETTER "]++| ?[" NUMBER "]++| ?[^" SPACE LETTER NUMBER
                                            "]++|" SPACES},
    [AG__PATTERN_QWEN2]      = {GPT4_SOURCE(""), GPT4_PCRE2("")},
    [AG__PATTERN_LLAMA3]     = {GPT4_SOURCE("{1,3}"), GPT4_PCRE2("{1,3}")},
    [AG__PATTERN_EACH_DIGIT] = {NULL, "[" DIGIT "]"},
    [AG__PATTERN_DIGIT_RUNS] = {NULL, "[" DIGIT "]++"},
    [AG__PATTERN_EACH_MARK]  = {NULL, AG__SPACE_MARK "[^" AG__SPACE_MARK "]*+"},
    [AG__PATTERN_MARK_RUNS]  = {NULL, AG__SPACE_MARK "++[^" AG__SPACE_MARK "]*+"},
};

bool ag__pattern_recognize(const char *regex, ag__pattern_kind *kind) {
    for (size_t i = 0; i < AG__COUNT(patterns); i++) {
        *kind = (ag__pattern_kind)i;
        if (patterns[i].source && strcmp(regex, patterns[i].source) == 0) return true;
    }
    return false;
}

ag_status ag__pattern_compile(ag__pattern_kind kind, pcre2_code **out) {
    int    code;
    size_t offset;
    *out = pcre2_compile((PCRE2_SPTR)patterns[kind].pcre2, PCRE2_ZERO_TERMINATED, PCRE2_UTF, &code, &offset,
                         NULL);
    if (!*out && code == PCRE2_ERROR_HEAP_FAILED) return AG__NO_MEMORY();
    if (!*out) return AG__FAIL(AG_ERR_UNSUPPORTED, "PCRE2 refuses a split pattern, with error %d", code);
    pcre2_jit_compile(*out, PCRE2_JIT_COMPLETE); /* where this fails, the pattern is interpreted */
    return AG_OK;
}

/* The next match at or after `from`; with none, an empty one at the end. */
static ag_status find_match(const pcre2_code *pattern, ag__matcher *matcher, ag__span text, size_t from,
                            size_t *start, size_t *end) {
    if (!matcher->data) matcher->data = pcre2_match_data_create(1, NULL);
    if (!matcher->context) {
        matcher->context = pcre2_match_context_create(NULL);
        if (matcher->context)
            pcre2_set_match_limit(matcher->context, UINT32_MAX); /* for long runs of spaces */
    }
    if (!matcher->data || !matcher->context) return AG__NO_MEMORY();
    int code = pcre2_match(pattern, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK,
                           matcher->data, matcher->context);
    if (code == PCRE2_ERROR_NOMEMORY) return AG__NO_MEMORY();
    if (code < PCRE2_ERROR_NOMATCH)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "PCRE2 fails on the text, with error %d", code);
    const size_t *bounds = pcre2_get_ovector_pointer(matcher->data);
    *start               = code == PCRE2_ERROR_NOMATCH ? text.length : bounds[0];
    *end                 = code == PCRE2_ERROR_NOMATCH ? text.length : bounds[1];
    return AG_OK;
}

ag_status ag__split_words(pcre2_code *const *steps, size_t n_steps, ag__matcher *matcher, ag__span text,
                          ag__word_fn visit, void *user) {
    if (n_steps == 0) return text.length ? visit(user, text) : AG_OK;
    for (size_t done = 0, start, end; done < text.length; done = end) {
        AG__TRY(find_match(steps[0], matcher, text, done, &start, &end));
        AG__TRY(
            ag__split_words(steps + 1, n_steps - 1, matcher, ag__span_slice(text, done, start), visit, user));
        AG__TRY(
            ag__split_words(steps + 1, n_steps - 1, matcher, ag__span_slice(text, start, end), visit, user));
    }
    return AG_OK;
}

void ag__matcher_free(ag__matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
}
