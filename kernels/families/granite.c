/* Granite, dense: Llama with four constant scales. */
#include "builtin.h"

static double positive(ag_builder *b, const char *key) {
    double value = ag_config_number(b, key, 1);
    if (value <= 0) ag_builder_fail(b, AG_ERR_FILE, "\"%s\" must be above 0, not %g", key, value);
    return value;
}

static void configure(ag_builder *b) {
    ag_config_set_number(b, "builtin.embedding_scale", positive(b, "embedding_multiplier"));
    ag_config_set_number(b, "builtin.residual_scale", positive(b, "residual_multiplier"));
    ag_config_set_number(b, "builtin.attention_scale", positive(b, "attention_multiplier"));
    ag_config_set_number(b, "builtin.logit_scale", 1 / positive(b, "logits_scaling"));
}

const ag_family ag__granite_family = {
    .size         = sizeof(ag_family),
    .model_type   = "granite",
    .architecture = "GraniteForCausalLM",
    .keys         = "{\"embedding_multiplier\": 1, \"residual_multiplier\": 1,"
                    " \"attention_multiplier\": 1, \"logits_scaling\": 1, \"attention_bias\": null,"
                    " \"mlp_bias\": null}",
    .configure    = configure,
    .gguf         = "{\"architecture\": \"granite\", \"interleaves_rope\": true,"
                    " \"rope_factors\": [\"llama3\", \"longrope\"], \"biases\": [\"attn_q\","
                    " \"attn_k\", \"attn_v\", \"attn_output\", \"ffn_gate\", \"ffn_up\", \"ffn_down\"],"
                    " \"fixed_metadata\": {\"rope.scaling.finetuned\": 1},"
                    " \"metadata\": {\"embedding_scale\": \"embedding_multiplier\","
                    " \"residual_scale\": \"residual_multiplier\","
                    " \"attention.scale\": \"attention_multiplier\","
                    " \"logit_scale\": \"logits_scaling\"}}",
};
