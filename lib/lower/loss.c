/* The cross-entropy of each token's logits x [V,N] against its target. */
#include "graph/builder.h"
#include "lower/passes.h"

static void forward(ag_builder *b) {
    ag__op loss      = {.code = AG__OP_LOSS, .n_operands = 3, .operands = {ag_input(b, "x").id}};
    loss.operands[1] = ag__unary(b->func, AG__OP_LOG_SUM_EXP, loss.operands[0]);
    loss.operands[2] = ag__builder_feed(b, AG__TARGETS, 1, b->seq);
    ag_output(b, "y", (ag_val){ag__emit(b->func, loss)});
}

const ag_node_type ag__cross_entropy_node = {
    .size = sizeof(ag_node_type), .name = "cross_entropy", .forward = forward, .forward_kernel = "loss"};
