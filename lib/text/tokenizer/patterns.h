/* The patterns that split text into words before any merging. */
#ifndef AG_TEXT_PATTERNS_H
#define AG_TEXT_PATTERNS_H

#include "text/span.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* How SentencePiece vocabularies spell a space: U+2581. */
#define AG__SPACE_MARK "\xE2\x96\x81"

typedef enum ag__pattern_kind {
    AG__PATTERN_GPT2,
    AG__PATTERN_QWEN2,
    AG__PATTERN_LLAMA3,
    AG__PATTERN_EACH_DIGIT,
    AG__PATTERN_DIGIT_RUNS,
    AG__PATTERN_EACH_MARK, /* a word starts at every space mark */
    AG__PATTERN_MARK_RUNS  /* a word starts at the first space mark of a run */
} ag__pattern_kind;

/* The kind that a "Split" step's regular expression is, if any. Regex engines differ in what they take
 * for a space or a letter, so only patterns that have been compared with the reference are run. */
bool ag__pattern_recognize(const char *regex, ag__pattern_kind *kind);

ag_status ag__pattern_compile(ag__pattern_kind kind, pcre2_code **out);

/* A thread's state for matching. Zeroed is ready. */
typedef struct ag__matcher {
    pcre2_match_data    *data;
    pcre2_match_context *context;
} ag__matcher;

typedef ag_status (*ag__word_fn)(void *user, ag__span word);

/* Visits the words of valid UTF-8 text, in order. Each pattern in turn cuts every piece at both ends
 * of each match. */
ag_status ag__split_words(pcre2_code *const *steps, size_t n_steps, ag__matcher *matcher, ag__span text,
                          ag__word_fn visit, void *user);
void      ag__matcher_free(ag__matcher *matcher);

#endif
