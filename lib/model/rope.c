/* Rotary position settings: their two spellings in a config, and the frequencies that they give. */
#include "model/config.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

static const char *const type_names[] = {
    [AG__ROPE_DEFAULT] = "default", [AG__ROPE_LINEAR] = "linear", [AG__ROPE_LLAMA3] = "llama3"};

/* Required where *value starts at 0. */
static ag_status read_positive(const cJSON *object, const char *key, double *value) {
    if (*value == 0 && !ag__json_get(object, key)) return AG__FAIL(AG_ERR_FILE, "\"%s\" is missing", key);
    AG__TRY(ag__json_number(object, key, value));
    if (*value >= 1e-6 && *value <= 1e30) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"%s\" must be from 1e-6 to 1e30, not %g", key, *value);
}

static ag_status refuse_partial(const cJSON *object) {
    double share = 1;
    AG__TRY(ag__json_number(object, "partial_rotary_factor", &share));
    if (share == 1) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "a \"partial_rotary_factor\" other than 1 is not supported");
}

static ag_status read_type(const cJSON *parameters, ag__rope_type *type) {
    const char *name = NULL;
    AG__TRY(ag__json_string(parameters, "type", &name));
    AG__TRY(ag__json_string(parameters, "rope_type", &name));
    if (!name && ag__json_get(parameters, "factor"))
        return AG__FAIL(AG_ERR_FILE, "it has a \"factor\", but \"rope_type\" is missing");
    for (size_t i = 0; i < AG__COUNT(type_names); i++) {
        *type = (ag__rope_type)i;
        if (!name || strcmp(name, type_names[i]) == 0) return AG_OK;
    }
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "the RoPE type \"%.200s\" is not supported; the choices are default, linear and llama3",
                    name);
}

static ag_status read_parameters(const cJSON *parameters, ag__rope *rope) {
    if (!cJSON_IsObject(parameters))
        return AG__FAIL(AG_ERR_FILE, "must be an object, not %s", ag__json_kind(parameters));
    const cJSON *item;
    cJSON_ArrayForEach (item, parameters) {
        if (cJSON_IsObject(item))
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "settings for each kind of layer (\"%.200s\") are not supported", item->string);
    }
    const char *typed = ag__config_misspelling(parameters, "rope_theta");
    if (typed) return AG__FAIL(AG_ERR_FILE, "unknown key \"%s\"; did you mean \"rope_theta\"?", typed);
    AG__TRY(read_type(parameters, &rope->type));
    AG__TRY(refuse_partial(parameters));
    AG__TRY(read_positive(parameters, "rope_theta", &rope->theta));
    if (rope->type != AG__ROPE_DEFAULT) AG__TRY(read_positive(parameters, "factor", &rope->factor));
    if (rope->type != AG__ROPE_LLAMA3) return AG_OK;
    AG__TRY(read_positive(parameters, "low_freq_factor", &rope->low_freq_factor));
    AG__TRY(read_positive(parameters, "high_freq_factor", &rope->high_freq_factor));
    if (rope->high_freq_factor <= rope->low_freq_factor)
        return AG__FAIL(AG_ERR_FILE, "\"high_freq_factor\" must be above \"low_freq_factor\"");
    return read_positive(parameters, "original_max_position_embeddings", &rope->original_positions);
}

ag_status ag__rope_read(const cJSON *source, const ag__config_reading *reading, ag__rope *rope) {
    const cJSON *old = ag__json_get(source, "rope_scaling"), *new = ag__json_get(source, "rope_parameters");
    const cJSON *parameters =
        old && (old->child || !cJSON_IsObject(old)) ? old : new; /* as in transformers */
    bool interleaved = false;
    *rope            = (ag__rope){.theta = 10000};
    AG__TRY(refuse_partial(source));
    AG__TRY(ag__json_bool(source, "rope_interleaved", &interleaved));
    if (interleaved) return AG__FAIL(AG_ERR_UNSUPPORTED, "\"rope_interleaved\" is not supported");
    AG__TRY(read_positive(source, "rope_theta", &rope->theta));
    AG__TRY(ag__json_number(source, "max_position_embeddings", &rope->original_positions));
    ag_status status = parameters ? read_parameters(parameters, rope) : AG_OK;
    if (status != AG_OK) return AG__CONTEXT(status, "\"%s\"", parameters->string);

    const cJSON *thetas[] = {ag__json_get(source, "rope_theta"), ag__json_get(new, "rope_theta")};
    for (size_t i = 0; i < AG__COUNT(thetas); i++)
        if (thetas[i] && thetas[i]->valuedouble != rope->theta)
            ag__notice(reading->log, "%s: its two RoPE spellings disagree; like transformers, using base %g",
                       reading->name, rope->theta);
    return AG_OK;
}

static ag_status write_scaling(const ag__rope *rope, cJSON *config, const char *key) {
    cJSON *object = cJSON_CreateObject();
    AG__TRY(ag__json_set(config, key, object));
    AG__TRY(ag__json_set(object, "rope_type", cJSON_CreateString(type_names[rope->type])));
    if (rope->type != AG__ROPE_DEFAULT) AG__TRY(ag__json_set(object, "factor", ag__json_float(rope->factor)));
    if (rope->type != AG__ROPE_LLAMA3) return AG_OK;
    AG__TRY(ag__json_set(object, "low_freq_factor", ag__json_float(rope->low_freq_factor)));
    AG__TRY(ag__json_set(object, "high_freq_factor", ag__json_float(rope->high_freq_factor)));
    return ag__json_set(object, "original_max_position_embeddings",
                        cJSON_CreateNumber(rope->original_positions));
}

ag_status ag__rope_write(const ag__rope *rope, cJSON *config) {
    AG__TRY(ag__json_set(config, "rope_theta", ag__json_float(rope->theta)));
    AG__TRY(rope->type == AG__ROPE_DEFAULT ? ag__json_set(config, "rope_scaling", cJSON_CreateNull())
                                           : write_scaling(rope, config, "rope_scaling"));
    AG__TRY(write_scaling(rope, config, "rope_parameters"));
    return ag__json_set(cJSON_GetObjectItemCaseSensitive(config, "rope_parameters"), "rope_theta",
                        ag__json_float(rope->theta));
}

/* Llama 3.1 slows the long waves by `factor`, leaves the short ones, and blends those between. */
static double llama3_frequency(const ag__rope *rope, double frequency) {
    double turns = rope->original_positions * frequency / (2 * M_PI);
    double blend = (turns - rope->low_freq_factor) / (rope->high_freq_factor - rope->low_freq_factor);
    blend        = fmin(fmax(blend, 0), 1);
    return (1 - blend) * frequency / rope->factor + blend * frequency;
}

void ag__rope_frequencies(const ag__rope *rope, size_t head_dim, float *frequencies) {
    for (size_t i = 0; i < head_dim / 2; i++) {
        /* Rounded where transformers rounds: a last bit grows with the position. */
        float  exponent  = (float)(2 * i) / (float)head_dim;
        double frequency = 1.0f / (float)pow(rope->theta, (double)exponent);
        if (rope->type == AG__ROPE_LINEAR) frequency /= rope->factor;
        if (rope->type == AG__ROPE_LLAMA3) frequency = llama3_frequency(rope, frequency);
        frequencies[i] = (float)frequency;
    }
}
