/* SwiGLU: y = W2 (silu(W1 n) * W3 n), with n = RMSNorm(x).   x, y [D,N]   W1, W3 [F,D]   W2 [D,F] */
#include "builtin.h"

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    int    bias = ag_config_flag(b, "mlp_bias");

    ag_declare_norm(b, "post_attention_layernorm", dim);
    ag_declare_linear(b, "mlp.gate_proj", hidden, dim, bias);
    ag_declare_linear(b, "mlp.up_proj", hidden, dim, bias);
    ag_declare_linear(b, "mlp.down_proj", dim, hidden, bias);
}

static void forward(ag_builder *b) {
    double epsilon = ag_config_number(b, "rms_norm_eps", 1e-6);

    ag_val n  = ag_rms_norm(b, "post_attention_layernorm", ag_input(b, "x"), epsilon);
    ag_val h1 = ag_linear(b, "mlp.gate_proj", n);
    ag_val h3 = ag_linear(b, "mlp.up_proj", n);
    ag_output(b, "y", ag_linear(b, "mlp.down_proj", ag_mul(b, ag_silu(b, h1), h3)));
}

const ag_node_type ag__ffn_node = {
    .size            = sizeof(ag_node_type),
    .name            = "ffn",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kFwdFFN",
    .backward_kernel = "kFFNBwd",
};
