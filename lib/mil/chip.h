/* Apple's chips by name: how fast each is, and what its Neural Engine is reported to get wrong. */
#ifndef AG_MIL_CHIP_H
#define AG_MIL_CHIP_H

#include "base/error.h"

#include <stdbool.h>

/* A set of generations: bit n - 1 stands for the Mn. */
enum { AG__M1 = 1, AG__M2 = 2, AG__M3 = 4, AG__M4 = 8, AG__M5 = 16, AG__ALL_CHIPS = 31 };

/* Errors of arithmetic that come with no signal. docs/ane-faults.md gives the source of each. */
enum ag__fault {
    AG__FAULT_ROUNDING         = 1 << 0, /* a sigmoid table, sums in fp16 groups of four, and no NaN */
    AG__FAULT_COARSE_SILU      = 1 << 1, /* x * sigmoid(x) is fused into one coarse table */
    AG__FAULT_FIXED_POINT      = 1 << 2, /* a matmul rounds each product to a multiple of 2^-16 */
    AG__FAULT_DROPS_PRODUCTS   = 1 << 3, /* it also drops each product under 2^-14 */
    AG__FAULT_OVERFLOW_TO_ZERO = 1 << 4, /* a sum that reaches 32768 gives 0 and not infinity */
    AG__FAULT_COARSE_SOFTMAX   = 1 << 5, /* softmax loses small probabilities */
    AG__FAULT_SCALAR_INPUT     = 1 << 6, /* a run-time scalar is broadcast wrongly */
    AG__FAULT_SHORT_SUMS       = 1 << 7  /* a matmul whose inner size is under 32 gives zeros */
};

typedef struct ag__chip {
    const char *name;       /* "m4-max" */
    unsigned    generation; /* one of AG__M1 to AG__M5 */

    /* The engine, for the cost model. */
    double call_ms;      /* the fixed cost of a call in a tight loop */
    double step_call_ms; /* the same inside a training step, where the host works between calls */
    double tflops, gb_per_s;

    /* The host. */
    double sgemm_tflops, host_gb_per_s;
} ag__chip;

/* An unknown name is AG_ERR_INVALID, and the message lists the known ones. NULL gives NULL. */
ag_status ag__chip_named(const char *name, const ag__chip **out);
/* The chip of a brand string such as "Apple M4 Pro", or NULL if it is not known. */
const ag__chip *ag__chip_of_brand(const char *brand);

unsigned ag__chip_faults(const ag__chip *chip);

/* On some generations, a weight streams slowly if each of the 16 cores' shares is a multiple of 1 MiB. */
enum { AG__NOTCH_BYTES = 16 << 20 };

bool ag__chip_has_notch(const ag__chip *chip, size_t weight_bytes);

#endif
