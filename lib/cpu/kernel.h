/* The CPU as a compiler and runner of IR functions. The CPU device is this behind the device vtable;
 * every device also has one as its host, for the work that never leaves the CPU. */
#ifndef AG_CPU_KERNEL_H
#define AG_CPU_KERNEL_H

#include "ir/ir.h"

/* An instruction set, a pool of threads and their scratch memory. Runs one kernel at a time. */
typedef struct ag__cpu ag__cpu;

/* A NULL isa takes the best that the processor has; 0 threads takes ag__usable_cores(). */
ag_status   ag__cpu_create(const char *isa, size_t n_threads, ag__cpu **out);
void        ag__cpu_destroy(ag__cpu *cpu);
const char *ag__cpu_isa_name(const ag__cpu *cpu);
/* The name of the index-th instruction set that this processor has, best first, or NULL. */
const char *ag__cpu_isa_at(size_t index);

typedef enum ag__cpu_mode {
    AG__CPU_EXACT, /* fp32 throughout */
    AG__CPU_BF16,  /* matmuls take bf16 operands and sum in fp32; temporaries are bf16 */
    AG__CPU_CBLAS  /* fp32, with the matmuls done by cblas_sgemm */
} ag__cpu_mode;

typedef struct ag__cpu_kernel ag__cpu_kernel;

/* Ports may have any element type and pitch. `func` and `cpu` outlive the kernel. */
ag_status ag__cpu_compile(ag__cpu *cpu, const ag__func *func, ag__cpu_mode mode, ag__cpu_kernel **out);
void      ag__cpu_kernel_destroy(ag__cpu_kernel *kernel);
size_t    ag__cpu_kernel_ports(const ag__cpu_kernel *kernel);

/* `ports` has the inputs' addresses, then the outputs'. Where `accumulate` is not NULL it has a flag
 * for each output, to add to what is there; only a COPY op with no other use may have it set.
 * Allocates nothing and cannot fail. */
void ag__cpu_run(const ag__cpu_kernel *kernel, void *const *ports, const bool *accumulate);

/* Of one output, as of the kernel's last run. The BLAS leaves it unknown. */
ag__squares ag__cpu_squares(const ag__cpu_kernel *kernel, size_t output);

/* Converts `count` elements with the vector unit, on the calling thread. Safe on any thread. */
void ag__cpu_convert(const ag__cpu *cpu, void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype,
                     size_t count);

#endif
