/* Phi-3 and Phi-4-mini: Q, K and V are one projection, and so are the gate and the up projection.
 * RoPE may rotate a part of each head, and may be LongRoPE. */
#include "builtin.h"

static void configure(ag_builder *b) {
    ag_config_set_flag(b, "builtin.fused_projections", 1);

    if (!ag_config_has(b, "sliding_window") || ag_config_has(b, "layer_types")) return;
    for (size_t layer = 0; layer < ag_config_size(b, "num_hidden_layers"); layer++)
        ag_config_set_string(b, ag_config_item(b, "layer_types", layer), "sliding_attention");
}

const ag_family ag__phi3_family = {
    .size         = sizeof(ag_family),
    .model_type   = "phi3",
    .architecture = "Phi3ForCausalLM",
    .keys         = "{\"rms_norm_eps\": 1e-05, \"max_position_embeddings\": 4096,"
                    " \"original_max_position_embeddings\": 4096, \"partial_rotary_factor\": 1,"
                    " \"sliding_window\": null, \"resid_pdrop\": null, \"embd_pdrop\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"phi3\", \"whole_heads\": true,"
                    " \"rope_factors\": [\"longrope\"]}",
};
