/* Turns a plan's functions into few programs, each in the first variant that loads and passes the
 * self-check. A program of several functions that has no such variant is taken apart. A function that
 * has none moves to the CPU, if the device may fall back. */
#include "ane/ane.h"

#include "ane/process.h"
#include "base/random.h"
#include "ir/int8.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_PROGRAMS      = 16, /* for a plan: the machine's pool has room for about 112 */
    MOST_LIVE_PROGRAMS = 64, /* once programs have to be taken apart */
    MOST_PROCEDURES    = 64,
    MOST_SYMBOLS       = 254,     /* inputs, or outputs, in one program */
    MOST_WEIGHT_BYTES  = 1 << 30, /* half of what is known to compile */
    RETIRED_TO_SUSPECT = 16       /* from here on, a new failure may come from what the process has used up */
};

typedef struct group {
    size_t family; /* of the function that joined it last */
    size_t n_funcs, n_inputs, n_outputs, weight_bytes;
} group;

/* One call of ag__ane_compile. */
typedef struct job {
    ag__ane         *ane;
    ag__kernel     **kernels;
    size_t           n_kernels, n_groups;
    group           *groups;
    size_t          *group_of;
    ag__kernel     **members; /* of the group in hand */
    const ag__func **funcs;   /* theirs */
    bool             pool_is_full;
} job;

/* ---- Grouping ---- */

static group measure(const ag__func *func) {
    group size = {func->family, 1, func->inputs.count, func->outputs.count, 0};
    for (size_t i = 1; i < func->ops.count; i++) {
        const ag__op *op = ag__op_at(func, (ag__id)i);
        if (op->data) size.weight_bytes += ag__shape_size(&op->shape) * sizeof(uint16_t);
    }
    return size;
}

static group joined(const group *a, const group *b) {
    return (group){b->family, a->n_funcs + b->n_funcs, a->n_inputs + b->n_inputs, a->n_outputs + b->n_outputs,
                   a->weight_bytes + b->weight_bytes};
}

static bool fits(group size) {
    return size.n_funcs <= MOST_PROCEDURES && size.n_inputs <= MOST_SYMBOLS &&
           size.n_outputs <= MOST_SYMBOLS && size.weight_bytes <= MOST_WEIGHT_BYTES;
}

/* Layers of one kernel go together. Other kernels join them only when there would be too many programs. */
static size_t choose_group(const job *self, const group *size) {
    size_t smallest = self->n_groups;
    for (size_t i = 0; i < self->n_groups; i++) {
        if (!fits(joined(&self->groups[i], size))) continue;
        if (size->family && self->groups[i].family == size->family) return i;
        if (smallest == self->n_groups || self->groups[i].n_funcs < self->groups[smallest].n_funcs)
            smallest = i;
    }
    /* A plan takes at most a third of the room that is left, so that many plans can be alive together. */
    size_t room = MOST_LIVE_PROGRAMS - ag__min(self->ane->n_live_programs, MOST_LIVE_PROGRAMS);
    return self->n_groups < ag__min(MOST_PROGRAMS, room / 3) ? self->n_groups : smallest;
}

static void make_groups(job *self) {
    for (size_t i = 0; i < self->n_kernels; i++) {
        group  size   = measure(self->kernels[i]->func);
        size_t chosen = choose_group(self, &size);
        if (chosen == self->n_groups) self->n_groups++;
        self->groups[chosen] = joined(&self->groups[chosen], &size);
        self->group_of[i]    = chosen;
    }
}

/* ---- Variants ---- */

/* Kernels of one kind differ in their weights alone. The result is valid until the next call. */
static ag__ane_cached_fallback *cached_fallback_for(ag__ane *ane, const ag__func *func) {
    uint64_t kind = 0;
    for (size_t i = 1; i < func->ops.count; i++) {
        const ag__op *op = ag__op_at(func, (ag__id)i);
        kind = ag__hash_bytes(ag__hash_word(ag__hash_word(kind, op->code), op->data_format != AG__DENSE),
                              &op->shape, sizeof op->shape);
    }
    for (size_t i = 0; i < ane->cached_fallbacks.count; i++)
        if (ane->cached_fallbacks.items[i].kind == kind) return &ane->cached_fallbacks.items[i];
    ag__ane_cached_fallback *cached = AG__PUSH(&ane->cached_fallbacks);
    if (cached)
        *cached = (ag__ane_cached_fallback){
            .kind = kind, .rewrites = ane->device->traits.rewrites, .first_compile = ane->n_compiles};
    return cached;
}

static void report(const ag__ane_program *program, const ag__ane_cached_fallback *cached) {
    static const char *const outcomes[] = {NULL, "joined outputs", "joined outputs, equal surfaces"};
    const ag__ane           *ane        = program->ane;
    if (program->variant > cached->variant)
        ag__notice(&ane->device->log, "%s runs on the Neural Engine only in a slower variant: %s",
                   program->procedures[0].source->name, outcomes[program->variant]);
    if (program->rewrites != cached->rewrites)
        ag__notice(&ane->device->log, "%s runs on the Neural Engine only with other ops: %s",
                   program->procedures[0].source->name, program->first_failure);
    for (size_t i = 0; ane->kernel_report && i < program->n_procedures; i++)
        ag__report_number(ane->kernel_report, program->procedures[i].source->name,
                          100 * program->procedures[i].error, "% error", outcomes[program->variant]);
}

static ag_status restart(void) {
    return AG__FAIL(AG_ERR_RESTART, "this process has used up its Neural Engine programs, after loading %zu",
                    ag__ane_count(0, 0).n_loads);
}

/* Puts members [first, first + count) into one program. */
static ag_status place(job *self, size_t first, size_t count, ag__ane_cached_fallback *cached) {
    if (self->pool_is_full || self->ane->n_live_programs >= MOST_LIVE_PROGRAMS)
        return AG__FAIL(AG_ERR_UNAVAILABLE, "there is no room for another program");
    ag__ane_program *program;
    AG__TRY(ag__ane_program_create(self->ane, self->funcs + first, count, &program));
    ag_status status = ag__ane_load_and_validate(program, cached->variant, cached->rewrites);
    if (status != AG_OK) {
        ag__ane_program_destroy(program);
        self->pool_is_full = status == AG_ERR_UNAVAILABLE;
        bool used_up       = cached->has_run && ag__ane_count(0, 0).n_retired >= RETIRED_TO_SUSPECT;
        return used_up && status != AG_ERR_MEMORY && !self->ane->worker.hung ? restart() : status;
    }
    report(program, cached);
    cached->variant  = program->variant;
    cached->has_run  = true;
    cached->rewrites = program->rewrites;
    program->n_users = count;
    for (size_t i = 0; i < count; i++) {
        self->members[first + i]->program = program;
        self->members[first + i]->index   = i;
        /* Baked weights are compiled again after each update, and only the first of those is checked. */
        self->members[first + i]->needs_check =
            !self->ane->device->traits.bake || cached->first_compile == self->ane->n_compiles;
    }
    return AG_OK;
}

/* ---- Falling back ---- */

static void name_the_failure(const ag__ane *ane, const char *kernel_name) {
    const ag__ane_machine *machine = &ane->runtime.machine;
    ag__prefix_error("%s failed on the Neural Engine of %s, macOS %s", kernel_name, machine->chip,
                     machine->macos);
}

ag_status ag__ane_give_up(ag__ane *ane, const char *kernel_name, ag_status cause) {
    name_the_failure(ane, kernel_name);
    snprintf(ane->failure, sizeof ane->failure, "%s", ag_last_error());
    if (!ane->may_fall_back) return cause == AG_ERR_MEMORY ? cause : AG_ERR_DEVICE;
    ane->device->name = "cpu" AG__ANE_LABEL;
    ag__notice(&ane->device->log, "going on by CPU: %s", ane->failure);
    return AG_OK;
}

/* With the thread's message as the cause. Whether the scheduler is to plan again without this function. */
static bool asks_for_six_kernels(ag__ane *ane, const ag__func *func) {
    if (!func->has_fallback || ane->worker.hung) return false;
    if (ane->kernel_report) ag__report_text(ane->kernel_report, func->name, ag_last_error(), true);
    name_the_failure(ane, func->name);
    if (!ane->device->traits.keeps_six_kernels)
        ag__notice(&ane->device->log, "falling back to the six kernels: %s", ag_last_error());
    ane->device->traits.keeps_six_kernels = true;
    return true;
}

/* The same, for a function that has int8 inputs. */
static bool asks_for_fp16_weights(ag__ane *ane, const ag__func *func) {
    if (!ag__has_int8_input(func) || ane->worker.hung) return false;
    if (ane->kernel_report) ag__report_text(ane->kernel_report, func->name, ag_last_error(), true);
    name_the_failure(ane, func->name);
    ag__ane_give_up_int8_inputs(ane);
    return true;
}

static bool asks_for_another_plan(ag__ane *ane, const ag__func *func) {
    return asks_for_six_kernels(ane, func) || asks_for_fp16_weights(ane, func);
}

static ag_status move_to_cpu(ag__ane *ane, const char *name, ag_status cause,
                             ag__ane_cached_fallback *cached) {
    if (ane->kernel_report) ag__report_text(ane->kernel_report, name, ag_last_error(), true);
    if (ane->worker.hung) return ag__ane_give_up(ane, name, cause);
    name_the_failure(ane, name);
    if (!ane->may_fall_back && !ane->kernel_report) return AG_ERR_DEVICE;
    cached->variant   = AG__N_VARIANTS;
    ane->device->name = "ane+cpu" AG__ANE_LABEL;
    ag__notice(&ane->device->log, "one kernel moves to the CPU: %s", ag_last_error());
    return AG_OK;
}

ag_status ag__ane_kernel_fall_back(ag__ane *ane, ag__kernel *kernel) {
    ag__ane_program         *program = kernel->program;
    ag__ane_cached_fallback *cached  = cached_fallback_for(ane, kernel->func);
    if (!cached) return AG__NO_MEMORY();
    char cause[AG__MESSAGE_BYTES];
    snprintf(cause, sizeof cause, "%s", ag_last_error());
    unsigned safest = ag__rewrites_for(NULL, ~0u) | AG__DEFENSIVE_REWRITES, before = program->rewrites;
    if (!program->has_tried_safest) {
        program->has_tried_safest = true;
        ag__ane_variant variant   = program->variant;
        ag_status       status    = ag__ane_load_and_validate(program, variant, safest);
        if (status == AG_OK) {
            ag__notice(&ane->device->log, "%s is compiled again with other ops: %s", kernel->func->name,
                       cause);
            cached->rewrites = program->rewrites;
            return AG_OK;
        }
        /* Its other functions still need the program. */
        if (ag__ane_may_try_again(ane, status)) status = ag__ane_load_and_validate(program, variant, before);
        if (status != AG_OK) return ag__ane_give_up(ane, kernel->func->name, status);
    }
    kernel->has_failed = true;
    ag__set_error("%s", cause);
    return asks_for_another_plan(ane, kernel->func)
               ? AG_OK
               : move_to_cpu(ane, kernel->func->name, AG_ERR_DEVICE, cached);
}

static ag_status place_alone(job *self, size_t member) {
    const ag__func          *func   = self->funcs[member];
    ag__ane_cached_fallback *cached = cached_fallback_for(self->ane, func);
    if (!cached) return AG__NO_MEMORY();
    if (cached->variant == AG__N_VARIANTS || self->ane->failure[0]) return AG_OK;
    ag_status status = place(self, member, 1, cached);
    if (status == AG_OK || status == AG_ERR_MEMORY || status == AG_ERR_RESTART) return status;
    if (asks_for_another_plan(self->ane, func)) return AG_ERR_UNSUPPORTED;
    return move_to_cpu(self->ane, func->name, status, cached);
}

static ag_status place_group(job *self, size_t index) {
    size_t count = 0;
    for (size_t i = 0; i < self->n_kernels; i++) {
        if (self->group_of[i] != index) continue;
        self->members[count] = self->kernels[i];
        self->funcs[count++] = self->kernels[i]->func;
    }
    if (count > 1 && !self->ane->failure[0]) {
        ag__ane_cached_fallback *cached = cached_fallback_for(self->ane, self->funcs[0]);
        if (!cached) return AG__NO_MEMORY();
        if (!cached->alone && cached->variant != AG__N_VARIANTS) {
            ag_status status = place(self, 0, count, cached);
            if (status == AG_OK || status == AG_ERR_MEMORY || status == AG_ERR_RESTART) return status;
            if (!ag__ane_may_try_again(self->ane, status))
                AG__TRY(move_to_cpu(self->ane, self->funcs[0]->name, status, cached));
            cached->alone = true;
        }
    }
    for (size_t i = 0; i < count; i++)
        AG__TRY(place_alone(self, i));
    return AG_OK;
}

/* ---- The whole ---- */

static ag_status place_all(job *self) {
    make_groups(self);
    /* A process that has retired nothing would gain nothing by starting again. */
    ag__ane_counts counts = ag__ane_count(0, 0);
    if (!self->ane->failure[0] && counts.n_retired > 0 &&
        counts.n_loads + self->n_groups > self->ane->program_budget)
        return restart();
    for (size_t i = 0; i < self->n_groups; i++)
        AG__TRY(place_group(self, i));
    for (size_t i = 0; i < self->n_kernels; i++) {
        ag__kernel *kernel = self->kernels[i];
        if (!kernel->program)
            AG__TRY(ag__cpu_compile(self->ane->device->host, kernel->func, AG__CPU_EXACT, &kernel->on_cpu));
    }
    return AG_OK;
}

ag_status ag__ane_compile(ag__ane *ane, const ag__func *const *funcs, size_t n_funcs, ag__kernel **kernels) {
    ag__arena arena = {0};
    job       self  = {.ane = ane, .kernels = kernels};
    self.groups     = ag__arena_alloc(&arena, n_funcs + 1, sizeof *self.groups);
    self.group_of   = ag__arena_alloc(&arena, n_funcs + 1, sizeof *self.group_of);
    self.members    = ag__arena_alloc(&arena, n_funcs + 1, sizeof(ag__kernel *));
    self.funcs      = ag__arena_alloc(&arena, n_funcs + 1, sizeof(const ag__func *));
    bool has_memory = self.groups && self.group_of && self.members && self.funcs;
    for (size_t i = 0; i < n_funcs; i++) {
        kernels[i] = calloc(1, sizeof *kernels[i]);
        if (kernels[i]) kernels[i]->func = funcs[i];
        has_memory = has_memory && kernels[i];
    }
    self.n_kernels = n_funcs;
    ane->n_compiles++;
    ag_status status = has_memory ? place_all(&self) : AG__NO_MEMORY();
    for (size_t i = 0; status != AG_OK && i < n_funcs; i++) {
        ag__ane_kernel_destroy(kernels[i]);
        kernels[i] = NULL;
    }
    ag__arena_free(&arena);
    return status;
}

void ag__ane_kernel_destroy(ag__kernel *kernel) {
    if (!kernel) return;
    if (kernel->program && --kernel->program->n_users == 0) {
        ag__ane_program_destroy(kernel->program);
        ag__ane_count(0, 1);
    }
    ag__cpu_kernel_destroy(kernel->on_cpu);
    free(kernel);
}
