/* Gemma 3, text only: norms with 1 + w gains before and after each block, GeGLU and a scaled embedding. Most
 * layers have a sliding window, with a RoPE base of their own.
 *
 * "attn_logit_softcapping" is left over from Gemma 2. transformers does not apply it, so neither does this.
 */
#include "builtin.h"

#include <math.h>

static void configure(ag_builder *b) {
    if (ag_config_flag(b, "use_bidirectional_attention"))
        ag_builder_fail(b, AG_ERR_UNSUPPORTED,
                        "\"use_bidirectional_attention\" is not supported: attention is causal");
    ag_config_set_flag(b, "qk_norm", 1);
    ag_config_set_number(b, "builtin.gain_offset", 1);
    ag_config_set_string(b, "builtin.norm_after_attention", "post_attention_layernorm");
    ag_config_set_string(b, "builtin.norm_before_ffn", "pre_feedforward_layernorm");
    ag_config_set_string(b, "builtin.norm_after_ffn", "post_feedforward_layernorm");
    ag_config_set_number(b, "builtin.embedding_scale", sqrt((double)ag_config_size(b, "hidden_size")));
    ag_config_set_number(b, "builtin.attention_scale",
                         1 / sqrt((double)ag_config_size(b, "query_pre_attn_scalar")));
    ag_config_set_number(b, "builtin.logit_soft_cap", ag_config_number(b, "final_logit_softcapping", 0));

    /* llama.cpp scales by the size of a head, or in the 27B model's 62 layers by the hidden size per head. */
    size_t assumed = ag_config_size(b, "num_hidden_layers") == 62
                         ? ag_config_size(b, "hidden_size") / ag_config_size(b, "num_attention_heads")
                         : ag_config_size(b, "head_dim");
    ag_config_set_number(b, "gguf.query_scale",
                         sqrt((double)assumed / (double)ag_config_size(b, "query_pre_attn_scalar")));
    if (ag_config_has(b, "layer_types")) return;
    for (size_t layer = 0; layer < ag_config_size(b, "num_hidden_layers"); layer++)
        ag_config_set_string(b, ag_config_item(b, "layer_types", layer),
                             (layer + 1) % ag_config_size(b, "sliding_window_pattern") ? "sliding_attention"
                                                                                       : "full_attention");
}

const ag_family ag__gemma3_text_family = {
    .size         = sizeof(ag_family),
    .model_type   = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .keys         = "{\"head_dim\": 256, \"hidden_act\": \"gelu_pytorch_tanh\","
                    " \"tie_word_embeddings\": true, \"max_position_embeddings\": 131072,"
                    " \"query_pre_attn_scalar\": 256, \"sliding_window\": 4096,"
                    " \"sliding_window_pattern\": 6, \"rope_theta\": 1000000,"
                    " \"rope_local_base_freq\": 10000, \"attention_bias\": null,"
                    " \"final_logit_softcapping\": null, \"attn_logit_softcapping\": null,"
                    " \"use_bidirectional_attention\": null, \"cache_implementation\": null}",
    .renamed_keys = "{\"hidden_act\": \"hidden_activation\"}",
    .configure    = configure,
    .flags        = AG_FAMILY_WHOLE_HEADS,
    .gguf         = "{\"architecture\": \"gemma3\", \"windows\": true,"
                    " \"query_scalar\": \"query_pre_attn_scalar\","
                    " \"requires\": {\"hidden_act\": [\"gelu_pytorch_tanh\", \"gelu_new\"]},"
                    " \"tensors\": {\"post_attention_layernorm\": \"post_attention_norm\"},"
                    " \"metadata\": {\"final_logit_softcapping\": \"final_logit_softcapping\"}}",
};
