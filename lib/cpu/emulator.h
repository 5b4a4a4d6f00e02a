/* The ANE's arithmetic on the CPU: an interpreter of primitive IR functions in which every value is
 * fp16. docs/mil.md states the arithmetic. */
#ifndef AG_CPU_EMULATOR_H
#define AG_CPU_EMULATOR_H

#include "cpu/kernel.h"
#include "mil/chip.h"

/* The temporaries and tables that its kernels share. Compiles or runs one kernel at a time. */
typedef struct ag__emulator        ag__emulator;
typedef struct ag__emulator_kernel ag__emulator_kernel;

/* `cpu` converts elements, and outlives the emulator. NULL serves too, more slowly. `faults` is a set of
 * ag__fault. With none there are still fp16's rounding, the ceilings and flushing, but sums are exact to
 * fp32. With any, matmuls are much slower. */
ag_status ag__emulator_create(const ag__cpu *cpu, unsigned faults, ag__emulator **out);
void      ag__emulator_destroy(ag__emulator *emulator);
size_t    ag__emulator_shared_bytes(const ag__emulator *emulator); /* for the kernels compiled so far */

/* Ports are fp16, or int8 for an input, with any pitch. `func` and `emulator` outlive the kernel. */
ag_status ag__emulator_compile(ag__emulator *emulator, const ag__func *func, ag__emulator_kernel **out);
void      ag__emulator_kernel_destroy(ag__emulator_kernel *kernel);

/* `ports` has the inputs' addresses, then the outputs'; no output overlaps another port. Always runs
 * to the end, and allocates nothing. Returns the first op at which a value left its range, or NULL. */
const ag__op *ag__emulator_run(const ag__emulator_kernel *kernel, void *const *ports);

#endif
