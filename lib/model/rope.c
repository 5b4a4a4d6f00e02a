/* RoPE's settings in a config. transformers 4 has "rope_theta" and "rope_scaling", and transformers 5 has
 * "rope_parameters". A family that lists SLIDING_THETA has separate settings for its sliding-window layers.
 */
#include "model/config.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

#define SLIDING_THETA "rope_local_base_freq"
#define ORIGINAL_POSITIONS "original_max_position_embeddings"
#define ROTATED_FRACTION "partial_rotary_factor"

static const char *const type_names[]  = {[AG__ROPE_DEFAULT]  = "default",
                                          [AG__ROPE_LINEAR]   = "linear",
                                          [AG__ROPE_LLAMA3]   = "llama3",
                                          [AG__ROPE_YARN]     = "yarn",
                                          [AG__ROPE_LONGROPE] = "longrope"};
static const char *const layer_types[] = {"full_attention", "sliding_attention"};

/* ---- Reading ---- */

/* Required where *value starts at 0. */
static ag_status read_positive(const cJSON *object, const char *key, double *value) {
    if (*value == 0 && !ag__json_get(object, key)) return AG__FAIL(AG_ERR_FILE, "\"%s\" is missing", key);
    AG__TRY(ag__json_number(object, key, value));
    if (*value >= 1e-6 && *value <= 1e30) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" must be from 1e-6 to 1e30, not %g", key, *value);
}

static ag_status read_type(const cJSON *parameters, ag__rope_type *type) {
    const char *name = NULL;
    AG__TRY(ag__json_string(parameters, "type", &name));
    AG__TRY(ag__json_string(parameters, "rope_type", &name));
    if (!name && ag__json_get(parameters, "factor"))
        return AG__FAIL(AG_ERR_FILE, "it has a \"factor\", but \"rope_type\" is missing");
    /* The first configs with LongRoPE called it "su" or "yarn". */
    if (name && ag__json_get(parameters, "long_factor") &&
        (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        name = "longrope";
    for (size_t i = 0; i < AG__COUNT(type_names); i++) {
        *type = (ag__rope_type)i;
        if (!name || strcmp(name, type_names[i]) == 0) return AG_OK;
    }
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "the RoPE type \"%.200s\" is not supported; the choices are default, linear, llama3, "
                    "yarn and longrope",
                    name);
}

static ag_status read_llama3(ag__rope *rope) {
    AG__TRY(read_positive(rope->given, "low_freq_factor", &rope->low_freq_factor));
    AG__TRY(read_positive(rope->given, "high_freq_factor", &rope->high_freq_factor));
    if (rope->high_freq_factor > rope->low_freq_factor) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"high_freq_factor\" must be above \"low_freq_factor\"");
}

static double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * log(factor);
}

static ag_status read_yarn(ag__rope *rope) {
    double mscale = 0, mscale_all_dim = 0;
    rope->beta_fast = 32;
    rope->beta_slow = 1;
    rope->truncates = true;
    AG__TRY(read_positive(rope->given, "beta_fast", &rope->beta_fast));
    AG__TRY(read_positive(rope->given, "beta_slow", &rope->beta_slow));
    AG__TRY(ag__json_bool(rope->given, "truncate", &rope->truncates));
    AG__TRY(ag__json_number(rope->given, "mscale", &mscale));
    AG__TRY(ag__json_number(rope->given, "mscale_all_dim", &mscale_all_dim));
    rope->attention_factor =
        mscale != 0 && mscale_all_dim != 0
            ? yarn_magnitude(rope->factor, mscale) / yarn_magnitude(rope->factor, mscale_all_dim)
            : yarn_magnitude(rope->factor, 1);
    return read_positive(rope->given, "attention_factor", &rope->attention_factor);
}

static ag_status read_longrope(ag__rope *rope) {
    rope->short_factors = ag__json_get(rope->given, "short_factor");
    rope->long_factors  = ag__json_get(rope->given, "long_factor");
    if (rope->original_positions < 2 || rope->original_positions > INT32_MAX)
        return AG__FAIL(AG_ERR_FILE, "\"" ORIGINAL_POSITIONS "\" must be from 2 to %d", INT32_MAX);
    if (rope->factor > 1)
        rope->attention_factor = sqrt(1 + log(rope->factor) / log(rope->original_positions));
    return read_positive(rope->given, "attention_factor", &rope->attention_factor);
}

static ag_status read_scaling(const cJSON *settings, ag__rope *rope) {
    if (rope->type == AG__ROPE_LINEAR || rope->type == AG__ROPE_LLAMA3)
        AG__TRY(read_positive(rope->given, "factor", &rope->factor));
    if (rope->type == AG__ROPE_LLAMA3) AG__TRY(read_llama3(rope));
    if (rope->type == AG__ROPE_DEFAULT || rope->type == AG__ROPE_LINEAR) return AG_OK;

    /* As in transformers, the key at the top of the config overrides the one beside the type. */
    double max_positions = 0;
    AG__TRY(ag__json_number(settings, "max_position_embeddings", &max_positions));
    rope->original_positions = max_positions;
    AG__TRY(read_positive(ag__json_get(settings, ORIGINAL_POSITIONS) ? settings : rope->given,
                          ORIGINAL_POSITIONS, &rope->original_positions));
    if (rope->type == AG__ROPE_LLAMA3) return AG_OK;
    rope->factor = max_positions / rope->original_positions;
    AG__TRY(read_positive(rope->given, "factor", &rope->factor));
    return rope->type == AG__ROPE_YARN ? read_yarn(rope) : read_longrope(rope);
}

static ag_status read_parameters(const ag__config *config, ag__rope *rope) {
    if (!cJSON_IsObject(rope->given))
        return AG__FAIL(AG_ERR_FILE, "must be an object, not %s", ag__json_kind(rope->given));
    const cJSON *item;
    cJSON_ArrayForEach (item, rope->given) {
        if (cJSON_IsObject(item))
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "settings for each kind of layer (\"%.200s\") are not supported in a %s model",
                            item->string, config->family.model_type);
    }
    const char *typed = ag__config_misspelling(config, rope->given, "rope_theta");
    if (typed) return AG__FAIL(AG_ERR_FILE, "unknown key \"%s\"; did you mean \"rope_theta\"?", typed);
    AG__TRY(read_type(rope->given, &rope->type));
    AG__TRY(read_positive(rope->given, ROTATED_FRACTION, &rope->rotated_fraction));
    AG__TRY(read_positive(rope->given, "rope_theta", &rope->theta));
    return read_scaling(config->settings, rope);
}

/* `newer` is this kind of layer's part of "rope_parameters", and may be NULL. */
static ag_status read_one(ag__config *config, const ag__config_reading *reading, bool is_sliding,
                          const cJSON *newer) {
    const char  *theta_key = is_sliding ? SLIDING_THETA : "rope_theta";
    const cJSON *older     = is_sliding ? NULL : ag__json_get(config->settings, "rope_scaling");
    ag__rope    *rope      = &config->rope[is_sliding];
    *rope                  = (ag__rope){.theta = 10000, .rotated_fraction = 1, .attention_factor = 1};
    rope->given = older && (older->child || !cJSON_IsObject(older)) ? older : newer; /* as in transformers */
    AG__TRY(read_positive(config->settings, ROTATED_FRACTION, &rope->rotated_fraction));
    AG__TRY(read_positive(config->settings, theta_key, &rope->theta));
    if (config->has_sliding_rope) AG__TRY(read_positive(newer, "rope_theta", &rope->theta));
    ag_status status = rope->given ? read_parameters(config, rope) : AG_OK;
    if (status != AG_OK) return AG__CONTEXT(status, "\"%s\"", rope->given->string);
    if (rope->rotated_fraction != 1 && !ag__config_family_has(config, ROTATED_FRACTION))
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "a \"" ROTATED_FRACTION "\" other than 1 is not supported in a %s model",
                        config->family.model_type);

    /* The factor may come from "max_position_embeddings", which a checkpoint does not compare. */
    if (rope->type == AG__ROPE_YARN || rope->type == AG__ROPE_LONGROPE)
        AG__TRY(ag__json_set(config->settings, is_sliding ? "rope_sliding_factor" : "rope_factor",
                             cJSON_CreateNumber(rope->factor)));

    const cJSON *thetas[] = {ag__json_get(config->source, theta_key), ag__json_get(newer, "rope_theta")};
    for (size_t i = 0; i < AG__COUNT(thetas); i++)
        if (thetas[i] && thetas[i]->valuedouble != rope->theta)
            ag__notice(reading->log, "%s: its two RoPE spellings disagree; like transformers, using base %g",
                       reading->name, rope->theta);
    return ag__rope_make_table(rope, config->head_dim, &config->arena);
}

ag_status ag__rope_read(ag__config *config, const ag__config_reading *reading) {
    const cJSON *newer       = ag__json_get(config->settings, "rope_parameters"), *item;
    bool         interleaved = false;
    AG__TRY(ag__json_bool(config->settings, "rope_interleaved", &interleaved));
    if (interleaved) return AG__FAIL(AG_ERR_UNSUPPORTED, "\"rope_interleaved\" is not supported");
    config->has_sliding_rope = ag__config_family_has(config, SLIDING_THETA);
    if (!config->has_sliding_rope) return read_one(config, reading, false, newer);

    bool is_by_layer = !newer || cJSON_IsObject(newer);
    cJSON_ArrayForEach (item, newer) {
        is_by_layer = is_by_layer && (strcmp(item->string, layer_types[0]) == 0 ||
                                      strcmp(item->string, layer_types[1]) == 0);
    }
    if (!is_by_layer)
        return AG__FAIL(AG_ERR_FILE, "\"rope_parameters\" of a %s model must have the members %s and %s",
                        config->family.model_type, layer_types[0], layer_types[1]);
    AG__TRY(read_one(config, reading, false, ag__json_get(newer, layer_types[0])));
    return read_one(config, reading, true, ag__json_get(newer, layer_types[1]));
}

/* ---- Writing ---- */

/* The object that was given, with the type's name in its usual place and with real numbers written as such.
 */
static ag_status write_parameters(const ag__rope *rope, cJSON *parent, const char *key, bool is_newer) {
    static const char *const floats[] = {"factor",           "low_freq_factor", "high_freq_factor",
                                         "attention_factor", "beta_fast",       "beta_slow"};
    cJSON                   *object = rope->given ? cJSON_Duplicate(rope->given, true) : cJSON_CreateObject();
    AG__TRY(ag__json_set(parent, key, object));
    static const char *const rewritten[] = {"type", "rope_type", "rope_theta", ROTATED_FRACTION};
    for (size_t i = 0; i < AG__COUNT(rewritten); i++)
        cJSON_DeleteItemFromObjectCaseSensitive(object, rewritten[i]);
    for (size_t i = 0; i < AG__COUNT(floats); i++)
        if (cJSON_IsNumber(ag__json_get(object, floats[i])))
            AG__TRY(ag__json_set(object, floats[i],
                                 ag__json_float(ag__json_get(object, floats[i])->valuedouble)));

    /* For LongRoPE, transformers 4 accepts only "type", and the original length at the top of the config. */
    bool is_old_longrope = !is_newer && rope->type == AG__ROPE_LONGROPE;
    AG__TRY(ag__json_set(object, is_old_longrope ? "type" : "rope_type",
                         cJSON_CreateString(type_names[rope->type])));
    if (is_old_longrope) cJSON_DeleteItemFromObjectCaseSensitive(object, ORIGINAL_POSITIONS);
    if (rope->original_positions != 0)
        AG__TRY(ag__json_set(is_old_longrope ? parent : object, ORIGINAL_POSITIONS,
                             cJSON_CreateNumber(rope->original_positions)));
    if (!is_newer) return AG_OK;
    if (rope->rotated_fraction != 1)
        AG__TRY(ag__json_set(object, ROTATED_FRACTION, ag__json_float(rope->rotated_fraction)));
    return ag__json_set(object, "rope_theta", ag__json_float(rope->theta));
}

ag_status ag__rope_write(const ag__config *config, cJSON *json) {
    const ag__rope *rope = config->rope;
    AG__TRY(ag__json_set(json, "rope_theta", ag__json_float(rope->theta)));
    if (rope->rotated_fraction != 1 || ag__json_get(json, ROTATED_FRACTION))
        AG__TRY(ag__json_set(json, ROTATED_FRACTION, ag__json_float(rope->rotated_fraction)));
    AG__TRY(rope->type == AG__ROPE_DEFAULT ? ag__json_set(json, "rope_scaling", cJSON_CreateNull())
                                           : write_parameters(rope, json, "rope_scaling", false));
    if (!config->has_sliding_rope) return write_parameters(rope, json, "rope_parameters", true);

    cJSON *by_layer = cJSON_CreateObject();
    AG__TRY(ag__json_set(json, "rope_parameters", by_layer));
    for (size_t i = 0; i < AG__COUNT(layer_types); i++)
        AG__TRY(write_parameters(&rope[i], by_layer, layer_types[i], true));
    return ag__json_set(json, SLIDING_THETA, ag__json_float(rope[1].theta));
}
