/* RoPE's settings in a GGUF file. Linear scaling and YaRN are metadata. Llama 3's scaling and LongRoPE are
 * tensors of the number that each pair's plain frequency is divided by. */
#include "model/gguf_config.h"

#include <math.h>

#define ORIGINAL_POSITIONS "original_max_position_embeddings"

enum { MOST_PAIRS = 2048 };

typedef struct rope_reading {
    const ag__gguf_reading *r;
    cJSON                  *scaling; /* the config's "rope_scaling" */
    double                  theta, rotary_dim, factor, attention_factor, original_positions;
} rope_reading;

static ag_status set(const rope_reading *rope, const char *key, double value) {
    return ag__json_set(rope->scaling, key, cJSON_CreateNumber(value));
}

/* A family that has the original length at the top of its config has a default there, which would win. */
static ag_status start_scaling(rope_reading *rope, const char *type, double factor,
                               double original_positions) {
    cJSON *config = rope->r->config;
    rope->scaling = cJSON_CreateObject();
    AG__TRY(ag__json_set(config, "rope_scaling", rope->scaling));
    AG__TRY(ag__json_set(rope->scaling, "rope_type", cJSON_CreateString(type)));
    AG__TRY(set(rope, "factor", factor));
    if (original_positions == 0) return AG_OK;
    if (ag__json_get(rope->r->keys, ORIGINAL_POSITIONS))
        AG__TRY(ag__json_set(config, ORIGINAL_POSITIONS, cJSON_CreateNumber(original_positions)));
    return set(rope, ORIGINAL_POSITIONS, original_positions);
}

/* ---- Factors ---- */

/* They have the form of an array in the metadata. */
static ag_status find_factors(const rope_reading *rope, const char *name, ag__gguf_value *factors) {
    const ag__gguf_tensor *tensor = ag__gguf_find_tensor(rope->r->file, name);
    if (!tensor) return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" is missing", name);
    if (tensor->type != ag__gguf_type_of(AG__F32) || tensor->rank != 1 || tensor->shape[0] > MOST_PAIRS ||
        2 * (double)tensor->shape[0] != rope->rotary_dim)
        return AG__FAIL(AG_ERR_FILE, "tensor \"%s\" must have an F32 factor for each rotated pair", name);
    *factors = (ag__gguf_value){name, AG__GGUF_F32, true, tensor->shape[0], tensor->data};
    return AG_OK;
}

static ag_status set_factors(const rope_reading *rope, const char *key, const char *tensor_name) {
    ag__gguf_value factors;
    AG__TRY(find_factors(rope, tensor_name, &factors));
    cJSON *list = cJSON_CreateArray();
    AG__TRY(ag__json_set(rope->scaling, key, list));
    for (size_t pair = 0; pair < factors.count; pair++)
        if (!cJSON_AddItemToArray(list, cJSON_CreateNumber(ag__gguf_item(&factors, pair))))
            return AG__NO_MEMORY();
    return AG_OK;
}

static ag_status read_longrope(rope_reading *rope, const char *short_name, const char *long_name) {
    AG__TRY(start_scaling(rope, "longrope", rope->r->context_length / rope->original_positions,
                          rope->original_positions));
    AG__TRY(set(rope, "attention_factor", rope->attention_factor));
    AG__TRY(set_factors(rope, "short_factor", short_name));
    return set_factors(rope, "long_factor", long_name);
}

/* The file does not keep the settings that the factors came from, so those of the published models are tried.
 * Any other factors are exactly a LongRoPE whose two lists are the same. */
static ag_status read_fixed_factors(rope_reading *rope) {
    ag__gguf_value factors;
    AG__TRY(find_factors(rope, AG__GGUF_ROPE_FACTORS, &factors));
    ag__arena arena     = {0};
    ag__rope  published = {AG__ROPE_LLAMA3,
                           .theta              = rope->theta,
                           .factor             = round(ag__gguf_item(&factors, factors.count - 1)),
                           .rotated_fraction   = 1,
                           .original_positions = 8192,
                           .low_freq_factor    = 1,
                           .high_freq_factor   = 4};
    bool      fits      = published.factor >= 1 && published.factor <= INT32_MAX && rope->theta >= 1 &&
                rope->theta <= 1e30 && rope->attention_factor == 1;
    ag_status status = fits ? ag__rope_make_table(&published, 2 * factors.count, &arena) : AG_OK;
    for (size_t pair = 0; status == AG_OK && fits && pair < factors.count; pair++) {
        double plain = ag__rope_frequency(rope->theta, pair, 2 * factors.count);
        fits = fabs(published.table.rows[pair].frequency * ag__gguf_item(&factors, pair) / plain - 1) < 1e-5;
    }
    ag__arena_free(&arena);
    AG__TRY(status);
    rope->original_positions = rope->r->context_length;
    if (!fits) return read_longrope(rope, AG__GGUF_ROPE_FACTORS, AG__GGUF_ROPE_FACTORS);
    AG__TRY(start_scaling(rope, "llama3", published.factor, published.original_positions));
    AG__TRY(set(rope, "low_freq_factor", published.low_freq_factor));
    return set(rope, "high_freq_factor", published.high_freq_factor);
}

/* ---- Metadata ---- */

static ag_status read_yarn(rope_reading *rope) {
    double magnitude = rope->factor > 1 ? 1 + 0.1 * log(rope->factor) : 1;
    double beta_fast = 32, beta_slow = 1, truncates = 1;
    AG__TRY(ag__gguf_read_number(rope->r, "rope.scaling.yarn_attn_factor", &magnitude));
    AG__TRY(ag__gguf_read_number(rope->r, "rope.scaling.yarn_beta_fast", &beta_fast));
    AG__TRY(ag__gguf_read_number(rope->r, "rope.scaling.yarn_beta_slow", &beta_slow));
    AG__TRY(ag__gguf_read_number(rope->r, "rope.scaling.yarn_truncate", &truncates));
    AG__TRY(start_scaling(rope, "yarn", rope->factor, rope->original_positions));
    AG__TRY(set(rope, "attention_factor", magnitude * rope->attention_factor));
    AG__TRY(set(rope, "beta_fast", beta_fast));
    AG__TRY(set(rope, "beta_slow", beta_slow));
    return truncates != 0 ? AG_OK : ag__json_set(rope->scaling, "truncate", cJSON_CreateFalse());
}

static ag_status read_scaling(rope_reading *rope) {
    const ag__gguf_reading *r    = rope->r;
    const char             *type = "linear";
    AG__TRY(ag__gguf_string(r->file, r->layout.architecture, "rope.scaling.type", &type));
    bool is_yarn = strcmp(type, "yarn") == 0, is_linear = strcmp(type, "linear") == 0;
    bool is_scaled = (is_yarn || is_linear) && rope->factor != 0 && rope->factor != 1;
    bool has_lists = ag__gguf_find_tensor(r->file, AG__GGUF_ROPE_LONG_FACTORS) ||
                     ag__gguf_find_tensor(r->file, AG__GGUF_ROPE_SHORT_FACTORS) ||
                     strcmp(type, "longrope") == 0;
    bool has_list = ag__gguf_find_tensor(r->file, AG__GGUF_ROPE_FACTORS);
    if (!is_yarn && !is_linear && !has_lists && strcmp(type, "none") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the RoPE scaling \"%.200s\" is not supported", type);
    if (is_scaled + has_lists + has_list > 1)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "two kinds of RoPE scaling at once are not supported");
    if (has_lists) return read_longrope(rope, AG__GGUF_ROPE_SHORT_FACTORS, AG__GGUF_ROPE_LONG_FACTORS);
    if (has_list) return read_fixed_factors(rope);
    if (is_yarn && rope->factor != 0) return read_yarn(rope);
    if (rope->attention_factor != 1)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"rope.scaling.attn_factor\" needs YaRN or LongRoPE");
    return is_scaled ? start_scaling(rope, "linear", rope->factor, 0) : AG_OK;
}

ag_status ag__gguf_read_rope(const ag__gguf_reading *r) {
    rope_reading rope = {r, .theta = 10000, .rotary_dim = r->head_dim, .attention_factor = 1,
                         .original_positions = r->context_length};
    AG__TRY(ag__gguf_read_number(r, "rope.freq_base", &rope.theta));
    AG__TRY(ag__gguf_read_number(r, "rope.dimension_count", &rope.rotary_dim));
    AG__TRY(ag__gguf_read_number(r, "rope.scale_linear", &rope.factor)); /* the older name */
    AG__TRY(ag__gguf_read_number(r, "rope.scaling.factor", &rope.factor));
    AG__TRY(ag__gguf_read_number(r, "rope.scaling.attn_factor", &rope.attention_factor));
    AG__TRY(ag__gguf_read_number(r, "rope.scaling.original_context_length", &rope.original_positions));
    if (rope.rotary_dim < 2 || r->head_dim < 2 || rope.original_positions < 1)
        return AG__FAIL(AG_ERR_FILE, "RoPE needs two channels of a head, and a context length");
    AG__TRY(ag__json_set(r->config, "rope_theta", cJSON_CreateNumber(rope.theta)));

    /* The count of channels is the fraction times head_dim, rounded down. */
    double fraction = rope.rotary_dim / r->head_dim;
    if (fraction * r->head_dim < rope.rotary_dim) fraction = nextafter(fraction, 1);
    if (fraction != 1)
        AG__TRY(ag__json_set(r->config, "partial_rotary_factor", cJSON_CreateNumber(fraction)));
    return read_scaling(&rope);
}
