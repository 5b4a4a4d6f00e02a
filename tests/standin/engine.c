/* The daemon and the hardware: the compile cache, the pool of programs, and one evaluation at a time. */
#include "standin/internal.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/string.h"
#include "ir/int8.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

enum { CACHE_ENTRIES = 24, RECENT_OUTPUTS = 1024, MOST_LATE_SLOTS = 256, POISON = 0x7b };

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static program        *cache[CACHE_ENTRIES];
static size_t          n_cached;
static bool            service_is_down;
static long            epoch;
static long            late_slots[MOST_LATE_SLOTS]; /* the count of loads at which each comes back */
static size_t          n_late_slots;
static uint64_t        recent_outputs[RECENT_OUTPUTS];
static size_t          n_outputs_seen;
static ag__cpu        *cpu;
static ag__emulator   *emulators[256]; /* by their faults */
static long            n_hasty_failures, rests_at_failure;

static bool reached(long count, long limit) {
    return limit && count >= limit;
}

void engine_reset(void) {
    pthread_mutex_lock(&guard);
    for (size_t i = 0; i < CACHE_ENTRIES; i++)
        program_release(cache[i]);
    memset(cache, 0, sizeof cache);
    memset(late_slots, 0, sizeof late_slots);
    service_is_down  = false;
    n_hasty_failures = 0;
    compiler_reset();
    pthread_mutex_unlock(&guard);
}

/* ---- The cache goes by the key alone: a key that is used again gives the old program. ---- */

static program **entry_for(const char *key) {
    for (size_t i = 0; i < CACHE_ENTRIES; i++)
        if (cache[i] && strcmp(cache[i]->key, key) == 0) return &cache[i];
    return NULL;
}

bool engine_is_cached(const char *key) {
    pthread_mutex_lock(&guard);
    bool found = !settings.no_cache && entry_for(key);
    pthread_mutex_unlock(&guard);
    count_add(COUNT_cache_hits, found);
    return found;
}

void engine_purge(const char *key) {
    pthread_mutex_lock(&guard);
    program **entry = entry_for(key);
    if (entry) {
        program_release(*entry);
        *entry = NULL;
    }
    pthread_mutex_unlock(&guard);
}

static bool compile(const char *key, const char *folder, bool by_client, long number, failure *why) {
    if (service_is_down) {
        service_is_down = false;
        return fail(why, 4097, "connection to service named com.apple.ANECompilerService");
    }
    if (by_client ? settings.refuse_client : settings.refuse_memory)
        return fail(why, 9, "file access failure");
    if (reached(number, settings.compile_limit)) return fail(why, 1, "_ANECompiler : ANECCompile() FAILED");
    program **entry = settings.no_cache ? NULL : entry_for(key);
    if (entry) {
        (*entry)->n_loads = 0;
        return true;
    }
    program *made   = program_compile(folder, why);
    service_is_down = !made && settings.fragile_service;
    if (!made) return false;
    made->key = ag__format("%s", key);
    entry     = entry_for(key);
    if (!entry) entry = &cache[n_cached++ % CACHE_ENTRIES];
    program_release(*entry);
    *entry = made;
    return true;
}

bool engine_compile(const char *key, const char *folder, bool by_client, failure *why) {
    long number = count_add(COUNT_compiles, 1);
    count_add(COUNT_client_compiles, by_client);
    hang_if(number == settings.hang_compile);
    pthread_mutex_lock(&guard);
    if (n_rests() != rests_at_failure) n_hasty_failures = 0;
    bool stalls = n_hasty_failures >= 2;
    bool done   = stalls ? fail(why, 4097, "connection to service named com.apple.ANECompilerService")
                         : compile(key, folder, by_client, number, why);
    count_add(COUNT_compiler_stalls, stalls);
    n_hasty_failures += !done;
    rests_at_failure = n_rests();
    pthread_mutex_unlock(&guard);
    hang_is_over();
    return done;
}

/* ---- The pool ---- */

static bool pool_is_full(long number) {
    long taken = settings.pool_taken + count_add(COUNT_programs, 0);
    for (size_t i = 0; i < MOST_LATE_SLOTS; i++)
        taken += late_slots[i] >= number;
    return taken >= settings.pool || number <= settings.busy_loads;
}

static bool load(const char *key, instance *self, long number, failure *why) {
    program **entry = entry_for(key);
    if (!entry) return fail(why, 23, "loadModel: program not found");
    if (settings.bad_cache && (*entry)->n_loads > 0) return fail(why, 6, "Program load failure (0xe00002e2)");
    if (settings.weight_limit && (*entry)->weight_bytes > (size_t)settings.weight_limit)
        return fail(why, 6, "Program load failure (0x20004)");
    if (!self->has_slot && pool_is_full(number))
        return settings.macos >= 27
                   ? fail(why, 54, "Program load failed - no ANE resources (transient; retry)")
                   : fail(why, 6, "Program load failure (0x50004)");
    if (self->program) misuse("a model is loaded twice");
    long n_programs = count_add(COUNT_programs, !self->has_slot);
    if (n_programs > count_add(COUNT_most_programs, 0)) count_add(COUNT_most_programs, 1);
    *self = (instance){*entry, true, epoch};
    self->program->n_references++;
    self->program->n_loads++;
    return true;
}

bool engine_load(const char *key, instance *self, failure *why) {
    long number = count_add(COUNT_loads, 1);
    hang_if(number == settings.hang_load);
    pthread_mutex_lock(&guard);
    bool done = load(key, self, number, why);
    pthread_mutex_unlock(&guard);
    hang_is_over();
    return done;
}

void engine_unload(instance *self) {
    pthread_mutex_lock(&guard);
    program_release(self->program);
    self->program = NULL;
    pthread_mutex_unlock(&guard);
}

/* A place comes back only after both an unload and a release. */
void engine_release(instance *self) {
    if (!self->has_slot || self->program) return;
    pthread_mutex_lock(&guard);
    count_add(COUNT_programs, -1);
    late_slots[n_late_slots++ % MOST_LATE_SLOTS] = count_add(COUNT_loads, 0) + settings.late_slots;
    pthread_mutex_unlock(&guard);
}

/* ---- Evaluating ---- */

static size_t rows_of(const tensor *port) {
    return port->batches * port->channels * port->height;
}

static size_t dense_bytes(const tensor *port) {
    return rows_of(port) * port->width * port->element_bytes;
}

static unsigned char *row_at(const tensor *port, const surface *memory, size_t row) {
    size_t plane = row / port->height;
    return memory->engine + plane / port->channels * port->batch_stride +
           plane % port->channels * port->plane_stride + row % port->height * port->row_stride;
}

static bool inference_error(failure *why, const char *status) {
    if (settings.macos >= 27 && strcmp(status, "0x1d") == 0)
        fail(why, 8, "IOSurface smaller than the model expects");
    else
        fail(why, 8, "ANEProgramProcessRequestDirect() Failed with status=%s : Program Inference error",
             status);
    return false;
}

/* Pairs each tensor of one direction with the surface that has its symbol. Nothing else is checked
 * but the size, so swapped surfaces give wrong numbers and no error. */
static bool match(const request *work, int direction, const tensor *ports, size_t count, surface **found,
                  failure *why) {
    if (work->count[direction] != count) return inference_error(why, "0x2");
    for (size_t i = 0; i < count; i++) {
        for (size_t given = 0; given < count; given++)
            if (work->symbols[direction][given] == ports[i].symbol)
                found[i] = work->surfaces[direction][given];
        if (!found[i]) return inference_error(why, "0x2");
        if (ports[i].element_bytes == 1 && found[i]->int8_pitch != ports[i].row_stride)
            return inference_error(why, "0x2");
        size_t size_bytes = found[i]->size_bytes;
        if (size_bytes <
                ag__max(ports[i].batches * ports[i].batch_stride, (size_t)settings.smallest_surface) ||
            (settings.equal_surfaces && size_bytes != found[0]->size_bytes))
            return inference_error(why, "0x1d");
    }
    return true;
}

/* 0 for a tensor of zeros, which may equal another by chance. */
static uint64_t fingerprint(const unsigned char *dense, size_t size_bytes) {
    bool is_zero = dense[0] == 0 && memcmp(dense, dense + 1, size_bytes - 1) == 0;
    return is_zero ? 0 : ag__hash_bytes(0, dense, size_bytes);
}

/* The tensor as dense memory: the surface itself where its layout is dense, or else a copy. */
static unsigned char *open_port(const tensor *port, surface *memory, bool reversed) {
    size_t n_rows = rows_of(port), row_bytes = port->width * port->element_bytes;
    if (!reversed && port->batches * port->batch_stride == dense_bytes(port)) return memory->engine;
    unsigned char *dense = allocate(n_rows, row_bytes);
    for (size_t row = 0; row < n_rows; row++)
        memcpy(dense + row * row_bytes, row_at(port, memory, reversed ? n_rows - 1 - row : row), row_bytes);
    return dense;
}

static void count_input(const tensor *port, const unsigned char *dense, bool host_wrote) {
    count_add(COUNT_bytes_read, (long)dense_bytes(port));
    if (!host_wrote) return;
    count_add(COUNT_bytes_from_host, (long)dense_bytes(port));
    uint64_t print  = fingerprint(dense, dense_bytes(port));
    bool     copied = false;
    for (size_t i = 0; print && i < RECENT_OUTPUTS; i++)
        copied |= recent_outputs[i] == print;
    count_add(COUNT_host_copies, copied);
}

static void write_output(const tensor *port, surface *memory, const unsigned char *dense) {
    recent_outputs[n_outputs_seen++ % RECENT_OUTPUTS] = fingerprint(dense, dense_bytes(port));
    count_add(COUNT_bytes_written, (long)dense_bytes(port));
    if (dense == memory->engine) return;
    memset(memory->engine, POISON, port->batches * port->batch_stride);
    for (size_t row = 0; row < rows_of(port); row++)
        memcpy(row_at(port, memory, row), dense + row * port->width * 2, port->width * 2);
}

static void prepare(procedure *self) {
    unsigned faults = chip_faults() % AG__COUNT(emulators);
    if ((!cpu && ag__cpu_create(NULL, 1, &cpu) != AG_OK) ||
        (!emulators[faults] && ag__emulator_create(cpu, faults, &emulators[faults]) != AG_OK) ||
        (!self->kernel && ag__emulator_compile(emulators[faults], self->func, &self->kernel) != AG_OK))
        misuse("cannot emulate %s: %s", self->name, ag_last_error());
}

static bool has_large_input(const procedure *self, surface *const *found) {
    for (size_t i = 0; settings.corrupt_large && i < self->func->inputs.count; i++)
        for (size_t at = 0; self->tensors[i].element_bytes == 2 && at < dense_bytes(&self->tensors[i]) / 2;
             at++)
            if (fabsf(ag__dtype_get(found[i]->engine, AG__F16, at)) >= (float)settings.corrupt_large)
                return true;
    return false;
}

/* Takes the time that the cost model gives, and next to none of the processor's. */
static bool sleep_instead(const procedure *self, surface *const *found, double began) {
    for (size_t i = 0; i < self->func->inputs.count + self->func->outputs.count; i++) {
        bool is_output = i >= self->func->inputs.count;
        surface_use(found[i], is_output, dense_bytes(&self->tensors[i]));
        if (is_output && !found[i]->is_zero) memset(found[i]->engine, 0, found[i]->size_bytes);
        found[i]->is_zero |= is_output;
    }
    double          end   = began + 1e-3 * self->modelled_ms;
    struct timespec until = {(time_t)end, (long)(1e9 * (end - floor(end)))};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) != 0)
        continue;
    return true;
}

static bool run(procedure *self, request *work, failure *why) {
    double   began    = ag__now();
    size_t   n_inputs = self->func->inputs.count, n_ports = n_inputs + self->func->outputs.count;
    surface *found[2 * 255] = {0};
    void    *dense[2 * 255] = {0};
    if (!match(work, 0, self->tensors, n_inputs, found, why) ||
        !match(work, 1, self->tensors + n_inputs, n_ports - n_inputs, found + n_inputs, why))
        return false;
    if (self->fails_to_evaluate) return inference_error(why, "0x1d");
    if (settings.modelled_time && work->has_run) return sleep_instead(self, found, began);
    work->has_run   = true;
    bool is_corrupt = self->is_corrupt || has_large_input(self, found);
    prepare(self);
    for (size_t i = 0; i < n_ports; i++) {
        for (size_t other = 0; i >= n_inputs && other < i; other++)
            if (found[other] == found[i]) misuse("an output shares its surface with another port");
        bool host_wrote = surface_use(found[i], i >= n_inputs, dense_bytes(&self->tensors[i]));
        dense[i]        = open_port(&self->tensors[i], found[i],
                                    (is_corrupt && i == 0) ||
                                        (settings.corrupt_int8 && self->tensors[i].element_bytes == 1 &&
                                  rows_of(&self->tensors[i]) >= (size_t)settings.corrupt_int8));
        found[i]->is_zero &= i < n_inputs;
        if (i < n_inputs) count_input(&self->tensors[i], dense[i], host_wrote);
    }
    ag__emulator_run(self->kernel, dense);
    for (size_t i = 0; i < n_ports; i++) {
        if (i >= n_inputs) write_output(&self->tensors[i], found[i], dense[i]);
        if (dense[i] != found[i]->engine) free(dense[i]);
    }
    for (ag__id id = 1; id < self->func->ops.count; id++) {
        const ag__op *op = ag__op_at(self->func, id);
        if (ag__is_int8_input(self->func, id) || (op->data && op->data_dtype == AG__I8))
            count_add(COUNT_int8_bytes, (long)ag__shape_size(&op->shape));
    }
    count_add(COUNT_flops, (long)ag__func_flops(self->func));
    return true;
}

static bool evaluate(const instance *self, request *work, long number, failure *why) {
    epoch += number == settings.sleep_at;
    if (!self->program || self->epoch != epoch) return fail(why, 23, "evaluateWithModel: program not found");
    if (reached(number, settings.fail_from)) return inference_error(why, "0x16");
    if (settings.cancel_every && number % settings.cancel_every == 0)
        return fail(why, 34, "Request cancelled");
    /* A program of one function takes any small index. */
    size_t index = self->program->n_procedures == 1 && work->procedure < 16 ? 0 : work->procedure;
    if (index >= self->program->n_procedures) return inference_error(why, "0x2");
    return run(&self->program->procedures[index], work, why);
}

bool engine_evaluate(const instance *self, request *work, failure *why) {
    long number = count_add(COUNT_evaluations, 1);
    count_add(COUNT_panics, strcmp(settings.tier, "Ultra") == 0 && settings.macos < 27);
    hang_if(number == settings.hang_evaluate);
    pthread_mutex_lock(&guard);
    bool done = evaluate(self, work, number, why);
    pthread_mutex_unlock(&guard);
    hang_is_over();
    return done;
}
