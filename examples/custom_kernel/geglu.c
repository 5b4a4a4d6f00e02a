/* GeGLU: y = W2 (gelu(W1 n) * W3 n), with n = RMSNorm(x).   x, y [D,N]   W1, W3 [F,D]   W2 [D,F]
 * Only the forward pass is written. The backward kernel, its saved activations and dW are derived from it. */
#include <anegrad/kernel.h>

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size"), hidden = ag_config_size(b, "intermediate_size");
    ag_declare_norm(b, "post_attention_layernorm", dim);
    ag_declare_linear(b, "mlp.gate_proj", hidden, dim, 0);
    ag_declare_linear(b, "mlp.up_proj", hidden, dim, 0);
    ag_declare_linear(b, "mlp.down_proj", dim, hidden, 0);
}

static void forward(ag_builder *b) {
    double epsilon = ag_config_number(b, "rms_norm_eps", 1e-6);

    ag_val n  = ag_rms_norm(b, "post_attention_layernorm", ag_input(b, "x"), epsilon);
    ag_val h1 = ag_linear(b, "mlp.gate_proj", n);
    ag_val h3 = ag_linear(b, "mlp.up_proj", n);
    ag_output(b, "y", ag_linear(b, "mlp.down_proj", ag_mul(b, ag_gelu_tanh(b, h1), h3)));
}

const ag_node_type geglu_node = {
    .size    = sizeof(ag_node_type),
    .name    = "geglu",
    .declare = declare,
    .forward = forward,
};
