#include "model/config.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

/* What sets a family apart, and the defaults of its class in transformers. */
typedef struct family {
    const char *model_type, *architecture;
    bool        always_qkv_bias; /* and never one on the output; otherwise "attention_bias" sets all four */
    bool        may_have_mlp_bias;
    bool        qk_norm;
    bool        windows_are_opt_in; /* "sliding_window" counts only with "use_sliding_window" */
    bool        needs_whole_heads;  /* transformers insists that the heads divide the hidden size */
    size_t      head_dim;           /* 0 derives it from the hidden size */
} family;

static const family families[] = {
    {"llama", "LlamaForCausalLM", .may_have_mlp_bias = true, .needs_whole_heads = true},
    {"qwen2", "Qwen2ForCausalLM", .always_qkv_bias = true, .windows_are_opt_in = true},
    {"qwen3", "Qwen3ForCausalLM", .qk_norm = true, .windows_are_opt_in = true, .head_dim = 128},
};

enum {
    MOST_TOKENS       = 1 << 24,
    MOST_HIDDEN       = 1 << 16,
    MOST_INTERMEDIATE = 1 << 20,
    MOST_LAYERS       = 1024,
    MOST_HEADS        = 1024,
    MOST_HEAD_DIM     = 4096
};

static ag_status read_family(const cJSON *source, const family **out) {
    const char *name = NULL;
    AG__TRY(ag__json_string(source, "model_type", &name));
    if (!name)
        return AG__FAIL(AG_ERR_FILE, "\"model_type\" is missing; the choices are llama, qwen2 and qwen3");
    for (*out = families; *out < families + AG__COUNT(families); ++*out)
        if (strcmp(name, (*out)->model_type) == 0) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "the \"model_type\" \"%.200s\" is not supported; the choices are llama, qwen2 and qwen3",
                    name);
}

/* Reads a size and makes it explicit in the settings. It is required where `fallback` is 0. */
static ag_status settle_size(cJSON *settings, const char *key, size_t fallback, size_t limit, size_t *value) {
    if (!fallback && !ag__json_get(settings, key))
        return AG__FAIL(AG_ERR_FILE, "\"%s\" is %s, and has no default", key,
                        cJSON_GetObjectItemCaseSensitive(settings, key) ? "null" : "missing");
    *value = fallback;
    AG__TRY(ag__json_size(settings, key, value));
    if (*value == 0) return AG__FAIL(AG_ERR_FILE, "\"%s\" must be at least 1", key);
    if (*value > limit)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is %zu, above the limit of %zu", key, *value, limit);
    return ag__json_set(settings, key, cJSON_CreateNumber((double)*value));
}

static ag_status settle_fraction(cJSON *settings, const char *key, double value) {
    AG__TRY(ag__json_number(settings, key, &value));
    if (value < 0 || value > 1)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be from 0 to 1, not %g", key, value);
    return ag__json_set(settings, key, cJSON_CreateNumber(value));
}

static ag_status settle_heads(ag__config *config, const family *kind, size_t hidden,
                              const ag__config_reading *reading) {
    cJSON *settings = config->settings;
    size_t heads, kv_heads;
    AG__TRY(settle_size(settings, "num_attention_heads", 0, MOST_HEADS, &heads));
    AG__TRY(settle_size(settings, "num_key_value_heads", heads, MOST_HEADS, &kv_heads));
    if (heads % kv_heads)
        return AG__FAIL(AG_ERR_FILE,
                        "\"num_attention_heads\" (%zu) is not a multiple of \"num_key_value_heads\" (%zu)",
                        heads, kv_heads);
    if (kind->needs_whole_heads && hidden % heads) {
        ag__set_error("\"hidden_size\" (%zu) is not a multiple of \"num_attention_heads\" (%zu)", hidden,
                      heads);
        if (!ag__json_get(settings, "head_dim")) return AG_ERR_FILE;
        ag__notice(reading->log, "%s: %s, so transformers will not load this model", reading->name,
                   ag_last_error());
    }
    size_t fallback = kind->head_dim ? kind->head_dim : hidden / heads;
    AG__TRY(settle_size(settings, "head_dim", fallback, MOST_HEAD_DIM, &config->head_dim));
    if (config->head_dim % 2 == 0) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"head_dim\" is %zu, and RoPE needs an even size of head",
                    config->head_dim);
}

static ag_status settle_sizes(ag__config *config, const family *kind, const ag__config_reading *reading) {
    size_t hidden, unused;
    AG__TRY(settle_size(config->settings, "vocab_size", 0, MOST_TOKENS, &unused));
    AG__TRY(settle_size(config->settings, "hidden_size", 0, MOST_HIDDEN, &hidden));
    AG__TRY(settle_size(config->settings, "intermediate_size", 0, MOST_INTERMEDIATE, &unused));
    AG__TRY(settle_size(config->settings, "num_hidden_layers", 0, MOST_LAYERS, &config->n_layers));
    return settle_heads(config, kind, hidden, reading);
}

static ag_status settle_switches(ag__config *config, const family *kind) {
    cJSON *settings = config->settings;
    bool   bias = false, mlp_bias = false;
    AG__TRY(ag__json_bool(settings, "tie_word_embeddings", &config->is_tied));
    AG__TRY(ag__json_bool(settings, "attention_bias", &bias));
    AG__TRY(ag__json_bool(settings, "mlp_bias", &mlp_bias));
    if (mlp_bias && !kind->may_have_mlp_bias)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"mlp_bias\" is not supported in a %s model", kind->model_type);
    AG__TRY(ag__json_set(settings, "tie_word_embeddings", cJSON_CreateBool(config->is_tied)));
    AG__TRY(ag__json_set(settings, "mlp_bias", cJSON_CreateBool(mlp_bias)));
    AG__TRY(ag__json_set(settings, "qkv_bias", cJSON_CreateBool(bias || kind->always_qkv_bias)));
    AG__TRY(ag__json_set(settings, "o_bias", cJSON_CreateBool(bias && !kind->always_qkv_bias)));
    return ag__json_set(settings, "qk_norm", cJSON_CreateBool(kind->qk_norm));
}

static ag_status refuse_windows(const cJSON *source, const family *kind, size_t n_layers) {
    const cJSON *types = ag__json_get(source, "layer_types"), *type;
    cJSON_ArrayForEach (type, types) {
        if (!cJSON_IsString(type) || strcmp(type->valuestring, "full_attention") != 0)
            return AG__FAIL(AG_ERR_UNSUPPORTED,
                            "\"layer_types\" has %.200s; only full_attention is supported",
                            cJSON_IsString(type) ? type->valuestring : ag__json_kind(type));
    }
    const cJSON *window      = cJSON_GetObjectItemCaseSensitive(source, "sliding_window");
    bool         is_used     = !kind->windows_are_opt_in && window;
    size_t       full_layers = kind->windows_are_opt_in ? 28 : 0;
    AG__TRY(ag__json_bool(source, "use_sliding_window", &is_used));
    AG__TRY(ag__json_size(source, "max_window_layers", &full_layers));
    if (types || !is_used || cJSON_IsNull(window) || full_layers >= n_layers) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "attention in a \"sliding_window\" (\"use_sliding_window\") is not supported");
}

/* The built-in feed-forward node is the one that it would apply to. */
static ag_status refuse_other_activations(const ag__config *config) {
    const char *name = "silu";
    AG__TRY(ag__json_string(config->source, "hidden_act", &name));
    if (strcmp(name, "silu") == 0 || strcmp(name, "swish") == 0 || !ag__config_has_node(config, "ffn"))
        return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "the \"hidden_act\" \"%.200s\" is not supported; only silu is", name);
}

static ag_status refuse_other_maths(const cJSON *source, const ag__config_reading *reading) {
    static const char *const foreign[] = {"quantization_config", "quantization", "num_experts",
                                          "num_local_experts"};
    for (size_t i = 0; i < AG__COUNT(foreign); i++)
        if (ag__json_get(source, foreign[i]))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not supported: only dense, unquantized models are",
                            foreign[i]);
    double dropout = 0;
    AG__TRY(ag__json_number(source, "attention_dropout", &dropout));
    if (dropout == 0) return AG_OK;
    if (reading->is_handwritten)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"attention_dropout\" is not supported");
    ag__notice(reading->log, "%s: \"attention_dropout\" is not applied in training", reading->name);
    return AG_OK;
}

/* Without these, transformers would take bytes 1 and 2 of a new model for its BOS and EOS. */
static ag_status deny_special_tokens(cJSON *source) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id"};
    for (size_t i = 0; i < AG__COUNT(keys); i++)
        if (!ag__json_get(source, keys[i])) AG__TRY(ag__json_set(source, keys[i], cJSON_CreateNull()));
    return AG_OK;
}

static ag_status read_all(ag__config *config, const ag__config_reading *reading) {
    const family *kind;
    if (!cJSON_IsObject(config->source))
        return AG__FAIL(AG_ERR_FILE, "holds %s, where a JSON object was expected",
                        ag__json_kind(config->source));
    if (reading->graph) AG__TRY(ag__config_set_graph(config->source, reading->graph));
    AG__TRY(ag__config_unmark_custom(config->source));
    ag_status status = read_family(config->source, &kind);
    if (status == AG_ERR_UNSUPPORTED) return status; /* its keys would all be unknown */
    AG__TRY(ag__config_check_keys(config->source, reading));
    AG__TRY(read_family(config->source, &kind));
    AG__TRY(refuse_other_maths(config->source, reading));
    if (reading->is_handwritten) AG__TRY(deny_special_tokens(config->source));

    config->settings = cJSON_Duplicate(config->source, true);
    if (!config->settings) return AG__NO_MEMORY();
    AG__TRY(settle_sizes(config, kind, reading));
    AG__TRY(ag__config_read_nodes(config));
    config->architecture = config->has_custom_graph ? "AnegradForCausalLM" : kind->architecture;
    AG__TRY(refuse_other_activations(config));
    AG__TRY(settle_switches(config, kind));
    AG__TRY(settle_fraction(config->settings, "rms_norm_eps", 1e-6));
    AG__TRY(settle_fraction(config->settings, "initializer_range", 0.02));
    AG__TRY(refuse_windows(config->source, kind, config->n_layers));
    return ag__rope_read(config->source, reading, &config->rope);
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
    free(config->nodes.items);
    ag__arena_free(&config->arena);
    *config = (ag__config){0};
}

/* transformers checks types, and refuses a null for most of the keys whose default it stands for here. */
static void drop_nulls(cJSON *json) {
    for (cJSON *item = json->child, *next; item; item = next) {
        next = item->next;
        if (cJSON_IsNull(item) && !strstr(item->string, "_token_id") &&
            strcmp(item->string, "sliding_window") != 0)
            cJSON_Delete(cJSON_DetachItemViaPointer(json, item));
    }
}

ag_status ag__config_export(const ag__config *config, ag__dtype dtype, cJSON **out) {
    static const char *const exact[]  = {"num_key_value_heads", "head_dim", "tie_word_embeddings"};
    static const char *const floats[] = {"rms_norm_eps", "initializer_range"};
    const char *dtype_name = dtype == AG__F32 ? "float32" : dtype == AG__BF16 ? "bfloat16" : "float16";
    cJSON      *json = *out = cJSON_Duplicate(config->source, true);
    if (!json) return AG__NO_MEMORY();
    drop_nulls(json);
    if (config->has_custom_graph) AG__TRY(ag__config_mark_custom(json));
    AG__TRY(ag__json_set(json, "architectures", cJSON_CreateArray()));
    if (!cJSON_AddItemToArray(cJSON_GetObjectItemCaseSensitive(json, "architectures"),
                              cJSON_CreateString(config->architecture)))
        return AG__NO_MEMORY();
    for (size_t i = 0; i < AG__COUNT(exact); i++)
        AG__TRY(
            ag__json_set(json, exact[i], cJSON_Duplicate(ag__json_get(config->settings, exact[i]), false)));
    for (size_t i = 0; i < AG__COUNT(floats); i++)
        AG__TRY(
            ag__json_set(json, floats[i],
                         ag__json_float(cJSON_GetNumberValue(ag__json_get(config->settings, floats[i])))));
    AG__TRY(ag__json_set(json, "torch_dtype", cJSON_CreateString(dtype_name)));
    AG__TRY(ag__json_set(json, "dtype", cJSON_CreateString(dtype_name)));
    return ag__rope_write(&config->rope, json);
}
