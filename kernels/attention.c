/* Grouped-query attention.   x, y [D,N]   Wq [H d,D]   Wk, Wv [KV d,D]   Wo [D,H d]
 *
 * The derived backward pass is cut at the attention op, into kSdpaBwd1, kSdpaBwd2 and kQKVb. */
#include "builtin.h"

static void declare(ag_builder *b) {
    size_t dim      = ag_config_size(b, "hidden_size");
    size_t head_dim = ag_config_size(b, "head_dim");
    size_t q_dim    = ag_config_size(b, "num_attention_heads") * head_dim;
    size_t kv_dim   = ag_config_size(b, "num_key_value_heads") * head_dim;
    int    qkv_bias = ag_config_flag(b, "qkv_bias");

    ag_declare_norm(b, "input_layernorm", dim);
    ag_declare_linear(b, "self_attn.q_proj", q_dim, dim, qkv_bias);
    ag_declare_linear(b, "self_attn.k_proj", kv_dim, dim, qkv_bias);
    ag_declare_linear(b, "self_attn.v_proj", kv_dim, dim, qkv_bias);
    ag_declare_linear(b, "self_attn.o_proj", dim, q_dim, ag_config_flag(b, "o_bias"));
    if (ag_config_flag(b, "qk_norm")) {
        ag_declare_norm(b, "self_attn.q_norm", head_dim);
        ag_declare_norm(b, "self_attn.k_norm", head_dim);
    }
}

static void forward(ag_builder *b) {
    double epsilon = ag_config_number(b, "rms_norm_eps", 1e-6);

    ag_val n = ag_rms_norm(b, "input_layernorm", ag_input(b, "x"), epsilon);
    ag_val q = ag_linear(b, "self_attn.q_proj", n);
    ag_val k = ag_linear(b, "self_attn.k_proj", n);
    ag_val v = ag_linear(b, "self_attn.v_proj", n);
    if (ag_config_flag(b, "qk_norm")) {
        q = ag_rms_norm(b, "self_attn.q_norm", q, epsilon);
        k = ag_rms_norm(b, "self_attn.k_norm", k, epsilon);
    }
    ag_val a = ag_attention(b, ag_rope(b, q), ag_rope(b, k), v, ag_config_size(b, "num_attention_heads"));
    ag_output(b, "y", ag_linear(b, "self_attn.o_proj", a));
}

const ag_node_type ag__attention_node = {
    .size            = sizeof(ag_node_type),
    .name            = "attention",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kFwdAttn",
    .backward_kernel = "kQKVb",
};
