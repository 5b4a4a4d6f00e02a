#include "text/tokenizer/patterns.h"

#include "base/memory.h"
#include "text/tokenizer/regex.h"

#include <stdlib.h>

/* In the units of PCRE2's match limit. A usual match needs far less than the first limit. */
enum { FIRST_LIMIT = 1000, BASE_CREDIT = 1 << 22, CREDIT_PER_BYTE = 256, MAX_STACK_BYTES = 256 << 20 };

bool ag__pattern_ends_words_at_letters(const char *regex) {
    static const char *const usual[] = {
        AG__GPT2_PATTERN,
        /* Qwen2, then Llama 3 */
        AG__GPT4_PATTERN(""),
        AG__GPT4_PATTERN("{1,3}"),
        AG__MARKED_WORDS_PATTERN,
        AG__TEKKEN_PATTERN,
        AG__GPT4O_PATTERN,
    };
    for (size_t i = 0; i < AG__COUNT(usual); i++)
        if (strcmp(regex, usual[i]) == 0) return true;
    return false;
}

static ag_status pcre2_failure(const char *what, int code) {
    char message[128];
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED) return AG__NO_MEMORY();
    pcre2_get_error_message(code, (PCRE2_UCHAR *)message, sizeof message);
    return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: %s", what, message);
}

ag_status ag__pattern_compile(ag__span regex, ag__pattern *pattern) {
    ag__string text = {0};
    int        code = 0;
    size_t     offset;
    ag__string_printf(&text, "(*LF)");
    ag_status status = ag__regex_translate(regex, &text);
    pattern->code    = status != AG_OK ? NULL
                                       : pcre2_compile((PCRE2_SPTR)text.data, text.length,
                                                       PCRE2_UTF | PCRE2_MULTILINE, &code, &offset, NULL);
    free(text.data);
    AG__TRY(status);
    if (!pattern->code) return pcre2_failure("PCRE2 refuses it", code);
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE); /* where this fails, the pattern is interpreted */
    return AG_OK;
}

/* PCRE2 limits one match, and does not say how much it used. So a match that needs more than a little is
 * tried again with a larger limit, which is paid from the credit of the whole text. */
static int match(const pcre2_code *code, ag__matcher *matcher, ag__span text, size_t from) {
    for (uint64_t limit = FIRST_LIMIT;;) {
        pcre2_set_match_limit(matcher->context, (uint32_t)limit);
        int result = pcre2_match(code, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK,
                                 matcher->data, matcher->context);
        if (result == PCRE2_ERROR_JIT_STACKLIMIT && !matcher->stack) {
            matcher->stack = pcre2_jit_stack_create(1 << 16, MAX_STACK_BYTES, NULL);
            if (!matcher->stack) return PCRE2_ERROR_NOMEMORY;
            pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
            continue;
        }
        limit *= 4;
        if (result != PCRE2_ERROR_MATCHLIMIT || limit > matcher->credit || limit > UINT32_MAX) return result;
        matcher->credit -= limit;
    }
}

/* One pattern's pass over one piece of text. */
typedef struct pass {
    const ag__pattern *steps;
    size_t             n_steps;
    ag__matcher       *matcher;
    ag__word_fn        visit;
    void              *user;
    ag__span           held; /* the piece that the next part may still join */
    bool               was_match;
} pass;

static ag_status split(pass p, ag__span text);

static ag_status hand_on(const pass *p, ag__span piece) {
    if (piece.length == 0) return AG_OK;
    if (p->n_steps == 1) return p->visit(p->user, piece);
    return split((pass){p->steps + 1, p->n_steps - 1, p->matcher, p->visit, .user = p->user}, piece);
}

/* Takes the next match, or the next text between matches. */
static ag_status take_part(pass *p, ag__span part, bool is_match) {
    bool was_match = p->was_match, joins = false;
    p->was_match = is_match ^= p->steps->is_inverted;
    switch (p->steps->behavior) {
    case AG__SPLIT_ISOLATED: return hand_on(p, part);
    case AG__SPLIT_REMOVED: return is_match ? AG_OK : hand_on(p, part);
    case AG__SPLIT_MERGED_WITH_PREVIOUS: joins = is_match && !was_match; break;
    case AG__SPLIT_MERGED_WITH_NEXT: joins = was_match && !is_match; break;
    case AG__SPLIT_CONTIGUOUS: joins = is_match == was_match;
    }
    ag__span held = p->held;
    p->held       = joins ? (ag__span){held.data, held.length + part.length} : part;
    return joins ? AG_OK : hand_on(p, held);
}

/* As in Oniguruma's iterator, an empty match right after another match is passed over. */
static ag_status split(pass p, ag__span text) {
    size_t done      = 0;
    bool   has_match = false;
    p.held           = ag__span_slice(text, 0, 0);
    for (size_t from = 0; from < text.length;) {
        int result = match(p.steps->code, p.matcher, text, from);
        if (result == PCRE2_ERROR_NOMATCH) break;
        if (result < 0) return pcre2_failure("the tokenizer's split pattern fails on this text", result);
        const size_t *bounds = pcre2_get_ovector_pointer(p.matcher->data);
        size_t        start = bounds[0], end = bounds[1];
        if (has_match && end == done) {
            ag__span_next(text, &from);
            continue;
        }
        if (start > done) AG__TRY(take_part(&p, ag__span_slice(text, done, start), false));
        AG__TRY(take_part(&p, ag__span_slice(text, start, end), true));
        from = done = end;
        has_match   = true;
    }
    if (done < text.length) AG__TRY(take_part(&p, ag__span_from(text, done), false));
    return hand_on(&p, p.held);
}

ag_status ag__split_words(const ag__pattern *steps, size_t n_steps, ag__matcher *matcher, ag__span text,
                          ag__word_fn visit, void *user) {
    if (n_steps == 0) return text.length ? visit(user, text) : AG_OK;
    if (!matcher->data) matcher->data = pcre2_match_data_create(1, NULL);
    if (!matcher->context) {
        matcher->context = pcre2_match_context_create(NULL);
        if (matcher->context) pcre2_set_heap_limit(matcher->context, MAX_STACK_BYTES >> 10);
    }
    if (!matcher->data || !matcher->context) return AG__NO_MEMORY();
    matcher->credit = BASE_CREDIT + (uint64_t)CREDIT_PER_BYTE * text.length;
    return split((pass){steps, n_steps, matcher, visit, .user = user}, text);
}

void ag__matcher_free(ag__matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}
