/* What emulator.c, which places a function's values in memory, shares with emulator_ops.c, which
 * computes them. Values are stored as fp16 and widened a piece at a time. */
#ifndef AG_CPU_EMULATOR_PLAN_H
#define AG_CPU_EMULATOR_PLAN_H

#include "cpu/emulator.h"
#include "cpu/emulator_faults.h"
#include "mil/check.h"

struct ag__emulator {
    const ag__cpu *cpu;
    unsigned       faults;
    uint16_t      *temporaries; /* the results of the running kernel's ops */
    float         *scratch;     /* one op's widened operands */
    size_t         temporaries_bytes, scratch_bytes;
    uint16_t       sigmoid[1 << 16]; /* of every fp16 */
};

/* Where a value's elements are, in the memory of the op called `home`. Units are elements. */
typedef struct ag__emulated_value {
    ag__id home; /* itself, unless it only re-indexes another value */
    size_t offset, stride[AG__MAX_RANK];

    /* Of a home. */
    const uint16_t *constant;
    bool            is_int8; /* a leaf that is widened into the temporaries in each run */
    size_t          port;    /* of an input */
    size_t          place;   /* the offset among the temporaries */
    ag__id          last_use;
} ag__emulated_value;

struct ag__emulator_kernel {
    const ag__emulator *emulator;
    const ag__func     *func;
    ag__emulated_value *values; /* by op */
    ag__arena           arena;
};

/* The elements in a home's memory. An input's rows may have gaps. */
static inline size_t ag__emulated_size(const ag__emulator_kernel *kernel, ag__id home) {
    const ag__op *op = ag__op_at(kernel->func, home);
    if (op->code != AG__OP_INPUT) return ag__shape_size(&op->shape);
    return ag__shape_rows(&op->shape) * kernel->func->inputs.items[kernel->values[home].port].pitch;
}

/* How many floats of scratch the op needs. */
size_t ag__emulator_scratch_floats(const ag__func *func, const ag__op *op);

#endif
