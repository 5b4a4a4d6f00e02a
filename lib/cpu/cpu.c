#include "cpu/cpu.h"

#include "base/clock.h"
#include "base/machine.h"
#include "cpu/cache_size.h"
#include "cpu/isa/matmul.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_THREADS = 256 };

const char *ag__cpu_isa_at(size_t index) {
    return ag__isa_at(index) ? ag__isa_at(index)->name : NULL;
}

static ag_status find_isa(const char *name, const ag__isa **out) {
    char   names[64] = "";
    size_t length    = 0;
    for (size_t i = 0; (*out = ag__isa_at(i)); i++) {
        if (!name || strcmp(name, (*out)->name) == 0) return AG_OK;
        length += (size_t)snprintf(names + length, sizeof names - length, i ? ", %s" : "%s", (*out)->name);
    }
    return AG__FAIL(AG_ERR_UNSUPPORTED, "this processor has no instruction set \"%s\"; it has %s", name,
                    names);
}

ag_status ag__cpu_create(const char *isa, size_t n_threads, ag__cpu **out) {
    *out = NULL;
    if (n_threads > MAX_THREADS)
        return AG__FAIL(AG_ERR_INVALID, "threads is %zu, and the most is %d", n_threads, MAX_THREADS);
    ag__cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return AG__NO_MEMORY();
    cpu->n_threads   = n_threads ? n_threads : ag__min(ag__usable_cores(), MAX_THREADS);
    cpu->cache_bytes = ag__cache_bytes();
    ag_status status = find_isa(isa, &cpu->isa);
    if (status == AG_OK) status = ag__pool_create(cpu->n_threads, &cpu->pool);
    if (status == AG_OK)
        *out = cpu;
    else
        ag__cpu_destroy(cpu);
    return status;
}

void ag__cpu_destroy(ag__cpu *cpu) {
    if (!cpu) return;
    ag__pool_destroy(cpu->pool);
    ag__pages_free(cpu->temporaries.data);
    ag__pages_free(cpu->workspaces.data);
    ag__pages_free(cpu->panels.data);
    free(cpu);
}

const char *ag__cpu_isa_name(const ag__cpu *cpu) {
    return cpu->isa->name;
}

void ag__cpu_convert(const ag__cpu *cpu, void *to, ag__dtype to_dtype, const void *from, ag__dtype from_dtype,
                     size_t count) {
    cpu->isa->convert(to, to_dtype, from, from_dtype, count);
}

bool ag__scratch_reserve(ag__scratch *scratch, size_t size_bytes) {
    if (size_bytes <= scratch->size_bytes) return true;
    char *larger = ag__pages_alloc(size_bytes);
    if (!larger) return false;
    ag__pages_free(scratch->data);
    *scratch = (ag__scratch){larger, size_bytes};
    return true;
}

enum { SPIN_ROUNDS = 1 << 14, SPINS_PER_THREAD = 64, PEAK_TRIES = 30 };

static void spin(const void *gemm, size_t task, size_t thread) {
    (void)task, (void)thread;
    ((const ag__gemm_isa *)gemm)->spin(SPIN_ROUNDS);
}

double ag__cpu_measure_peak(ag__cpu *cpu, ag__cpu_mode mode) {
    const ag__isa      *isa     = cpu->isa;
    const ag__gemm_isa *gemm    = mode == AG__CPU_BF16 && isa->gemm_bf16 ? isa->gemm_bf16 : isa->gemm_f32;
    size_t              n_tasks = SPINS_PER_THREAD * cpu->n_threads;
    double              best    = 0;
    for (int try = 0; try < PEAK_TRIES; try++) {
        double began = ag__now();
        ag__pool_run(cpu->pool, n_tasks, spin, gemm);
        double rate = gemm->spin(1) * SPIN_ROUNDS * (double)n_tasks / (ag__now() - began);
        best        = rate > best ? rate : best;
    }
    return best;
}
