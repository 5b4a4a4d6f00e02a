/* SmolLM3: Llama, with no RoPE in some layers. Those may have a sliding window. */
#include "builtin.h"

static void configure(ag_builder *b) {
    size_t n_layers  = ag_config_size(b, "num_hidden_layers");
    int    is_listed = ag_config_has(b, "no_rope_layers");
    int    slides    = ag_config_flag(b, "use_sliding_window") && ag_config_has(b, "sliding_window") &&
                 !ag_config_has(b, "layer_types");
    if (is_listed && ag_config_length(b, "no_rope_layers") < n_layers)
        ag_builder_fail(b, AG_ERR_FILE, "\"no_rope_layers\" must have an item for each of the %zu layers",
                        n_layers);

    for (size_t layer = 0; layer < n_layers; layer++) {
        /* Despite its name, the list has a 1 where a layer does have RoPE. */
        int has_rope = is_listed ? ag_config_number(b, ag_config_item(b, "no_rope_layers", layer), 1) != 0
                                 : (layer + 1) % ag_config_size(b, "no_rope_layer_interval") != 0;
        ag_config_set_flag(b, ag_config_item(b, "builtin.skip_rope", layer), !has_rope);
        if (slides)
            ag_config_set_string(b, ag_config_item(b, "layer_types", layer),
                                 has_rope ? "full_attention" : "sliding_attention");
    }
}

const ag_family ag__smollm3_family = {
    .size         = sizeof(ag_family),
    .model_type   = "smollm3",
    .architecture = "SmolLM3ForCausalLM",
    .keys         = "{\"rope_theta\": 2000000, \"tie_word_embeddings\": true,"
                    " \"max_position_embeddings\": 32768, \"no_rope_layers\": null,"
                    " \"no_rope_layer_interval\": 4, \"attention_bias\": null, \"mlp_bias\": null,"
                    " \"sliding_window\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"smollm3\", \"interleaves_rope\": true, \"no_rope_period\": 4}",
};
