/* OLMo 2: the norms come after each block and not before it. Q and K are normalised across all heads. */
#include "builtin.h"

static void configure(ag_builder *b) {
    ag_config_set_string(b, "builtin.norm_before_attention", "");
    ag_config_set_string(b, "builtin.norm_after_attention", "post_attention_layernorm");
    ag_config_set_string(b, "builtin.norm_before_ffn", "");
    ag_config_set_string(b, "builtin.norm_after_ffn", "post_feedforward_layernorm");
    ag_config_set_flag(b, "qk_norm", 1);
    ag_config_set_flag(b, "builtin.qk_norm_across_heads", 1);
}

const ag_family ag__olmo2_family = {
    .size         = sizeof(ag_family),
    .model_type   = "olmo2",
    .architecture = "Olmo2ForCausalLM",
    .keys         = "{\"rms_norm_eps\": 1e-05, \"attention_bias\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"olmo2\", \"whole_heads\": true, \"needs_head\": true,"
                    " \"tensors\": {\"post_attention_layernorm\": \"post_attention_norm\"}}",
};
