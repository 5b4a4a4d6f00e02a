/* Programs that public projects saw a Mac refuse, although anegrad's rule checker only warns of them or
 * passes them. This reads the text by itself, and shares no rule with the checker. */
#include "standin/internal.h"

static bool is_op(const ag__mil_statement *statement, const char *op) {
    return statement && strcmp(statement->op, op) == 0;
}

static const ag__mil_statement *maker_of(const ag__mil_statement *statement, const char *key) {
    const ag__mil_node *operand = ag__mil_find(statement->arguments, key);
    return operand && operand->decl ? operand->decl->statement : NULL;
}

static size_t width_of(const ag__mil_type *type) {
    return type && type->rank ? type->dim[type->rank - 1] : 1;
}

static const char *undisputed(const ag__mil_statement *statement) {
    const ag__mil_type *x = ag__mil_type_of(ag__mil_find(statement->arguments, "x"));
    if (is_op(statement, "conv") && x && x->rank > 1 && x->dim[1] >= 32000)
        return "a conv with 32000 input channels"; /* maderix/ANE */
    if (is_op(maker_of(statement, "x"), "square") && is_op(statement, "sigmoid") && width_of(x) % 128 > 64)
        return "square before a non-linearity"; /* sbryngelson/ANEForge */
    if (settings.macos < 15 &&
        (is_op(statement, "constexpr_blockwise_shift_scale") || is_op(statement, "tensor_buffer_to_tensor")))
        return "an op that the opset lacks";
    return NULL;
}

static bool is_constant(const ag__mil_statement *statement) {
    return statement && strncmp(statement->op, "const", 5) == 0;
}

static const char *disputed(const ag__mil_statement *statement) {
    const ag__mil_type *weight = ag__mil_type_of(ag__mil_find(statement->arguments, "weight"));
    if (settings.chip == 4 && is_op(statement, "conv") && ag__mil_find(statement->arguments, "bias"))
        return "a conv with a bias";                                          /* mechramc/Orion */
    if (settings.chip == 4 && is_op(statement, "silu")) return "the silu op"; /* mechramc/Orion */
    const ag__mil_type *scale = ag__mil_type_of(ag__mil_find(statement->attributes, "scale"));
    if (settings.chip == 5 && is_op(statement, "constexpr_affine_dequantize") && scale && scale->rank > 0)
        return "InvalidMILProgram: a scale for each channel"; /* True2456/qwen-ane */
    if (is_op(statement, "rsqrt") || is_op(statement, "reduce_mean"))
        return "rsqrt or reduce_mean"; /* christopherkarani/Espresso */
    if (is_op(statement, "sqrt") && is_op(maker_of(statement, "x"), "reduce_sum"))
        return "sqrt after a reduction"; /* ncdrone/rustane */
    if (settings.chip == 1 && is_op(statement, "matmul") &&
        (is_op(maker_of(statement, "x"), "const") || is_op(maker_of(statement, "y"), "const")))
        return "matmul with a constant operand"; /* imperatormk/ane-train */
    if (settings.chip == 1 && is_op(statement, "conv") && !is_constant(maker_of(statement, "weight")) &&
        weight && ag__mil_type_size(weight) >= (size_t)128 * 128)
        return "a large conv with a run-time weight"; /* imperatormk/ane-train, which gives no size */
    return NULL;
}

const char *compile_refusal(const ag__mil_function *function) {
    const char *reason = NULL;
    for (const ag__mil_statement *s = function->statements; s && !reason; s = s->next) {
        reason = is_op(s, settings.reject_op) ? "this op is rejected" : undisputed(s);
        if (!reason && settings.disputed) reason = disputed(s);
    }
    return reason;
}

const char *evaluation_refusal(const ag__mil_function *function) {
    if (!settings.disputed) return NULL;
    for (const ag__mil_decl *input = function->inputs; input; input = input->next)
        if (width_of(input->type) < 64) return "a port under 64 wide"; /* computer-graphics-tools/ane */
    for (const ag__mil_statement *s = function->statements; s; s = s->next) {
        size_t width = is_op(s, "softmax") ? width_of(s->results->type) : 1;
        if (width & (width - 1))
            return "a softmax length that is no power of two"; /* christopherkarani/Espresso */
    }
    return NULL;
}
