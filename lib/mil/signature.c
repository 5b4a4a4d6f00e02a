/* Names and types are those of coremltools, converters/mil/mil/ops/defs. */
#include "mil/signature.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

/* A parameter is "name", then ":kind" unless it is a tensor, then "?" if it can be left out. */
static const struct {
    const char *ops, *parameters;
} signatures[] = {
    {"const", ""},
    {"add sub mul pow real_div maximum minimum equal not_equal less less_equal greater greater_equal", "x y"},
    {"identity sigmoid tanh silu relu exp abs sqrt square sin cos erf", "x"},
    {"rsqrt log inverse", "x epsilon:f"},
    {"gelu", "x mode:s"},
    {"clip", "x alpha:f beta:f"},
    {"cast", "x dtype:s"},
    {"select", "cond a b"},
    {"conv", "x weight strides:I pad_type:s pad:I dilations:I groups:i bias?"},
    {"matmul", "x y transpose_x:b transpose_y:b"},
    {"linear", "x weight bias"},
    {"softmax", "x axis:i"},
    {"reduce_sum reduce_mean reduce_max reduce_min reduce_l2_norm reduce_sum_square", "x axes:I keep_dims:b"},
    {"layer_norm", "x axes:I epsilon:f gamma? beta?"},
    {"scaled_dot_product_attention", "query key value attn_mask?"},
    {"reshape", "x shape:I"},
    {"expand_dims", "x axes:I"},
    {"squeeze", "x axes:I?"},
    {"transpose", "x perm:I"},
    {"concat", "values:T axis:i interleave:b"},
    {"stack", "values:T axis:i"},
    {"slice_by_size", "x begin:I size:I"},
    {"slice_by_index", "x begin:I end:I stride:I? begin_mask:B? end_mask:B? squeeze_mask:B?"},
    {"split", "x axis:i num_splits:i? split_sizes:I?"},
    {"tile", "x reps:I"},
    {"quantize", "input scale output_dtype:s zero_point? axis:i?"},
    {"dequantize", "input scale zero_point? axis:i?"},
    {"constexpr_blockwise_shift_scale", "data scale offset?"},
    {"tensor_buffer_to_tensor", "input"},
};

/* The first row that lists an op counts. An op with a signature and no row is unproven. */
static const struct {
    ag__mil_standing standing;
    const char      *ops;
} standings[] = {
    {AG__MIL_PROVEN, "const conv matmul add sub mul pow sigmoid softmax reduce_sum reshape transpose "
                     "slice_by_size concat"},
    {AG__MIL_STATE_OP, "read_state write_state slice_update"},
    {AG__MIL_INDEXING_OP, "gather gather_along_axis gather_nd one_hot scatter scatter_along_axis scatter_nd"},
    {AG__MIL_FAILS, "cond while_loop make_list list_gather list_length list_read list_scatter list_write "
                    "reduce_prod cumsum logical_and logical_or logical_xor constexpr_cast"},
    {AG__MIL_UNPROVEN,
     "acos affine argsort asin atan atanh avg_pool band_part batch_norm batch_to_space ceil clamped_relu "
     "classify constexpr_affine_dequantize constexpr_lut_to_dense constexpr_lut_to_sparse "
     "constexpr_sparse_blockwise_shift_scale constexpr_sparse_to_dense conv_quantized conv_transpose cosh "
     "crop crop_resize depth_to_space einsum elu exp2 fill fill_like flatten2d floor floor_div gru "
     "instance_norm l2_norm l2_pool leaky_relu linear_activation local_response_norm logical_not lstm "
     "max_pool mod non_maximum_suppression non_zero pad pixel_shuffle pixel_unshuffle prelu "
     "random_bernoulli random_categorical random_normal random_uniform range_1d reduce_argmax "
     "reduce_argmin reduce_l1_norm reduce_log_sum reduce_log_sum_exp relu6 resample reshape_like resize "
     "resize_bilinear resize_nearest_neighbor reverse reverse_sequence rnn round scaled_tanh shape "
     "sigmoid_hard sign sinh sliding_windows softplus softplus_parametric softsign space_to_batch "
     "space_to_depth tan threshold thresholded_relu topk upsample_bilinear upsample_nearest_neighbor"},
};

bool ag__mil_is_one_of(const char *word, const char *words) {
    size_t length = strlen(word);
    for (const char *at = words; length && (at = strstr(at, word)); at += length)
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0')) return true;
    return false;
}

const char *ag__mil_signature(const char *op) {
    for (size_t i = 0; i < AG__COUNT(signatures); i++)
        if (ag__mil_is_one_of(op, signatures[i].ops)) return signatures[i].parameters;
    return NULL;
}

ag__mil_standing ag__mil_op_standing(const char *op) {
    for (size_t i = 0; i < AG__COUNT(standings); i++)
        if (ag__mil_is_one_of(op, standings[i].ops)) return standings[i].standing;
    return ag__mil_signature(op) ? AG__MIL_UNPROVEN : AG__MIL_NO_SUCH_OP;
}

bool ag__mil_next_parameter(const char **cursor, ag__mil_parameter *out) {
    const char *word   = *cursor + strspn(*cursor, " ");
    size_t      length = strcspn(word, " "), name_length = strcspn(word, " :?");
    if (length == 0) return false;
    snprintf(out->name, sizeof out->name, "%.*s", (int)name_length, word);
    out->kind =
        word[name_length] == ':' ? (ag__mil_parameter_kind)word[name_length + 1] : AG__MIL_TAKES_TENSOR;
    out->optional = word[length - 1] == '?';
    *cursor       = word + length;
    return true;
}

bool ag__mil_has_parameter(const char *signature, const char *name) {
    ag__mil_parameter parameter;
    while (ag__mil_next_parameter(&signature, &parameter))
        if (strcmp(parameter.name, name) == 0) return true;
    return false;
}
