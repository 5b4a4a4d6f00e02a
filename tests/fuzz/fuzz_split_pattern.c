/* A pattern is refused, or splits a text into words that cover it in order, or says why it cannot. */
#include "fuzz.h"

#include "base/encoding.h"
#include "text/tokenizer/patterns.h"

#include <stdlib.h>

static ag_status take_word(void *user, ag__span word) {
    const char **next = user;
    if (word.length == 0 || word.data != *next) abort();
    *next += word.length;
    return AG_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const ag__span regex = {size ? (const char *)data : "", size};
    const ag__span text =
        ag__span_of("It's 1234 aaaaaaaaaaaaaaaaaaaaaaaa \u00C9t\u00E9,\r\n\u4E2D\u3002 \U0001F9ED  ");
    ag__pattern pattern = {.behavior = (ag__split_behavior)(size % 5), .is_inverted = size % 2};
    if (pattern.behavior == AG__SPLIT_REMOVED) pattern.behavior = AG__SPLIT_ISOLATED;
    if (ag__utf8_valid_length(regex.data, size) < size || ag__pattern_compile(regex, &pattern) != AG_OK)
        return 0;
    ag__matcher matcher = {0};
    const char *next    = text.data;
    if (ag__split_words(&pattern, 1, &matcher, text, take_word, &next) == AG_OK &&
        next != text.data + text.length)
        abort();
    ag__matcher_free(&matcher);
    pcre2_code_free(pattern.code);
    return 0;
}
