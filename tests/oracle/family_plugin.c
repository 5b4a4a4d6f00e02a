/* A family that anegrad lacks, added from outside: StarCoder2. It has LayerNorm, a GELU block with no gate,
 * and a sliding window in every layer. */
#include <anegrad/family.h>

static ag_val layer_norm(ag_builder *b, const char *name) {
    return ag_layer_norm(b, name, ag_input(b, "x"), ag_config_number(b, "rms_norm_eps", 0));
}

static void declare_attention(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), head_dim = ag_config_size(b, "head_dim");
    size_t q_dim  = ag_config_size(b, "num_attention_heads") * head_dim;
    size_t kv_dim = ag_config_size(b, "num_key_value_heads") * head_dim;
    int    bias   = ag_config_flag(b, "use_bias");
    ag_declare_layer_norm(b, "input_layernorm", dim);
    ag_declare_linear(b, "self_attn.q_proj", q_dim, dim, bias);
    ag_declare_linear(b, "self_attn.k_proj", kv_dim, dim, bias);
    ag_declare_linear(b, "self_attn.v_proj", kv_dim, dim, bias);
    ag_declare_linear(b, "self_attn.o_proj", dim, q_dim, bias);
}

static void attention(ag_builder *b) {
    ag_attention_options options = {sizeof options, .n_heads = ag_config_size(b, "num_attention_heads")};
    options.window               = (size_t)ag_config_number(b, "sliding_window", 0);
    ag_val n                     = layer_norm(b, "input_layernorm");
    ag_val q                     = ag_rope(b, ag_linear(b, "self_attn.q_proj", n));
    ag_val k                     = ag_rope(b, ag_linear(b, "self_attn.k_proj", n));
    ag_val v                     = ag_linear(b, "self_attn.v_proj", n);
    ag_output(b, "y", ag_linear(b, "self_attn.o_proj", ag_attention_with(b, q, k, v, &options)));
}

static void declare_ffn(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    ag_declare_layer_norm(b, "post_attention_layernorm", dim);
    ag_declare_linear(b, "mlp.c_fc", hidden, dim, ag_config_flag(b, "use_bias"));
    ag_declare_linear(b, "mlp.c_proj", dim, hidden, ag_config_flag(b, "use_bias"));
}

static void ffn(ag_builder *b) {
    ag_val h = ag_linear(b, "mlp.c_fc", layer_norm(b, "post_attention_layernorm"));
    ag_output(b, "y", ag_linear(b, "mlp.c_proj", ag_activation(b, ag_config_string(b, "hidden_act", ""), h)));
}

static void declare_head(ag_builder *b) {
    ag_declare_layer_norm(b, "model.norm", ag_config_size(b, "hidden_size"));
}

static void head(ag_builder *b) {
    ag_output(b, "logits", ag_linear(b, "model.embed_tokens", layer_norm(b, "model.norm")));
}

/* All of it is on the stack, since the registry must copy it. */
ag_status ag_plugin_register(ag_registry *registry) {
    ag_family family = {
        .size         = sizeof family,
        .model_type   = "starcoder2",
        .architecture = "Starcoder2ForCausalLM",
        .keys         = "{\"use_bias\": true, \"sliding_window\": null, \"tie_word_embeddings\": true,"
                        " \"rms_norm_eps\": 1e-5, \"hidden_act\": \"gelu_pytorch_tanh\"}",
        .renamed_keys = "{\"rms_norm_eps\": \"norm_epsilon\"}",
        .attention =
            &(ag_node_type){sizeof(ag_node_type), .declare = declare_attention, .forward = attention},
        .ffn  = &(ag_node_type){sizeof(ag_node_type), .declare = declare_ffn, .forward = ffn},
        .head = &(ag_node_type){sizeof(ag_node_type), .declare = declare_head, .forward = head},
    };
    return ag_registry_add_family(registry, &family);
}
