/* Causal attention and its gradients, decomposed into proven ops.
 *
 * Heads are folded to [1, kv heads x batch, S x g, d], where g query heads share a key head and row
 * s g + j is position s of the j-th. So no key is repeated, dK and dV come out summed over the group,
 * and the only transpose is the proven [0,1,3,2]. `op` is an attention op whose operands are values
 * of `func`. */
#ifndef AG_IR_ATTENTION_H
#define AG_IR_ATTENTION_H

#include "ir/ir.h"

ag__id ag__attention_decompose(ag__func *func, const ag__op *op); /* with or without a cache */

/* The backward pass in the two halves that have run on hardware. */
typedef struct ag__attention_half {
    ag__id p, dp; /* the probabilities and their gradient, folded */
    ag__id dv;
} ag__attention_half;

ag__attention_half ag__attention_backward_first(ag__func *func, const ag__op *op, ag__id dy);
void ag__attention_backward_second(ag__func *func, const ag__op *op, ag__attention_half first, ag__id *dq,
                                   ag__id *dk);

#endif
