/* The cost model: how long one call of a program takes on a chip's Neural Engine, from its text alone.
 * docs/ane-speed.md gives the formula and its error. */
#ifndef AG_MIL_COST_H
#define AG_MIL_COST_H

#include "ir/ir.h"
#include "mil/chip.h"
#include "mil/syntax.h"

/* A call takes the sum of these three times and the chip's fixed cost. */
typedef struct ag__cost {
    double transfer_ms; /* of the ports, less the weights among them */
    double matmul_ms;   /* for each matmul or conv, its arithmetic or the streaming of its weight */
    double vector_ms;   /* every other op */
    double flops;
} ag__cost;

static inline double ag__cost_ms(const ag__cost *cost, double call_ms) {
    return call_ms + cost->transfer_ms + cost->matmul_ms + cost->vector_ms;
}

/* Reads no blob file. A tensor of unknown size is an error, whose message starts "line N: ". */
ag_status ag__mil_cost(const ag__mil_function *function, const ag__chip *chip, ag__cost *out);

/* The cost of the text that the ANE is given for a kernel, with these rewrites (see rewrite.h). */
ag_status ag__kernel_cost(const ag__func *kernel, unsigned rewrites, const ag__chip *chip, ag__cost *out);

#endif
