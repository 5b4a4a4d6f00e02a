/* Starts the residual stream: each token's row of the table.   table [V,D]   y [D,N] */
#include "builtin.h"

static void declare(ag_builder *b) {
    size_t vocab = ag_config_size(b, "vocab_size"), dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "model.embed_tokens", vocab, dim, 0);
}

static void forward(ag_builder *b) {
    ag_val rows = ag_embed(b, "model.embed_tokens");
    ag_output(b, "y", ag_scale(b, rows, ag_config_number(b, "builtin.embedding_scale", 1)));
}

const ag_node_type ag__embedding_node = {
    .size    = sizeof(ag_node_type),
    .name    = "embedding",
    .declare = declare,
    .forward = forward,
    .layer   = AG_EMBEDDING,
};
