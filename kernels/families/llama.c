/* Llama 2 and 3, and SmolLM2: the built-in nodes as they are. */
#include "builtin.h"

const ag_family ag__llama_family = {
    .size         = sizeof(ag_family),
    .model_type   = "llama",
    .architecture = "LlamaForCausalLM",
    .keys         = "{\"attention_bias\": null, \"mlp_bias\": null}",
    .flags        = AG_FAMILY_WHOLE_HEADS,
    .gguf         = "{\"architecture\": \"llama\", \"interleaves_rope\": true,"
                    " \"rope_factors\": [\"llama3\", \"longrope\"], \"biases\": [\"attn_q\","
                    " \"attn_k\", \"attn_v\", \"attn_output\", \"ffn_gate\", \"ffn_up\", \"ffn_down\"]}",
};
