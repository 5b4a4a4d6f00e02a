/* Seeded random nodes, written with the public builder as a stranger's would be. */
#ifndef TEST_RANDOM_KERNEL_H
#define TEST_RANDOM_KERNEL_H

#include <anegrad/kernel.h>

#include <stdbool.h>

enum { RANDOM_HIDDEN = 8, RANDOM_HEAD_DIM = 4, RANDOM_MAX_OPS = 20 };

typedef struct random_kernel {
    uint64_t seed;
    /* Also uses exp, and sums across tokens, to which the ANE's padding would add. */
    bool cpu_only;
} random_kernel;

/* All kernels draw on the same parameters. */
void random_kernel_declare(ag_builder *b);
/* From [1,RANDOM_HIDDEN,1,N] to the same shape, in at most RANDOM_MAX_OPS calls of the builder's ops. */
ag_val random_kernel_build(ag_builder *b, const random_kernel *kernel, ag_val x);

#endif
