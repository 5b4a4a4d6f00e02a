/* The gated feed-forward block: y = W2 (act(W1 n) * W3 n), with n = RMSNorm(x). With SiLU this is SwiGLU.
 *   x, y [D,N]   W1, W3 [F,D]   W2 [D,F] */
#include "builtin.h"

static const char *norm_before(ag_builder *b) {
    return ag_config_string(b, "builtin.norm_before_ffn", "post_attention_layernorm");
}

static const char *norm_after(ag_builder *b) {
    return ag_config_string(b, "builtin.norm_after_ffn", "");
}

static ag_val activation(ag_builder *b, ag_val x) {
    return ag_activation(b, ag_config_string(b, "hidden_act", "silu"), x);
}

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    int    bias = ag_config_flag(b, "mlp_bias");

    activation(b, ag_scalar(b, 0)); /* refuses an unknown one as the model is made */
    ag__declare_block_norm(b, norm_before(b), dim);
    if (ag_config_flag(b, "builtin.fused_projections")) {
        ag_declare_linear(b, "mlp.gate_up_proj", 2 * hidden, dim, bias);
    } else {
        ag_declare_linear(b, "mlp.gate_proj", hidden, dim, bias);
        ag_declare_linear(b, "mlp.up_proj", hidden, dim, bias);
    }
    ag_declare_linear(b, "mlp.down_proj", dim, hidden, bias);
    ag__declare_block_norm(b, norm_after(b), dim);
}

static void forward(ag_builder *b) {
    ag_val n = ag__block_norm(b, norm_before(b), ag_input(b, "x")), h1, h3;
    if (ag_config_flag(b, "builtin.fused_projections")) {
        size_t hidden = ag_config_size(b, "intermediate_size");
        ag_val both   = ag_linear(b, "mlp.gate_up_proj", n);
        h1            = ag_slice(b, both, 1, 0, hidden);
        h3            = ag_slice(b, both, 1, hidden, hidden);
    } else {
        h1 = ag_linear(b, "mlp.gate_proj", n);
        h3 = ag_linear(b, "mlp.up_proj", n);
    }
    ag_val y = ag_linear(b, "mlp.down_proj", ag_mul(b, activation(b, h1), h3));
    y        = ag__block_norm(b, norm_after(b), y);
    ag_output(b, "y", ag_scale(b, y, ag_config_number(b, "builtin.residual_scale", 1)));
}

const ag_node_type ag__ffn_node = {
    .size            = sizeof(ag_node_type),
    .name            = "ffn",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kFwdFFN",
    .backward_kernel = "kFFNBwd",
};
