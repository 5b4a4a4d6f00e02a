/* Scores the whole vocabulary: logits = W RMSNorm(x).   x [D,N]   W [V,D]   logits [V,N] */
#include "builtin.h"

static const char *weight_name(ag_builder *b) {
    return ag_config_flag(b, "tie_word_embeddings") ? "model.embed_tokens" : "lm_head";
}

static void declare(ag_builder *b) {
    size_t vocab = ag_config_size(b, "vocab_size"), dim = ag_config_size(b, "hidden_size");
    ag__declare_block_norm(b, "model.norm", dim);
    ag_declare_linear(b, weight_name(b), vocab, dim, 0);
}

static void forward(ag_builder *b) {
    double scale = ag_config_number(b, "builtin.logit_scale", 1);
    double cap   = ag_config_number(b, "builtin.logit_soft_cap", 0);

    /* The scales go before the matmul, where there are D values to a token and not V. */
    ag_val n      = ag__block_norm(b, "model.norm", ag_input(b, "x"));
    ag_val logits = ag_linear(b, weight_name(b), ag_scale(b, n, cap > 0 ? scale / cap : scale));
    ag_output(b, "logits", cap > 0 ? ag_scale(b, ag_tanh(b, logits), cap) : logits);
}

const ag_node_type ag__head_node = {
    .size            = sizeof(ag_node_type),
    .name            = "head",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kHead",
    .backward_kernel = "kHeadBwd",
    .layer           = AG_HEAD,
};
