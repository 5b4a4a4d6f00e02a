/* Holding results against the reference. */
#ifndef TEST_COMPARE_H
#define TEST_COMPARE_H

#include "conformance/reference.h"
#include "cpu/kernel.h"

/* An element may be off by relative x (its magnitude + typical). A sum that cancels keeps the error of
 * its terms, so `typical` is the root mean square of the tensor, or 0 where nothing can cancel. */
typedef struct tolerance {
    double relative;
    bool   cancels;
    double absolute;
} tolerance;

/* The allowance for storing a result in `dtype` comes on top. `what` names the case in a failure. */
void expect_close(const char *what, const double *actual, const double *expected, size_t count,
                  ag__dtype dtype, tolerance allowed);

typedef struct cpu_trial {
    ag__cpu      *cpu;
    ag__cpu_mode  mode;
    tolerance     allowed;
    const double *prior;       /* what the first output holds beforehand; may be NULL */
    bool          accumulates; /* onto that */
} cpu_trial;

/* Runs the function on the reference's inputs. The outputs must be the reference's, and no byte around or
 * between their rows may change. The padding of the inputs is NaN. */
void expect_cpu_agrees(const char *what, const reference *r, const cpu_trial *trial);

/* `expanded` has the ports that ag__expand gives. Its outputs must be those of `r`, padded with zeros. */
void expect_expansion_agrees(const char *what, const reference *r, const ag__func *expanded,
                             tolerance allowed);

#endif
