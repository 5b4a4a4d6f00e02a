/* Rewrites of an expanded function. Each gives the same maths in other ops, to avoid one of the ANE's
 * reported faults or slow cases. The ports stay as they are, so the device can choose among them kernel by
 * kernel. */
#ifndef AG_MIL_REWRITE_H
#define AG_MIL_REWRITE_H

#include "ir/ir.h"
#include "mil/chip.h"

enum ag__rewrite {
    /* For accuracy. */
    AG__SILU_BY_EXP     = 1 << 0, /* x / (1 + exp(-x)) */
    AG__SOFTMAX_BY_EXP  = 1 << 1, /* reduce_max, exp, reduce_sum and a division */
    AG__SCALE_ATTENTION = 1 << 2, /* probabilities and values are scaled up before they are multiplied */
    AG__SCALE_DW        = 1 << 3, /* a weight gradient's operands are brought to a fixed length */
    AG__SCALE_MATMULS   = 1 << 4, /* and those of every other matmul, so that no sum can overflow */
    /* Around forms that some report as broken. */
    AG__SCALARS_AS_ROWS = 1 << 5, /* a run-time scalar becomes a row before it is broadcast */
    AG__PAD_SUMS        = 1 << 6, /* a matmul's inner size is padded to a multiple of 32 */
    AG__PAD_SOFTMAX     = 1 << 7, /* a softmax's length is padded to a power of two */
    /* For speed. */
    AG__SPLIT_LONG_SUMS  = 1 << 8, /* no matmul sums over more than 2048 terms */
    AG__SPLIT_AT_NOTCHES = 1 << 9, /* see ag__chip_has_notch */
    /* A baked weight that is in blocks becomes int8, in one of three forms. With none of them it is fp16. */
    AG__INT8_BY_BLOCKWISE = 1 << 10, /* constexpr_blockwise_shift_scale, with a scale for each row */
    AG__INT8_BY_AFFINE    = 1 << 11, /* constexpr_affine_dequantize, with a scale for each row */
    AG__INT8_BY_ONE_SCALE = 1 << 12, /* the same op with one scale; the rows' scales multiply the result */

    AG__UNPROVEN_REWRITES  = AG__SILU_BY_EXP | AG__SOFTMAX_BY_EXP, /* these go beyond the 14 proven ops */
    AG__DEFENSIVE_REWRITES = AG__SCALARS_AS_ROWS | AG__PAD_SUMS | AG__PAD_SOFTMAX,
    AG__SPEED_REWRITES     = AG__SPLIT_LONG_SUMS | AG__SPLIT_AT_NOTCHES,
    AG__INT8_REWRITES      = AG__INT8_BY_BLOCKWISE | AG__INT8_BY_AFFINE | AG__INT8_BY_ONE_SCALE
};

/* The rewrites that suit a chip with these faults. A NULL chip gets none for speed. */
unsigned ag__rewrites_for(const ag__chip *chip, unsigned faults);

/* Those for the chip's reported faults, which NULL has none of, and the first form of int8. */
static inline unsigned ag__chip_rewrites(const ag__chip *chip) {
    return AG__INT8_BY_BLOCKWISE | (chip ? ag__rewrites_for(chip, ag__chip_faults(chip)) : 0);
}

/* ag__expand, followed by the rewrites. *applied, unless it is NULL, gets those that changed something.
 * `kernel` outlives the result. */
ag_status ag__expand_and_rewrite(const ag__func *kernel, unsigned rewrites, ag__func **out,
                                 unsigned *applied);

#endif
