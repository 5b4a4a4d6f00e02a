#include "model/gguf_layout.h"

#include <stdio.h>
#include <stdlib.h>

/* The modules of the built-in nodes, with a layer's prefix left out. A family's "tensors" go before these. */
static const char *const usual_names[][2] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
};

ag_status ag__gguf_layout_read(const ag__config *config, ag__gguf_layout *layout) {
    const ag_family *family = &config->family;
    *layout                 = (ag__gguf_layout){.config = config};
    if (config->has_custom_graph)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "llama.cpp cannot run a model with a graph of its own, so GGUF cannot hold it");
    if (!family->gguf)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the family \"%s\" has no form in GGUF", family->model_type);
    const ag__json_source source = {.name = "the family's `gguf`"};
    AG__TRY(ag__json_parse(&source, family->gguf, strlen(family->gguf), &layout->json));
    layout->architecture = cJSON_GetStringValue(ag__json_get(layout->json, "architecture"));
    return layout->architecture ? AG_OK : AG__FAIL(AG_ERR_INVALID, "%s has no \"architecture\"", source.name);
}

bool ag__gguf_layout_lists(const ag__gguf_layout *layout, const char *key, const char *item) {
    const cJSON *listed;
    cJSON_ArrayForEach (listed, ag__json_get(layout->json, key)) {
        if (cJSON_IsString(listed) && strcmp(listed->valuestring, item) == 0) return true;
    }
    return false;
}

static const char *stem_of(const ag__gguf_layout *layout, const char *module) {
    const char *stem = cJSON_GetStringValue(ag__json_get(ag__json_get(layout->json, "tensors"), module));
    for (size_t i = 0; i < AG__COUNT(usual_names) && !stem; i++)
        if (strcmp(usual_names[i][0], module) == 0) stem = usual_names[i][1];
    return stem;
}

static double setting_or(const ag__gguf_layout *layout, const char *key, double fallback) {
    const cJSON *value = ag__setting(layout->config->settings, key);
    return cJSON_IsNumber(value) ? value->valuedouble : fallback;
}

static void place_in_fused(const ag__gguf_layout *layout, const char *block, const char *stem,
                           const char *end, ag__gguf_place *place) {
    static const char *const stems[] = {"attn_q", "attn_k", "attn_v"};
    size_t query_rows = (size_t)setting_or(layout, "num_attention_heads", 0) * layout->config->head_dim;
    size_t key_rows   = (size_t)setting_or(layout, "num_key_value_heads", 0) * layout->config->head_dim;
    for (size_t i = 0; i < AG__COUNT(stems); i++) {
        if (strcmp(stem, stems[i]) != 0) continue;
        snprintf(place->fused_name, sizeof place->fused_name, "%sattn_qkv.%s", block, end);
        place->fused_rows      = query_rows + 2 * key_rows;
        place->first_fused_row = i ? query_rows + (i - 1) * key_rows : 0;
    }
}

ag_status ag__gguf_place_of(const ag__gguf_layout *layout, const char *param_name, ag__gguf_place *place) {
    const char *prefix = layout->config->family.layer_prefix, *rest = param_name;
    char        block[32] = "", module[256];
    if (strncmp(rest, prefix, strlen(prefix)) == 0) {
        char *end;
        snprintf(block, sizeof block, "blk.%lu.", strtoul(rest + strlen(prefix), &end, 10));
        rest = *end == '.' ? end + 1 : end;
    }
    size_t bias_length = ag__module_length(rest, ".bias");
    snprintf(module, sizeof module, "%.*s", (int)(bias_length + ag__module_length(rest, ".weight")), rest);
    const char *stem = stem_of(layout, module);
    if (!stem || (bias_length && !ag__gguf_layout_lists(layout, "biases", stem)))
        return AG__FAIL(AG_ERR_UNSUPPORTED, "llama.cpp's \"%s\" has no place for %s", layout->architecture,
                        param_name);

    *place = (ag__gguf_place){.factor = 1};
    snprintf(place->name, sizeof place->name, "%s%s.%s", block, stem, bias_length ? "bias" : "weight");
    place_in_fused(layout, block, stem, bias_length ? "bias" : "weight", place);
    if (ag__module_length(stem, "_norm") && !bias_length)
        place->offset = (float)setting_or(layout, "builtin.gain_offset", 0);
    if (strcmp(stem, "attn_q_norm") == 0) place->factor = (float)setting_or(layout, "gguf.query_scale", 1);
    bool is_rotated = strcmp(stem, "attn_q") == 0 || strcmp(stem, "attn_k") == 0;
    if (is_rotated && layout->config->head_dim % 2 == 0 &&
        cJSON_IsTrue(ag__json_get(layout->json, "interleaves_rope")))
        place->head_rows = layout->config->head_dim;
    return AG_OK;
}

size_t ag__gguf_param_row(const ag__gguf_place *place, size_t file_row) {
    size_t channel = place->head_rows ? file_row % place->head_rows : 0;
    return file_row - channel + channel % 2 * (place->head_rows / 2) + channel / 2;
}

void ag__gguf_convert_rows(const ag__gguf_place *place, bool to_file, const float *from, size_t n_rows,
                           size_t cols, float *to) {
    for (size_t file_row = 0; file_row < n_rows; file_row++) {
        size_t row = ag__gguf_param_row(place, file_row);
        for (size_t col = 0; col < cols && to_file; col++)
            to[file_row * cols + col] = (from[row * cols + col] + place->offset) * place->factor;
        for (size_t col = 0; col < cols && !to_file; col++)
            to[row * cols + col] = from[file_row * cols + col] / place->factor - place->offset;
    }
}
