#include "samples.h"

#include <string.h>

/* ---- Two experts behind a softmax router, after a LayerNorm ---- */

static void declare_experts(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    ag_declare_vector(b, "experts.gain", dim, 1);
    ag_declare_vector(b, "experts.scale", 1, ag_config_number(b, "expert_scale", 0.75));
    ag_declare_linear(b, "experts.router", 2, dim, 1);
    ag_declare_linear(b, "experts.up", 2 * hidden, dim, 0);
    ag_declare_linear(b, "experts.down", dim, 2 * hidden, 0);
    ag_declare_linear(b, "experts.bypass", dim, dim, 0);
}

static ag_val channel_mean(ag_builder *b, ag_val x) {
    return ag_sum(b, ag_scale(b, x, 1 / (double)ag_dim(b, x, 1)), 1);
}

static ag_val layer_norm(ag_builder *b, ag_val x) {
    ag_val centred  = ag_sub(b, x, channel_mean(b, x));
    ag_val variance = ag_add(b, channel_mean(b, ag_pow(b, centred, 2)), ag_scalar(b, 1e-2));
    return ag_div(b, centred, ag_pow(b, variance, 0.5));
}

/* [1,R,1,C] as the matrix [1,1,R,C], and back. */
static ag_val flip(ag_builder *b, ag_val x) {
    return ag_transpose(b, x, 1, 2);
}

static void experts(ag_builder *b) {
    size_t hidden = ag_config_size(b, "intermediate_size");
    ag_val n      = ag_mul(b, layer_norm(b, ag_input(b, "x")), ag_param(b, "experts.gain"));
    ag_val shares = ag_softmax(b, ag_linear(b, "experts.router", n), 1);
    ag_val h      = ag_linear(b, "experts.up", n);
    ag_val first  = ag_mul(b, ag_silu(b, ag_slice(b, h, 1, 0, hidden)), ag_slice(b, shares, 1, 0, 1));
    ag_val second = ag_mul(b, ag_tanh(b, ag_slice(b, h, 1, hidden, hidden)), ag_slice(b, shares, 1, 1, 1));
    ag_val mixed  = ag_linear(b, "experts.down", ag_concat(b, first, second, 1));
    ag_val bypass = ag_matmul(b, flip(b, ag_param(b, "experts.bypass.weight")), flip(b, n));
    bypass        = ag_reshape(b, bypass, 1, ag_dim(b, n, 1), 1, ag_dim(b, n, 3));
    ag_val scale  = ag_sigmoid(b, ag_param(b, "experts.scale"));
    ag_output(b, "y", ag_mul(b, ag_add(b, mixed, bypass), scale));
}

const ag_node_type experts_node = {sizeof(ag_node_type), "experts", declare_experts, .forward = experts};

/* ---- Attention with one key head and a gate, and no norm ---- */

static void declare_gated_heads(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), head_dim = ag_config_size(b, "head_dim");
    ag_declare_linear(b, "heads.qkv", 4 * head_dim, dim, 0);
    ag_declare_linear(b, "heads.gate", 2 * head_dim, dim, 1);
    ag_declare_linear(b, "heads.out", dim, 2 * head_dim, 0);
}

static void gated_heads(ag_builder *b) {
    size_t d = ag_config_size(b, "head_dim");
    ag_val x = ag_input(b, "x"), qkv = ag_linear(b, "heads.qkv", x);
    ag_val q = ag_rope(b, ag_slice(b, qkv, 1, 0, 2 * d)), k = ag_rope(b, ag_slice(b, qkv, 1, 2 * d, d));
    ag_val a = ag_attention(b, q, k, ag_slice(b, qkv, 1, 3 * d, d), 2);
    ag_output(b, "y", ag_linear(b, "heads.out", ag_mul(b, a, ag_sigmoid(b, ag_linear(b, "heads.gate", x)))));
}

const ag_node_type gated_heads_node = {sizeof(ag_node_type), "gated_heads", declare_gated_heads,
                                       .forward = gated_heads};

/* ---- The two ends ---- */

static void declare_scaled_embedding(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "model.embed_tokens", ag_config_size(b, "vocab_size"), dim, 0);
    ag_declare_vector(b, "model.embed_scale", dim, 1.5);
}

static void scaled_embedding(ag_builder *b) {
    ag_output(b, "y", ag_mul(b, ag_embed(b, "model.embed_tokens"), ag_param(b, "model.embed_scale")));
}

const ag_node_type scaled_embedding_node = {sizeof(ag_node_type), "scaled_embedding",
                                            declare_scaled_embedding, .forward = scaled_embedding};

static void declare_capped_head(ag_builder *b) {
    ag_declare_linear(b, "lm_head", ag_config_size(b, "vocab_size"), ag_config_size(b, "hidden_size"), 1);
}

static void capped_head(ag_builder *b) {
    ag_val logits = ag_linear(b, "lm_head", ag_input(b, "x"));
    ag_output(b, "logits", ag_scale(b, ag_tanh(b, ag_scale(b, logits, 0.25)), 4));
}

const ag_node_type capped_head_node = {sizeof(ag_node_type), "capped_head", declare_capped_head,
                                       .forward = capped_head};

/* ---- y = gain * s, with s = sigmoid(W x + bias) ---- */

static void declare_gate(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "gate", dim, dim, 1);
    ag_declare_vector(b, "gain", dim, 1);
}

static void gate(ag_builder *b) {
    ag_val s = ag_sigmoid(b, ag_linear(b, "gate", ag_input(b, "x")));
    ag_output(b, "s", s);
    ag_output(b, "y", ag_mul(b, ag_param(b, "gain"), s));
}

static void give(ag_builder *b, const char *name, ag_val gradient) {
    const char *spoilt = ag_builder_user(b);
    ag_output(b, name, spoilt && strcmp(spoilt, name) == 0 ? ag_scale(b, gradient, 1.03) : gradient);
}

static void gate_backward(ag_builder *b) {
    ag_val dy = ag_input(b, "dy"), s = ag_input(b, "s");
    ag_val slope = ag_mul(b, s, ag_sub(b, ag_scalar(b, 1), s));
    ag_val dh    = ag_mul(b, ag_mul(b, dy, ag_param(b, "gain")), slope);
    ag_val w_t   = ag_transpose(b, flip(b, ag_param(b, "gate.weight")), 2, 3);
    ag_val x_t   = ag_transpose(b, flip(b, ag_input(b, "x")), 2, 3);
    give(b, "dx", flip(b, ag_matmul(b, w_t, flip(b, dh))));
    give(b, "gate.weight", flip(b, ag_matmul(b, flip(b, dh), x_t)));
    give(b, "gate.bias", ag_sum(b, dh, 3));
    give(b, "gain", ag_sum(b, ag_mul(b, dy, s), 3));
}

const ag_node_type derived_node = {sizeof(ag_node_type), "derived", declare_gate, .forward = gate};
const ag_node_type written_node = {sizeof(ag_node_type), "written", declare_gate, gate,
                                   .backward = gate_backward};
