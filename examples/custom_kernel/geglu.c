/* GeGLU: y = W2 (gelu(W1 n) * W3 n), with n = RMSNorm(x).   x, y [D,N]   W1, W3 [F,D]   W2 [D,F]
 * Only the forward pass is written. The backward kernel, its taps and dW are derived from it. */
#include <anegrad/kernel.h>

/* gelu_pytorch_tanh: x / 2 (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) */
static ag_val gelu(ag_builder *b, ag_val x) {
    ag_val cubic = ag_add(b, x, ag_scale(b, ag_pow(b, x, 3), 0.044715));
    ag_val gate  = ag_add(b, ag_scalar(b, 1), ag_tanh(b, ag_scale(b, cubic, 0.7978845608028654)));
    return ag_mul(b, ag_scale(b, x, 0.5), gate);
}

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
    ag_output(b, "y", ag_linear(b, "mlp.down_proj", ag_mul(b, gelu(b, h1), h3)));
}

const ag_node_type geglu_node = {
    .size    = sizeof(ag_node_type),
    .name    = "geglu",
    .declare = declare,
    .forward = forward,
};
