/* Scores the whole vocabulary: logits = W RMSNorm(x).   x [D,N]   W [V,D]   logits [V,N] */
#include "builtin.h"

static const char *weight_name(ag_builder *b) {
    return ag_config_flag(b, "tie_word_embeddings") ? "model.embed_tokens" : "lm_head";
}

static void declare(ag_builder *b) {
    size_t vocab = ag_config_size(b, "vocab_size"), dim = ag_config_size(b, "hidden_size");
    ag_declare_norm(b, "model.norm", dim);
    ag_declare_linear(b, weight_name(b), vocab, dim, 0);
}

static void forward(ag_builder *b) {
    ag_val n = ag_rms_norm(b, "model.norm", ag_input(b, "x"), ag_config_number(b, "rms_norm_eps", 1e-6));
    ag_output(b, "logits", ag_linear(b, weight_name(b), n));
}

const ag_node_type ag__head_node = {
    .size            = sizeof(ag_node_type),
    .name            = "head",
    .declare         = declare,
    .forward         = forward,
    .forward_kernel  = "kHead",
    .backward_kernel = "kHeadBwd",
};
