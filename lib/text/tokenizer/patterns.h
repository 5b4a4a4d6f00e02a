/* The patterns that split text into words before any merging: the tokenizers package's pre-tokenizers. */
#ifndef AG_TEXT_PATTERNS_H
#define AG_TEXT_PATTERNS_H

#include "text/span.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* How SentencePiece vocabularies spell a space: U+2581. */
#define AG__SPACE_MARK "\xE2\x96\x81"

#define AG__GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* The patterns of later tokenizers, from the parts that they share. */
#define AG__CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define AG__WORD_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define AG__CAPITAL "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define AG__SMALL "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define AG__OR_SYMBOLS "| ?[^\\s\\p{L}\\p{N}]+"
#define AG__OR_SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define AG__CASED_PATTERN(end, digits)                                                                  \
    AG__WORD_LEAD AG__CAPITAL "*" AG__SMALL "+" end "|" AG__WORD_LEAD AG__CAPITAL "+" AG__SMALL "*" end \
                              "|\\p{N}" digits AG__OR_SYMBOLS "[\\r\\n/]*" AG__OR_SPACES

#define AG__GPT4_PATTERN(digits) \
    AG__CONTRACTION "|" AG__WORD_LEAD "\\p{L}+|\\p{N}" digits AG__OR_SYMBOLS "[\\r\\n]*" AG__OR_SPACES
#define AG__MARKED_WORDS_PATTERN      \
    AG__CONTRACTION "|" AG__WORD_LEAD \
                    "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" AG__OR_SPACES
#define AG__TEKKEN_PATTERN AG__CASED_PATTERN("", "")
#define AG__GPT4O_PATTERN AG__CASED_PATTERN(AG__CONTRACTION "?", "{1,3}")

/* What becomes of a match, as in the "behavior" of a Split step. */
typedef enum ag__split_behavior {
    AG__SPLIT_ISOLATED,
    AG__SPLIT_REMOVED,
    AG__SPLIT_MERGED_WITH_PREVIOUS,
    AG__SPLIT_MERGED_WITH_NEXT,
    AG__SPLIT_CONTIGUOUS
} ag__split_behavior;

typedef struct ag__pattern {
    pcre2_code        *code;
    ag__split_behavior behavior;
    bool               is_inverted; /* the text between the matches counts as the matches */
} ag__pattern;

/* Sets pattern->code from a pattern in Oniguruma's syntax (see regex.h). pcre2_code_free ends it. */
ag_status ag__pattern_compile(ag__span regex, ag__pattern *pattern);

/* True for the usual patterns of words. They match all of any text, never look behind, and end a word at a
 * letter that a space, a line end or an ideographic full stop follows. */
bool ag__pattern_ends_words_at_letters(const char *regex);

/* A thread's state for matching. Zeroed is ready. */
typedef struct ag__matcher {
    pcre2_match_data    *data;
    pcre2_match_context *context;
    pcre2_jit_stack     *stack;  /* made once a match needs more than PCRE2's own */
    uint64_t             credit; /* the backtracking that the text being split has left */
} ag__matcher;

typedef ag_status (*ag__word_fn)(void *user, ag__span word);

/* Visits the words of valid UTF-8 text, in order. Each pattern in turn splits the pieces that the one before
 * gave. A pattern that backtracks out of all proportion to the text is AG_ERR_UNSUPPORTED. */
ag_status ag__split_words(const ag__pattern *steps, size_t n_steps, ag__matcher *matcher, ag__span text,
                          ag__word_fn visit, void *user);
void      ag__matcher_free(ag__matcher *matcher);

#endif
