/* Mistral: Llama with a sliding window in every layer, unless "sliding_window" is null. */
#include "builtin.h"

static void configure(ag_builder *b) {
    if (!ag_config_has(b, "sliding_window") || ag_config_has(b, "layer_types")) return;
    for (size_t layer = 0; layer < ag_config_size(b, "num_hidden_layers"); layer++)
        ag_config_set_string(b, ag_config_item(b, "layer_types", layer), "sliding_attention");
}

const ag_family ag__mistral_family = {
    .size         = sizeof(ag_family),
    .model_type   = "mistral",
    .architecture = "MistralForCausalLM",
    .keys         = "{\"sliding_window\": 4096}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"llama\", \"interleaves_rope\": true,"
                    " \"rope_factors\": [\"llama3\", \"longrope\"]}",
};
