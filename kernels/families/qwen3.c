/* Qwen3, dense: RMSNorm on each head of Q and K. The later layers may have a sliding window. */
#include "builtin.h"

static void configure(ag_builder *b) {
    ag_config_set_flag(b, "qk_norm", 1);

    if (!ag_config_flag(b, "use_sliding_window") || !ag_config_has(b, "sliding_window") ||
        ag_config_has(b, "layer_types"))
        return;
    for (size_t layer = 0; layer < ag_config_size(b, "num_hidden_layers"); layer++)
        ag_config_set_string(b, ag_config_item(b, "layer_types", layer),
                             (double)layer < ag_config_number(b, "max_window_layers", 28)
                                 ? "full_attention"
                                 : "sliding_attention");
}

const ag_family ag__qwen3_family = {
    .size         = sizeof(ag_family),
    .model_type   = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .keys         = "{\"head_dim\": 128, \"attention_bias\": null, \"sliding_window\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"qwen3\"}",
};
