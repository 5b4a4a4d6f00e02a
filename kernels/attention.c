/* Grouped-query attention.   x, y [D,N]   Wq [H d,D]   Wk, Wv [KV d,D]   Wo [D,H d]
 *
 * The derived backward pass is cut at the attention op, into kSdpaBwd1, kSdpaBwd2 and kQKVb. */
#include "builtin.h"

#include <string.h>

static const char *norm_before(ag_builder *b) {
    return ag_config_string(b, "builtin.norm_before_attention", "input_layernorm");
}

static const char *norm_after(ag_builder *b) {
    return ag_config_string(b, "builtin.norm_after_attention", "");
}

/* The channels of all the query heads, or of all the key heads. */
static size_t channels_of(ag_builder *b, const char *heads) {
    return ag_config_size(b, heads) * ag_config_size(b, "head_dim");
}

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), head_dim = ag_config_size(b, "head_dim");
    size_t q_dim = channels_of(b, "num_attention_heads"), kv_dim = channels_of(b, "num_key_value_heads");
    int    qkv_bias = ag_config_flag(b, "qkv_bias");

    ag__declare_block_norm(b, norm_before(b), dim);
    if (ag_config_flag(b, "builtin.fused_projections")) {
        ag_declare_linear(b, "self_attn.qkv_proj", q_dim + 2 * kv_dim, dim, qkv_bias);
    } else {
        ag_declare_linear(b, "self_attn.q_proj", q_dim, dim, qkv_bias);
        ag_declare_linear(b, "self_attn.k_proj", kv_dim, dim, qkv_bias);
        ag_declare_linear(b, "self_attn.v_proj", kv_dim, dim, qkv_bias);
    }
    ag_declare_linear(b, "self_attn.o_proj", dim, q_dim, ag_config_flag(b, "o_bias"));
    if (ag_config_flag(b, "qk_norm")) {
        int across_heads = ag_config_flag(b, "builtin.qk_norm_across_heads");
        ag__declare_block_norm(b, "self_attn.q_norm", across_heads ? q_dim : head_dim);
        ag__declare_block_norm(b, "self_attn.k_norm", across_heads ? kv_dim : head_dim);
    }
    ag__declare_block_norm(b, norm_after(b), dim);
}

static void project(ag_builder *b, ag_val n, ag_val *q, ag_val *k, ag_val *v) {
    if (ag_config_flag(b, "builtin.fused_projections")) {
        size_t q_dim = channels_of(b, "num_attention_heads"), kv_dim = channels_of(b, "num_key_value_heads");
        ag_val qkv = ag_linear(b, "self_attn.qkv_proj", n);
        *q         = ag_slice(b, qkv, 1, 0, q_dim);
        *k         = ag_slice(b, qkv, 1, q_dim, kv_dim);
        *v         = ag_slice(b, qkv, 1, q_dim + kv_dim, kv_dim);
    } else {
        *q = ag_linear(b, "self_attn.q_proj", n);
        *k = ag_linear(b, "self_attn.k_proj", n);
        *v = ag_linear(b, "self_attn.v_proj", n);
    }
}

static void forward(ag_builder *b) {
    size_t layer = (size_t)ag_builder_layer(b);
    ag_val q, k, v;
    project(b, ag__block_norm(b, norm_before(b), ag_input(b, "x")), &q, &k, &v);
    if (ag_config_flag(b, "qk_norm")) {
        q = ag__block_norm(b, "self_attn.q_norm", q);
        k = ag__block_norm(b, "self_attn.k_norm", k);
    }
    if (!ag_config_flag(b, ag_config_item(b, "builtin.skip_rope", layer))) {
        q = ag_rope(b, q);
        k = ag_rope(b, k);
    }
    ag_attention_options attention = AG_INIT(ag_attention_options);
    attention.n_heads              = ag_config_size(b, "num_attention_heads");
    attention.scale                = ag_config_number(b, "builtin.attention_scale", 0);
    if (strcmp(ag_config_string(b, ag_config_item(b, "layer_types", layer), ""), "sliding_attention") == 0)
        attention.window = ag_config_size(b, "sliding_window");

    ag_val y = ag_linear(b, "self_attn.o_proj", ag_attention_with(b, q, k, v, &attention));
    y        = ag__block_norm(b, norm_after(b), y);
    ag_output(b, "y", ag_scale(b, y, ag_config_number(b, "builtin.residual_scale", 1)));
}

const ag_node_type ag__attention_node = {
    .size            = sizeof(ag_node_type),
    .name            = "attention",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kFwdAttn",
    .backward_kernel = "kQKVb",
};
