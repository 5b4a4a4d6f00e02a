/* Qwen2 and Qwen2.5: biases on Q, K and V. The later layers may have a sliding window. */
#include "builtin.h"

static void configure(ag_builder *b) {
    ag_config_set_flag(b, "qkv_bias", 1);
    ag_config_set_flag(b, "o_bias", 0);

    if (!ag_config_flag(b, "use_sliding_window") || !ag_config_has(b, "sliding_window") ||
        ag_config_has(b, "layer_types"))
        return;
    for (size_t layer = 0; layer < ag_config_size(b, "num_hidden_layers"); layer++)
        ag_config_set_string(b, ag_config_item(b, "layer_types", layer),
                             (double)layer < ag_config_number(b, "max_window_layers", 28)
                                 ? "full_attention"
                                 : "sliding_attention");
}

const ag_family ag__qwen2_family = {
    .size         = sizeof(ag_family),
    .model_type   = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .keys         = "{\"attention_bias\": null, \"sliding_window\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"qwen2\", \"whole_heads\": true, \"biases\": [\"attn_q\","
                    " \"attn_k\", \"attn_v\"]}",
};
