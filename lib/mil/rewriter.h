/* What rewrite.c, which walks a function, shares with rewrite_matmul.c. */
#ifndef AG_MIL_REWRITER_H
#define AG_MIL_REWRITER_H

#include "mil/rewrite.h"

typedef struct ag__rewriter {
    ag__func *from; /* expanded; its arena takes new constants */
    ag__func *to;
    ag__id   *map;       /* by value of `from`; 0 where it has not been rewritten yet */
    bool     *is_weight; /* by value of `from`: an input that a linear layer uses as its weight */
    unsigned  wanted, applied;
} ag__rewriter;

/* To be asked once the op is known to match: whether the rewrite is wanted. Records it as applied. */
static inline bool ag__applies(ag__rewriter *self, unsigned rewrite) {
    self->applied |= self->wanted & rewrite;
    return self->wanted & rewrite;
}

/* `x`, continued along an axis to `extent` with a constant. */
ag__id ag__pad_axis(ag__func *func, ag__id x, size_t axis, size_t extent, double filling);

/* `op` is a matmul or conv of `from`, whose operands are mapped already. */
ag__id ag__rewrite_matmul(ag__rewriter *self, const ag__op *op);

#endif
