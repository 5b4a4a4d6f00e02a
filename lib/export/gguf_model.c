/* A model's metadata in GGUF. llama.cpp has much of each architecture built in, so a config that departs
 * from that is refused: the file would load, and compute something else. */
#include "export/gguf.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const cJSON *setting(const ag__gguf_export *job, const char *key) {
    return ag__setting(job->layout.config->settings, key);
}

static double number(const ag__gguf_export *job, const char *key) {
    const cJSON *value = setting(job, key);
    return cJSON_IsNumber(value) ? value->valuedouble : 0;
}

static double context_length(const ag__gguf_export *job) {
    double stated = number(job, "max_position_embeddings");
    return stated >= 1 ? fmin(stated, INT32_MAX) : 2048; /* transformers' default for Llama */
}

static void set(ag__gguf_export *job, const char *name, ag__gguf_kind kind, double value) {
    ag__gguf_set_number(&job->metadata, job->layout.architecture, name, kind, value);
}

static ag_status refuse(const ag__gguf_export *job, const char *what) {
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "llama.cpp's \"%s\" cannot follow this model's %s, so there is no GGUF for it",
                    job->layout.architecture, what);
}

/* ---- What the architecture assumes ---- */

static ag_status check_required(const ag__gguf_export *job, const cJSON *allowed) {
    const cJSON *value = setting(job, allowed->string), *choice;
    if (!value) return AG_OK;
    cJSON_ArrayForEach (choice, allowed) {
        if (cJSON_Compare(value, choice, true)) return AG_OK;
    }
    char what[128];
    snprintf(what, sizeof what, "\"%s\"", ag__config_key_name(job->layout.config, allowed->string));
    return refuse(job, what);
}

static ag_status check_assumptions(const ag__gguf_export *job) {
    const ag__config *config   = job->layout.config;
    const cJSON      *required = ag__json_get(job->layout.json, "requires"), *allowed;
    cJSON_ArrayForEach (allowed, required) {
        if (allowed->string) AG__TRY(check_required(job, allowed));
    }
    const char *activation = cJSON_GetStringValue(setting(job, "hidden_act"));
    if (activation && !ag__json_get(required, "hidden_act") && strcmp(activation, "silu") != 0 &&
        strcmp(activation, "swish") != 0)
        return refuse(job, "\"hidden_act\"");
    if (cJSON_IsTrue(ag__json_get(job->layout.json, "whole_heads")) &&
        (double)config->head_dim * number(job, "num_attention_heads") != number(job, "hidden_size"))
        return refuse(job, "\"head_dim\", which is not the hidden size divided by the heads");

    size_t period = 0;
    AG__TRY(ag__json_size(job->layout.json, "no_rope_period", &period));
    for (size_t layer = 0; layer < config->n_layers; layer++) {
        bool skips = cJSON_IsTrue(cJSON_GetArrayItem(setting(job, "builtin.skip_rope"), (int)layer));
        if (skips != (period && (layer + 1) % period == 0))
            return refuse(job, "choice of layers without RoPE");
    }
    return AG_OK;
}

/* ---- Sliding windows. llama.cpp knows them as a period, whose last layer has none. ---- */

static ag_status describe_windows(ag__gguf_export *job) {
    const ag__config *config = job->layout.config;
    size_t            period = 1, n_sliding = 0;
    double            window = number(job, "sliding_window");
    for (size_t layer = 0; layer < config->n_layers; layer++)
        n_sliding += ag__config_layer_slides(config, layer);
    if (!n_sliding || !cJSON_IsTrue(ag__json_get(job->layout.json, "windows"))) {
        set(job, "attention.sliding_window", AG__GGUF_U32, 0);
        if (n_sliding && window < context_length(job))
            ag__notice(&job->saving->model->device->log,
                       "llama.cpp's \"%s\" has no sliding window, so it gives this model's results only for "
                       "the first %.0f tokens",
                       job->layout.architecture, window);
        return AG_OK;
    }
    while (period <= config->n_layers && ag__config_layer_slides(config, period - 1))
        period++;
    for (size_t layer = 0; layer < config->n_layers; layer++)
        if (ag__config_layer_slides(config, layer) != ((layer + 1) % period != 0))
            return refuse(job, "\"layer_types\"");
    const ag__rope *rope = &config->rope[config->has_sliding_rope];
    if (rope->type != AG__ROPE_DEFAULT) return refuse(job, "RoPE scaling in its sliding-window layers");
    set(job, "attention.sliding_window", AG__GGUF_U32, window);
    set(job, "attention.sliding_window_pattern", AG__GGUF_U32, (double)period);
    set(job, "rope.freq_base_swa", AG__GGUF_F32, rope->theta);
    return AG_OK;
}

/* ---- RoPE ---- */

/* A tensor of the number that each pair's plain frequency is divided by. */
static ag_status add_factors(ag__gguf_export *job, const char *name, const ag__rope *rope, bool is_long) {
    size_t           count   = rope->table.n_rows;
    float           *factors = ag__arena_alloc(&job->arena, count, sizeof *factors);
    ag__gguf_source *source  = factors ? AG__PUSH(&job->sources) : NULL;
    if (!source) return AG__NO_MEMORY();
    for (size_t pair = 0; pair < count; pair++) {
        const ag__rope_row *row = &rope->table.rows[pair];
        factors[pair]           = ag__rope_frequency(rope->theta, pair, 2 * count) /
                        (is_long ? row->long_frequency : row->frequency);
    }
    *source = (ag__gguf_source){.factors = factors, .n_factors = count};
    snprintf(source->place.name, sizeof source->place.name, "%s", name);
    return AG_OK;
}

static void set_scaling(ag__gguf_export *job, const char *type, double factor) {
    ag__gguf_set_string(&job->metadata, job->layout.architecture, "rope.scaling.type", type);
    set(job, "rope.scaling.factor", AG__GGUF_F32, factor);
}

static ag_status describe_rope(ag__gguf_export *job) {
    const ag__rope *rope             = &job->layout.config->rope[0];
    double          attention_factor = rope->attention_factor;
    set(job, "rope.dimension_count", AG__GGUF_U32, 2 * (double)rope->table.n_rows);
    set(job, "rope.freq_base", AG__GGUF_F32, rope->theta);
    switch (rope->type) {
    case AG__ROPE_DEFAULT: return AG_OK;
    case AG__ROPE_LINEAR: set_scaling(job, "linear", rope->factor); return AG_OK;
    case AG__ROPE_LLAMA3:
        if (!ag__gguf_layout_lists(&job->layout, "rope_factors", "llama3"))
            return refuse(job, "\"llama3\" RoPE scaling");
        return add_factors(job, AG__GGUF_ROPE_FACTORS, rope, false);
    case AG__ROPE_YARN:
        if (rope->beta_fast != 32 || rope->beta_slow != 1 || !rope->truncates)
            return refuse(job, "\"beta_fast\", \"beta_slow\" or \"truncate\"");
        set_scaling(job, "yarn", rope->factor);
        attention_factor /= 1 + 0.1 * log(rope->factor); /* which llama.cpp applies by itself */
        break;
    case AG__ROPE_LONGROPE:
        if (!ag__gguf_layout_lists(&job->layout, "rope_factors", "longrope")) return refuse(job, "LongRoPE");
        set_scaling(job, "longrope", 1);
        AG__TRY(add_factors(job, AG__GGUF_ROPE_LONG_FACTORS, rope, true));
        AG__TRY(add_factors(job, AG__GGUF_ROPE_SHORT_FACTORS, rope, false));
        break;
    }
    set(job, "rope.scaling.original_context_length", AG__GGUF_U32, rope->original_positions);
    set(job, "rope.scaling.attn_factor", AG__GGUF_F32, attention_factor);
    return AG_OK;
}

ag_status ag__gguf_describe_model(ag__gguf_export *job) {
    static const char *const sizes[][2] = {
        {"vocab_size", "vocab_size"},
        {"embedding_length", "hidden_size"},
        {"feed_forward_length", "intermediate_size"},
        {"block_count", "num_hidden_layers"},
        {"attention.head_count", "num_attention_heads"},
        {"attention.head_count_kv", "num_key_value_heads"},
        {"attention.key_length", "head_dim"},
        {"attention.value_length", "head_dim"},
    };
    ag__gguf_metadata *metadata = &job->metadata;
    const cJSON       *extras   = ag__json_get(job->layout.json, "metadata"), *extra;
    AG__TRY(check_assumptions(job));
    ag__gguf_set_string(metadata, "general", "architecture", job->layout.architecture);
    ag__gguf_set_string(metadata, "general", "type", "model");
    ag__block_format     blocks = job->saving->blocks;
    const ag__gguf_type *type =
        blocks ? ag__gguf_type_of_blocks(blocks) : ag__gguf_type_of(job->saving->dtype);
    ag__gguf_set_number(metadata, "general", "file_type", AG__GGUF_U32, type->file_type);
    if (blocks) ag__gguf_set_number(metadata, "general", "quantization_version", AG__GGUF_U32, 2);
    for (size_t i = 0; i < AG__COUNT(sizes); i++)
        set(job, sizes[i][0], AG__GGUF_U32, number(job, sizes[i][1]));
    set(job, "context_length", AG__GGUF_U32, context_length(job));
    if (!ag__json_get(extras, "attention.layer_norm_epsilon"))
        set(job, "attention.layer_norm_rms_epsilon", AG__GGUF_F32, number(job, "rms_norm_eps"));
    cJSON_ArrayForEach (extra, extras) {
        if (extra->string && cJSON_IsString(extra) && setting(job, extra->valuestring))
            set(job, extra->string, AG__GGUF_F32, number(job, extra->valuestring));
    }
    if (job->layout.config->max_positions) return AG_OK; /* learnt positions */
    AG__TRY(describe_windows(job));
    return describe_rope(job);
}
