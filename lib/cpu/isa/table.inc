/* The body of an instruction set's file. ISA_TABLE and ISA_NAME name it. */
#include "cpu/isa/matmul.h"
#include "cpu/isa/vec_math.inc"

#include "cpu/isa/arrays.inc"
#include "cpu/isa/blocks.inc"
#include "cpu/isa/dots.inc"
#include "cpu/isa/tiles.inc"

#include "cpu/isa/dots_integer.inc"
#include "cpu/isa/elementwise.inc"
#include "cpu/isa/gemm.inc"
#include "cpu/isa/gemm_integer.inc"
#include "cpu/isa/layers.inc"
#include "cpu/isa/optimizer.inc"

#include "cpu/isa/strips.inc"

#include "cpu/isa/attention.inc"

const ag__isa ISA_TABLE = {
    .name       = ISA_NAME,
    .gemm_f32   = &gemm_f32,
    .strips_f32 = &strips_f32,
#ifdef VEC_HAS_PAIRS
    .gemm_bf16   = &gemm_bf16,
    .strips_bf16 = &strips_bf16,
#endif
    .gemm_integer     = INTEGER_GEMMS,
    .dots_f32         = &dots_f32,
    .dots_integer     = &dots_integer,
    .unpack           = unpack,
    .convert          = convert,
    .transpose        = transpose,
    .elementwise      = elementwise,
    .add              = add,
    .scale            = scale_all,
    .sum              = sum,
    .sum_squares      = sum_squares,
    .abs_max          = abs_max,
    .softmax          = softmax,
    .log_sum_exp      = log_sum_exp,
    .scaled_exp       = scaled_exp,
    .norm             = norm_forward,
    .norm_backward    = norm_backward,
    .rope             = rope,
    .cached_scores    = cached_scores,
    .cached_sums      = cached_sums,
    .shifted_exp      = shifted_exp,
    .masked_softmax   = masked_softmax,
    .scaled_tanh      = scaled_tanh,
    .softmax_backward = softmax_backward,
    .adamw            = adamw,
    .lean_adamw       = lean_adamw,
    .lean_pack        = lean_pack,
    .lean_unpack      = lean_unpack,
};
