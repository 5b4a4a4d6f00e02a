/* The frequencies that each type of RoPE scaling gives. */
#include "model/config.h"

#include <math.h>

/* Llama 3.1 slows the long waves by `factor`, leaves the short ones, and blends those between. */
static double llama3_frequency(const ag__rope *rope, double frequency) {
    double turns = rope->original_positions * frequency / (2 * M_PI);
    double blend = (turns - rope->low_freq_factor) / (rope->high_freq_factor - rope->low_freq_factor);
    blend        = fmin(fmax(blend, 0), 1);
    return (1 - blend) * frequency / rope->factor + blend * frequency;
}

/* The pair that turns that many times in the original context. */
static double pair_with_turns(const ag__rope *rope, size_t rotary_dim, double turns) {
    return (double)rotary_dim * log(rope->original_positions / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

/* YaRN (Peng et al., 2023) blends likewise, but evenly over the pairs' numbers. */
static double yarn_frequency(const ag__rope *rope, size_t rotary_dim, size_t pair, double frequency) {
    double first  = pair_with_turns(rope, rotary_dim, rope->beta_fast);
    double last   = pair_with_turns(rope, rotary_dim, rope->beta_slow);
    first         = fmax(rope->truncates ? floor(first) : first, 0);
    last          = fmin(rope->truncates ? ceil(last) : last, (double)rotary_dim - 1);
    double slowed = fmin(fmax(((double)pair - first) / (last == first ? 0.001 : last - first), 0), 1);
    return slowed * frequency / rope->factor + (1 - slowed) * frequency;
}

/* LongRoPE (Ding et al., 2024) has a factor for each pair. */
static ag_status check_factors(const cJSON *list, const char *key, size_t n_pairs) {
    bool         is_sound = cJSON_IsArray(list) && (size_t)cJSON_GetArraySize(list) == n_pairs;
    const cJSON *item;
    cJSON_ArrayForEach (item, list) {
        is_sound = is_sound && cJSON_IsNumber(item) && item->valuedouble >= 1e-6 && item->valuedouble <= 1e30;
    }
    if (is_sound) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" must be a list of %zu positive numbers, one for each rotated pair",
                    key, n_pairs);
}

static ag__rope_row row_for(const ag__rope *rope, size_t rotary_dim, size_t pair) {
    double       frequency = ag__rope_frequency(rope->theta, pair, rotary_dim);
    ag__rope_row row       = {.scale = (float)rope->attention_factor};
    if (rope->type == AG__ROPE_LINEAR) frequency /= rope->factor;
    if (rope->type == AG__ROPE_LLAMA3) frequency = llama3_frequency(rope, frequency);
    if (rope->type == AG__ROPE_YARN) frequency = yarn_frequency(rope, rotary_dim, pair, frequency);
    if (rope->type == AG__ROPE_LONGROPE) {
        row.switch_length = (uint32_t)rope->original_positions;
        row.long_frequency =
            (float)(frequency / cJSON_GetArrayItem(rope->long_factors, (int)pair)->valuedouble);
        frequency /= cJSON_GetArrayItem(rope->short_factors, (int)pair)->valuedouble;
    }
    row.frequency = (float)frequency;
    return row;
}

ag_status ag__rope_make_table(ag__rope *rope, size_t head_dim, ag__arena *arena) {
    if (rope->rotated_fraction > 1)
        return AG__FAIL(AG_ERR_FILE, "\"partial_rotary_factor\" must be at most 1, not %g",
                        rope->rotated_fraction);
    size_t rotary_dim = (size_t)((double)head_dim * rope->rotated_fraction), n_pairs = rotary_dim / 2;
    if (rotary_dim % 2 || rotary_dim == 0)
        return AG__FAIL(
            AG_ERR_FILE,
            "\"head_dim\" is %zu, and RoPE would rotate %zu channels, but needs an even number above 0",
            head_dim, rotary_dim);
    if (rope->type == AG__ROPE_LONGROPE) {
        AG__TRY(check_factors(rope->short_factors, "short_factor", n_pairs));
        AG__TRY(check_factors(rope->long_factors, "long_factor", n_pairs));
    }
    ag__rope_row *rows = ag__arena_alloc(arena, n_pairs, sizeof *rows);
    if (!rows) return AG__NO_MEMORY();
    for (size_t pair = 0; pair < n_pairs; pair++)
        rows[pair] = row_for(rope, rotary_dim, pair);
    rope->table = (ag__rope_table){rows, n_pairs, head_dim, rope->theta};
    return AG_OK;
}
