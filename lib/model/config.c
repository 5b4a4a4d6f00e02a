#include "model/config.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_TOKENS       = 1 << 24,
    MOST_HIDDEN       = 1 << 16,
    MOST_INTERMEDIATE = 1 << 20,
    MOST_LAYERS       = 1024,
    MOST_HEADS        = 1024,
    MOST_HEAD_DIM     = 4096
};

/* Reads a size and makes it explicit in the settings. It is required where `fallback` is 0. */
static ag_status resolve_size(ag__config *config, const char *key, size_t fallback, size_t limit,
                              size_t *value) {
    const cJSON *item = ag__json_get(config->settings, key);
    const char  *name = ag__config_key_name(config, key);
    if (!fallback && !item)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" is %s, and has no default", name,
                        cJSON_GetObjectItemCaseSensitive(config->source, name) ? "null" : "missing");
    AG__TRY(ag__json_size(config->source, name, value)); /* first, so that an error has the family's name */
    *value = fallback;
    AG__TRY(ag__json_size(config->settings, key, value));
    if (*value == 0) return AG__FAIL(AG_ERR_FILE, "\"%s\" must be at least 1", name);
    if (*value > limit)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is %zu, above the limit of %zu", name, *value, limit);
    return ag__json_set(config->settings, key, cJSON_CreateNumber((double)*value));
}

static ag_status resolve_fraction(ag__config *config, const char *key, double value) {
    AG__TRY(ag__json_number(config->settings, key, &value));
    if (value < 0 || value > 1)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be from 0 to 1, not %g", ag__config_key_name(config, key),
                        value);
    return ag__json_set(config->settings, key, cJSON_CreateNumber(value));
}

static ag_status resolve_heads(ag__config *config, size_t hidden, const ag__config_reading *reading) {
    size_t heads, kv_heads;
    AG__TRY(resolve_size(config, "num_attention_heads", 0, MOST_HEADS, &heads));
    AG__TRY(resolve_size(config, "num_key_value_heads", heads, MOST_HEADS, &kv_heads));
    if (heads % kv_heads)
        return AG__FAIL(AG_ERR_FILE,
                        "\"num_attention_heads\" (%zu) is not a multiple of \"num_key_value_heads\" (%zu)",
                        heads, kv_heads);
    if (config->family.flags & AG_FAMILY_WHOLE_HEADS && hidden % heads) {
        ag__set_error("\"%s\" (%zu) is not a multiple of \"%s\" (%zu)",
                      ag__config_key_name(config, "hidden_size"), hidden,
                      ag__config_key_name(config, "num_attention_heads"), heads);
        if (!ag__json_get(config->settings, "head_dim")) return AG_ERR_FILE;
        ag__notice(reading->log, "%s: %s, so transformers will not load this model", reading->name,
                   ag_last_error());
    }
    return resolve_size(config, "head_dim", hidden / heads, MOST_HEAD_DIM, &config->head_dim);
}

/* A bias that the family lacks would be ignored by transformers, so it is refused. */
static ag_status read_bias(const ag__config *config, const char *key, bool *has_bias) {
    *has_bias = false;
    AG__TRY(ag__json_bool(config->settings, key, has_bias));
    if (!*has_bias || ag__config_family_has(config, key)) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not supported in a %s model", key,
                    config->family.model_type);
}

static ag_status resolve_switches(ag__config *config) {
    cJSON *settings = config->settings;
    bool   bias, mlp_bias;
    AG__TRY(ag__json_bool(settings, "tie_word_embeddings", &config->is_tied));
    AG__TRY(read_bias(config, "attention_bias", &bias));
    AG__TRY(read_bias(config, "mlp_bias", &mlp_bias));
    AG__TRY(ag__json_set(settings, "tie_word_embeddings", cJSON_CreateBool(config->is_tied)));
    AG__TRY(ag__json_set(settings, "mlp_bias", cJSON_CreateBool(mlp_bias)));
    AG__TRY(ag__json_set(settings, "qkv_bias", cJSON_CreateBool(bias)));
    AG__TRY(ag__json_set(settings, "o_bias", cJSON_CreateBool(bias)));
    return ag__json_set(settings, "qk_norm", cJSON_CreateFalse());
}

/* A checkpoint holds the settings, so those of a released family must stay as they are. */
static ag_status resolve_settings(ag__config *config, const ag__config_reading *reading) {
    size_t hidden, unused;
    AG__TRY(resolve_size(config, "vocab_size", 0, MOST_TOKENS, &unused));
    AG__TRY(resolve_size(config, "hidden_size", 0, MOST_HIDDEN, &hidden));
    AG__TRY(resolve_size(config, "num_hidden_layers", 0, MOST_LAYERS, &config->n_layers));
    AG__TRY(resolve_heads(config, hidden, reading));
    AG__TRY(resolve_switches(config));
    AG__TRY(resolve_fraction(config, "rms_norm_eps", 1e-6));
    AG__TRY(resolve_fraction(config, "initializer_range", 0.02));
    ag_status status = ag__family_configure(&config->family, config->settings);
    if (status != AG_OK) return status == AG_ERR_INVALID ? AG_ERR_FILE : status;

    AG__TRY(resolve_size(config, "intermediate_size", 0, MOST_INTERMEDIATE, &unused));
    AG__TRY(ag__config_check_windows(config));
    if (config->family.flags & AG_FAMILY_LEARNED_POSITIONS)
        return resolve_size(config, "max_position_embeddings", 0, MOST_TOKENS, &config->max_positions);
    return ag__rope_read(config, reading);
}

static ag_status check_dropout(const cJSON *source, const ag__config_reading *reading) {
    double dropout = 0;
    AG__TRY(ag__json_number(source, "attention_dropout", &dropout));
    if (dropout != 0 && reading->is_handwritten)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"attention_dropout\" is not supported");
    if (dropout != 0)
        ag__notice(reading->log, "%s: \"attention_dropout\" is not applied in training", reading->name);
    const cJSON *item;
    cJSON_ArrayForEach (item, source) {
        if (!strstr(item->string, "_pdrop") || !cJSON_IsNumber(item) || item->valuedouble == 0) continue;
        ag__notice(reading->log, "%s: dropout, such as \"%.200s\", is not applied in training", reading->name,
                   item->string);
        break;
    }
    return AG_OK;
}

static ag_status refuse_other_maths(const cJSON *source) {
    static const char *const quantized[] = {"quantization_config", "quantization"};
    static const char *const experts[]   = {"num_experts", "num_local_experts"};
    for (size_t i = 0; i < AG__COUNT(quantized); i++) {
        const cJSON *settings = ag__json_get(source, quantized[i]);
        const char  *method   = cJSON_GetStringValue(ag__json_get(settings, "quant_method"));
        if (settings)
            return AG__FAIL(
                AG_ERR_UNSUPPORTED,
                "\"%s\"%s%.100s is not supported. Use a GGUF file or an MLX folder of this model, or "
                "its original folder with --quantize",
                quantized[i], method ? " of " : "", method ? method : "");
    }
    for (size_t i = 0; i < AG__COUNT(experts); i++)
        if (ag__json_get(source, experts[i]))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not supported: only dense models are", experts[i]);
    return AG_OK;
}

/* Without these, transformers would take bytes 1 and 2 of a new model for its BOS and EOS. */
static ag_status deny_special_tokens(cJSON *source) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id"};
    for (size_t i = 0; i < AG__COUNT(keys); i++)
        if (!ag__json_get(source, keys[i])) AG__TRY(ag__json_set(source, keys[i], cJSON_CreateNull()));
    return AG_OK;
}

static ag_status apply_changes(cJSON *source, const cJSON *changes) {
    const cJSON *item;
    cJSON_ArrayForEach (item, changes) {
        AG__TRY(ag__json_set(source, item->string, cJSON_Duplicate(item, true)));
    }
    return ag__config_unmark_custom(source);
}

static ag_status read_all(ag__config *config, const ag__config_reading *reading) {
    if (!cJSON_IsObject(config->source))
        return AG__FAIL(AG_ERR_FILE, "holds %s, where a JSON object was expected",
                        ag__json_kind(config->source));
    AG__TRY(ag__config_unmark_custom(config->source));
    if (reading->changes) AG__TRY(apply_changes(config->source, reading->changes));
    AG__TRY(ag__config_read_family(config, reading->registry));
    if (reading->graph) AG__TRY(ag__config_set_graph(config, reading->graph));
    AG__TRY(ag__config_check_keys(config, reading));
    AG__TRY(refuse_other_maths(config->source));
    AG__TRY(check_dropout(config->source, reading));
    if (reading->is_handwritten) AG__TRY(deny_special_tokens(config->source));

    AG__TRY(ag__config_make_settings(config));
    AG__TRY(resolve_settings(config, reading));
    return ag__config_read_nodes(config);
}

ag_status ag__config_read(cJSON *source, const ag__config_reading *reading, ag__config *config) {
    *config          = (ag__config){.source = source};
    ag_status status = read_all(config, reading);
    if (status == AG_OK) return AG_OK;
    ag__config_free(config);
    return AG__CONTEXT(status, "%s", reading->name);
}

void ag__config_free(ag__config *config) {
    cJSON_Delete(config->source);
    cJSON_Delete(config->settings);
    cJSON_Delete(config->family_keys);
    cJSON_Delete(config->renamed_keys);
    free(config->nodes.items);
    ag__arena_free(&config->arena);
    *config = (ag__config){0};
}

ag_status ag__config_untie(ag__config *config) {
    config->is_tied = false;
    return ag__json_set(config->settings, "tie_word_embeddings", cJSON_CreateFalse());
}
