#include "text/tokenizer/tokenizer_steps.h"

#include "text/tokenizer/regex.h"

#include <stdlib.h>

#define UNSUPPORTED(...) AG__FAIL(AG_ERR_UNSUPPORTED, __VA_ARGS__)

/* The "Digits" step asks Rust and not Oniguruma, and Rust knows Unicode 17. */
#define DIGIT "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]"

typedef ag_status (*step_fn)(ag_tokenizer *tokenizer, const char *type, const cJSON *step);

/* The member if it is a string, and "" otherwise. */
static const char *text_of(const cJSON *object, const char *key) {
    const char *text = cJSON_GetStringValue(ag__json_get(object, key));
    return text ? text : "";
}

static bool is(const char *a, const char *b) {
    return strcmp(a, b) == 0;
}

/* Visits a step, or those of a "Sequence", which lists them under `list_key`. */
static ag_status each_step(ag_tokenizer *tokenizer, const cJSON *step, const char *list_key, step_fn visit) {
    const char *type = text_of(step, "type");
    if (!*type) return AG__FAIL(AG_ERR_FILE, "a step has no \"type\"");
    if (!is(type, "Sequence")) return visit(tokenizer, type, step);
    const cJSON *list = ag__json_get(step, list_key), *inner;
    if (!cJSON_IsArray(list)) return AG__FAIL(AG_ERR_FILE, "a Sequence has no list of \"%s\"", list_key);
    cJSON_ArrayForEach (inner, list)
        AG__TRY(each_step(tokenizer, inner, list_key, visit));
    return AG_OK;
}

static ag_status read_section(ag_tokenizer *tokenizer, const cJSON *root, const char *key,
                              const char *list_key, step_fn visit) {
    const cJSON *section = ag__json_get(root, key);
    ag_status    status  = section ? each_step(tokenizer, section, list_key, visit) : AG_OK;
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", key);
}

/* Prepend and Replace are taken only as SentencePiece models use them, which decoding can undo. */
static ag_status read_normalizer(ag_tokenizer *tokenizer, const char *type, const cJSON *step) {
    if (tokenizer->n_normalizers == AG__MAX_STEPS) return UNSUPPORTED("more than %d steps", AG__MAX_STEPS);
    ag__normalizer normalizer = AG__NORMALIZE_NFC;
    if (is(type, "Prepend") && is(text_of(step, "prepend"), AG__SPACE_MARK)) {
        normalizer            = AG__NORMALIZE_PREPEND;
        tokenizer->adds_space = true;
    } else if (is(type, "Replace") && is(text_of(ag__json_get(step, "pattern"), "String"), " ") &&
               is(text_of(step, "content"), AG__SPACE_MARK)) {
        normalizer = AG__NORMALIZE_REPLACE;
    } else if (!is(type, "NFC")) {
        return UNSUPPORTED(
            "this \"%s\" is not supported: only NFC, and Prepend and Replace of the space mark", type);
    }
    tokenizer->normalizers[tokenizer->n_normalizers++] = normalizer;
    return AG_OK;
}

bool ag__normalizes_spaces(const ag_tokenizer *tokenizer) {
    for (size_t i = 0; i < tokenizer->n_normalizers; i++)
        if (tokenizer->normalizers[i] == AG__NORMALIZE_REPLACE) return true;
    return false;
}

ag_status ag__tokenizer_add_pattern(ag_tokenizer *tokenizer, const char *regex, ag__pattern how) {
    if (tokenizer->n_patterns == AG__MAX_STEPS) return UNSUPPORTED("more than %d steps", AG__MAX_STEPS);
    AG__TRY(ag__pattern_compile(ag__span_of(regex), &how));
    tokenizer->patterns[tokenizer->n_patterns++] = how;
    return AG_OK;
}

/* Adds a pattern of the file's own, and notes where it lets a long text be cut. Patterns of digits, which
 * often come first, look at nothing around them and so forbid no cut. */
static ag_status add_split(ag_tokenizer *tokenizer, const char *regex, ag__pattern how) {
    bool isolates = how.behavior == AG__SPLIT_ISOLATED;
    bool is_usual = ag__pattern_ends_words_at_letters(regex) &&
                    (isolates || (how.behavior == AG__SPLIT_REMOVED && how.is_inverted));
    bool is_digits = isolates && (is(regex, "\\p{N}") || is(regex, "\\p{N}+") || is(regex, "\\p{N}{1,3}"));
    if (is_usual && !tokenizer->has_unknown_pattern && !ag__normalizes_spaces(tokenizer))
        tokenizer->cuts_at_spaces = tokenizer->cuts_at_line_ends = true;
    tokenizer->has_unknown_pattern |= !is_usual && !is_digits;
    ag_status status = ag__tokenizer_add_pattern(tokenizer, regex, how);
    return status == AG_ERR_UNSUPPORTED
               ? AG__CONTEXT(status, "the Split pattern \"%.400s\" is not supported", regex)
               : status;
}

static ag_status read_split(ag_tokenizer *tokenizer, const cJSON *step) {
    static const char *const behaviors[] = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                            "Contiguous"};
    const cJSON             *pattern     = ag__json_get(step, "pattern");
    const char              *regex = text_of(pattern, "Regex"), *literal = text_of(pattern, "String"),
               *behavior = text_of(step, "behavior");
    ag__pattern how      = {0};
    size_t      index    = 0;
    AG__TRY(ag__json_bool(step, "invert", &how.is_inverted));
    while (index < AG__COUNT(behaviors) && !is(behavior, behaviors[index]))
        index++;
    if (index == AG__COUNT(behaviors))
        return UNSUPPORTED("a Split with the behavior \"%s\" is not supported", behavior);
    how.behavior = (ag__split_behavior)index;
    if (*regex) return add_split(tokenizer, regex, how);
    if (!*literal) return AG__FAIL(AG_ERR_FILE, "a Split has no pattern");
    /* Gemma splits at spaces, of which its normalizer has left none. */
    if (is(literal, " ") && ag__normalizes_spaces(tokenizer) && !how.is_inverted) return AG_OK;
    ag__string quoted = {0};
    ag__regex_quote(ag__span_of(literal), &quoted);
    ag_status status = quoted.failed ? AG__NO_MEMORY() : add_split(tokenizer, quoted.data, how);
    free(quoted.data);
    return status;
}

static ag_status read_byte_level(ag_tokenizer *tokenizer, const cJSON *step) {
    bool adds_space = true, splits = true;
    AG__TRY(ag__json_bool(step, "add_prefix_space", &adds_space));
    AG__TRY(ag__json_bool(step, "use_regex", &splits));
    if (adds_space && tokenizer->n_patterns > 0)
        return UNSUPPORTED("ByteLevel with add_prefix_space is not supported after another step");
    tokenizer->bpe.is_byte_level = true;
    tokenizer->leading_space     = adds_space ? AG__SPACE_ALWAYS : AG__SPACE_NEVER;
    return splits ? add_split(tokenizer, AG__GPT2_PATTERN, (ag__pattern){0}) : AG_OK;
}

static ag_status read_metaspace(ag_tokenizer *tokenizer, const cJSON *step) {
    static const char *const schemes[]  = {"never", "first", "always"}; /* as ag__leading_space */
    const char              *scheme     = "always";
    bool                     adds_space = true, splits = true;
    AG__TRY(ag__json_string(step, "prepend_scheme", &scheme));
    AG__TRY(ag__json_bool(step, "add_prefix_space", &adds_space));
    AG__TRY(ag__json_bool(step, "split", &splits));
    if (tokenizer->n_patterns > 0) return UNSUPPORTED("Metaspace is not supported after another step");
    if (!is(text_of(step, "replacement"), AG__SPACE_MARK))
        return UNSUPPORTED("Metaspace is supported only with the replacement U+2581");
    tokenizer->marks_spaces = true;
    for (size_t i = 0; i < AG__COUNT(schemes); i++) {
        if (!is(scheme, schemes[i])) continue;
        tokenizer->leading_space = adds_space ? (ag__leading_space)i : AG__SPACE_NEVER;
        tokenizer->adds_space |= tokenizer->leading_space != AG__SPACE_NEVER;
        tokenizer->cuts_at_spaces = splits;
        return splits ? ag__tokenizer_add_pattern(tokenizer, AG__SPACE_MARK,
                                                  (ag__pattern){.behavior = AG__SPLIT_MERGED_WITH_NEXT})
                      : AG_OK;
    }
    return UNSUPPORTED("the prepend_scheme \"%s\" is not supported", scheme);
}

static ag_status read_pre_tokenizer(ag_tokenizer *tokenizer, const char *type, const cJSON *step) {
    if (tokenizer->bpe.is_byte_level || tokenizer->marks_spaces)
        return UNSUPPORTED("\"%s\" is not supported after ByteLevel or Metaspace", type);
    if (is(type, "Split")) return read_split(tokenizer, step);
    if (is(type, "ByteLevel")) return read_byte_level(tokenizer, step);
    if (is(type, "Metaspace")) return read_metaspace(tokenizer, step);
    if (!is(type, "Digits"))
        return UNSUPPORTED("\"%s\" is not supported: only ByteLevel, Split, Digits and Metaspace", type);
    bool one_by_one = false;
    AG__TRY(ag__json_bool(step, "individual_digits", &one_by_one));
    return ag__tokenizer_add_pattern(tokenizer, one_by_one ? DIGIT : DIGIT "+", (ag__pattern){0});
}

/* Decoding undoes the encoding, and these are the steps that say so. */
static ag_status check_decoder(ag_tokenizer *tokenizer, const char *type, const cJSON *step) {
    bool restores_spaces = is(type, "Replace") && is(text_of(step, "content"), " ") &&
                           is(text_of(ag__json_get(step, "pattern"), "String"), AG__SPACE_MARK);
    bool fits = tokenizer->bpe.is_byte_level
                    ? is(type, "ByteLevel")
                    : restores_spaces || is(type, "Metaspace") || is(type, "ByteFallback") ||
                          is(type, "Fuse") || is(type, "Strip");
    return fits ? AG_OK : UNSUPPORTED("\"%s\" is not supported with this pre_tokenizer", type);
}

ag_status ag__tokenizer_read_steps(ag_tokenizer *tokenizer, const cJSON *root) {
    AG__TRY(read_section(tokenizer, root, "normalizer", "normalizers", read_normalizer));
    AG__TRY(read_section(tokenizer, root, "pre_tokenizer", "pretokenizers", read_pre_tokenizer));
    return read_section(tokenizer, root, "decoder", "decoders", check_decoder);
}

static ag_status read_special_ids(const ag_tokenizer *tokenizer, const cJSON *step, const char *name,
                                  ag__ids *ids) {
    const cJSON *list = ag__json_get(ag__json_get(ag__json_get(step, "special_tokens"), name), "ids"), *item;
    if (!cJSON_IsArray(list)) return AG__FAIL(AG_ERR_FILE, "the special token \"%s\" has no ids", name);
    cJSON_ArrayForEach (item, list) {
        size_t id;
        if (!ag__json_as_size(item, &id) || id >= tokenizer->vocab_size || ids->count == AG__MAX_STEPS)
            return AG__FAIL(AG_ERR_FILE, "the special token \"%s\" has too many ids, or one that is no token",
                            name);
        AG__TRY(ag__ids_append(ids, &(int32_t){(int32_t)id}, 1));
    }
    return AG_OK;
}

static ag_status read_post_processor(ag_tokenizer *tokenizer, const char *type, const cJSON *step) {
    if (is(type, "ByteLevel")) return AG_OK; /* it only moves offsets */
    if (!is(type, "TemplateProcessing") || tokenizer->before.count || tokenizer->after.count)
        return UNSUPPORTED("\"%s\" is not supported: only ByteLevel and one TemplateProcessing", type);
    const cJSON *single  = ag__json_get(step, "single"), *piece;
    size_t       n_texts = 0;
    cJSON_ArrayForEach (piece, single) {
        if (ag__json_get(piece, "Sequence"))
            n_texts++;
        else
            AG__TRY(read_special_ids(tokenizer, step, text_of(ag__json_get(piece, "SpecialToken"), "id"),
                                     n_texts ? &tokenizer->after : &tokenizer->before));
    }
    return n_texts == 1 ? AG_OK : UNSUPPORTED("the \"single\" template must hold the text once");
}

ag_status ag__tokenizer_read_post_processor(ag_tokenizer *tokenizer, const cJSON *root) {
    return read_section(tokenizer, root, "post_processor", "processors", read_post_processor);
}
