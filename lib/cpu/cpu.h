/* The inside of an ag__cpu, for the CPU compiler and for the optimizer. */
#ifndef AG_CPU_CPU_H
#define AG_CPU_CPU_H

#include "cpu/isa/isa.h"
#include "cpu/kernel.h"
#include "cpu/pool.h"

/* A matmul of this few columns costs by the column. A wider one costs by the vector. */
enum { AG__MAX_DOT_COLUMNS = 4 };

/* Memory that grows when a kernel is compiled, and whose contents last for one run. */
typedef struct ag__scratch {
    char  *data;
    size_t size_bytes;
} ag__scratch;

struct ag__cpu {
    const ag__isa *isa;
    ag__pool      *pool;
    size_t         n_threads;
    size_t         cache_bytes; /* one core's L2 */
    ag__scratch    temporaries; /* the values inside a kernel */
    ag__scratch    workspaces;  /* for one task: an equal part for each thread */
    ag__scratch    panels;      /* packed operands, kept from task to task: likewise */
    uint64_t       n_runs;
    const char    *running_op; /* whose step the pool has, for a profile; NULL outside a kernel */
};

bool ag__scratch_reserve(ag__scratch *scratch, size_t size_bytes);

static inline void *ag__scratch_part(const ag__cpu *cpu, const ag__scratch *scratch, size_t thread) {
    return scratch->data ? scratch->data + scratch->size_bytes / cpu->n_threads * thread : NULL;
}

/* The best rate of multiply-adds in registers, on all threads, in FLOP/s. */
double ag__cpu_measure_peak(ag__cpu *cpu, ag__cpu_mode mode);

#endif
