/* The Neural Engine as a device. From the bottom up:
 *
 *   runtime, surface, model, layout   Apple's interface
 *   worker                            the thread that makes the blocking calls
 *   program, binding                  IR functions as a loaded program, and one of them on its buffers
 *   selfcheck, batchcheck             comparing with the CPU, on seeded inputs and on real ones
 *   variants, compile                 which variant of which programs, or else the CPU
 *   open, faults, device              start-up, the vtable, and recovery from a failed call
 *   int8                              which compressed forms work here
 *   share                             the caller's surfaces and events */
#ifndef AG_ANE_ANE_H
#define AG_ANE_ANE_H

#include "ane/device.h"
#include "ane/layout.h"
#include "ane/model.h"
#include "ane/share.h"
#include "ane/surface.h"
#include "ane/worker.h"
#include "base/report.h"
#include "cpu/kernel.h"
#include "mil/rewrite.h"

/* A test build marks the device's name, so that its output cannot pass for a Mac's. */
#ifndef AG__ANE_LABEL
#define AG__ANE_LABEL ""
#endif

/* Reports on what the framework accepts conflict, so each variant of a program gives up more speed to satisfy
 * more. */
typedef enum ag__ane_variant {
    AG__VARIANT_PLAIN,   /* one weight file, separate outputs, and no copies */
    AG__VARIANT_JOINED,  /* a file for each tensor, and one concatenated output */
    AG__VARIANT_UNIFORM, /* also every input copied into a surface of the largest one's size */
    AG__N_VARIANTS
} ag__ane_variant;

/* The fallback that a kind of kernel needed, so that the next compile starts from it. */
typedef struct ag__ane_cached_fallback {
    uint64_t        kind;
    ag__ane_variant variant; /* AG__N_VARIANTS is the CPU */
    bool            alone, has_run;
    unsigned        rewrites;
    size_t          first_compile; /* the one that first had such a kernel */
} ag__ane_cached_fallback;

typedef struct ag__ane {
    ag_device      *device;
    ag__ane_runtime runtime;
    ag__ane_worker  worker;
    bool            may_fall_back, holds_lock;
    ag__ane_path    path; /* the one to try first */
    bool            has_other_path;
    size_t          program_budget, n_live_programs, n_compiles;
    unsigned        faults; /* a set of ag__fault */
    bool            faults_are_measured, has_tried_int8, events_have_failed;
    AG__LIST(ag__ane_cached_fallback) cached_fallbacks;
    const ag__report *kernel_report;              /* gets each kernel's error; may be NULL */
    char              failure[AG__MESSAGE_BYTES]; /* why the engine was given up; empty while it works */
    /* Destroyed while a call hung, and so still in its reach. */
    struct ag__ane_program *orphan_programs;
    struct ag__ane_binding *orphan_bindings;
} ag__ane;

/* ---- program.c ---- */

typedef struct ag__ane_procedure {
    const ag__func   *source;
    ag__func         *expanded;
    ag__ane_signature signature;
    ag__buffer        staging[AG__ANE_MAX_PORTS]; /* for the ports that cannot use a call's own buffer */
    double            error;                      /* in the self-check */
} ag__ane_procedure;

typedef struct ag__ane_program {
    ag__ane        *ane;
    ag__ane_variant variant;
    unsigned        rewrites, applied;     /* those asked for, and those of them that change a function */
    char first_failure[AG__MESSAGE_BYTES]; /* why it is not in the first variant or with the first rewrites */
    ag__ane_path            path;
    ag__mil_bundle          bundle; /* while loading */
    ag__ane_model           model;
    bool                    is_probe; /* see ag__ane_probe_create */
    bool                    is_loaded, has_tried_safest;
    bool                    is_assumed; /* the framework reported no usable layout */
    size_t                  generation; /* counts loads, each of which may bring new signatures */
    size_t                  n_users;
    struct ag__ane_program *next_orphan;
    size_t                  n_procedures;
    ag__ane_procedure       procedures[];
} ag__ane_program;

/* The functions outlive the program. ag__ane_program_rewrite comes before the first load. */
ag_status ag__ane_program_create(ag__ane *ane, const ag__func *const *funcs, size_t n_funcs,
                                 ag__ane_program **out);
/* A program of functions that are in the ANE's form already, which it owns from now on, even after a
 * failure. No rule is checked, and the self-check makes no allowance for fp16. */
ag_status ag__ane_probe_create(ag__ane *ane, ag__func **funcs, size_t n_funcs, ag__ane_program **out);
/* Expands the functions, with these rewrites, for the next load. The worker is idle. */
ag_status ag__ane_program_rewrite(ag__ane_program *program, unsigned rewrites);
void      ag__ane_program_destroy(ag__ane_program *program);
/* Unloads, then prints the program in its variant, checks the rules and loads it, by the device's first
 * path and then by the other. Statuses are those of ag__ane_model_load. The worker is idle. */
ag_status ag__ane_program_load(ag__ane_program *program);
void      ag__ane_program_unload(ag__ane_program *program);

/* ---- binding.c ---- */

typedef struct ag__ane_binding {
    ag__ane                *ane;
    ag__ane_program        *program;
    ag__ane_procedure      *procedure;
    size_t                  generation;
    ag__object              request;
    bool                    staged[AG__ANE_MAX_PORTS];
    void                   *owner;  /* the call that made it */
    ag__ane_events          events; /* of the job in hand, if it has any */
    struct ag__ane_binding *next_orphan;
    ag__buffer              buffers[]; /* the source function's inputs, then its outputs */
} ag__ane_binding;

ag_status ag__ane_binding_create(ag__ane_program *program, size_t index, const ag__buffer *buffers,
                                 ag__ane_binding **out);
void      ag__ane_binding_destroy(ag__ane_binding *binding);
/* Makes the request, unless it has been made since the program was last loaded. */
ag_status ag__ane_binding_prepare(ag__ane_binding *binding);
/* A new request, in a pool, once the binding is prepared. `events` may be nil. */
ag__object  ag__ane_binding_request(const ag__ane_binding *binding, ag__object events);
ag__ane_job ag__ane_binding_job(ag__ane_binding *binding, double *times);
/* After its job hung: see ag__surface_abandon. */
ag_status ag__ane_binding_abandon(const ag__ane_binding *binding);

static inline size_t ag__ane_n_ports(const ag__func *func) {
    return func->inputs.count + func->outputs.count;
}

/* The number of elements in the memory of the inputs, then of the outputs. */
size_t ag__ane_port_size(const ag__func *func, size_t index);

/* ---- selfcheck.c ---- */

/* Runs each function of a loaded program on seeded inputs, and compares it with the CPU. */
ag_status ag__ane_self_check(ag__ane_program *program);

/* Runs a loaded program's first function once on seeded inputs, and gives its first output and the CPU's. */
ag_status ag__ane_sample(ag__ane_program *program, uint16_t *engine, uint16_t *cpu);

#define AG__ANE_TOLERANCE 0.05 /* relative L2, for each output; real hardware is a few percent off */

/* In the L2 norm. Below fp16's normal range only the absolute error counts. Infinite if a value is not
 * finite. */
double ag__ane_relative_error(const uint16_t *actual, const uint16_t *expected, size_t count);
/* The largest among an expanded function's outputs. *worst, unless it is NULL, gets that output's index. */
double ag__ane_worst_error(const ag__func *func, void *const *actual, void *const *expected, size_t *worst);

/* ---- batchcheck.c ---- */

typedef enum ag__ane_verdict {
    AG__AGREES,
    AG__OVERFLOW_SHOWS, /* the caller will see it, and scale down */
    AG__OVERFLOW_HIDES, /* the outputs are wrong but look ordinary */
    AG__DISAGREES
} ag__ane_verdict;

/* Compares the outputs of a call that has just run with the CPU's. After the last two verdicts, the buffers
 * hold the CPU's results, and the thread's message says what was wrong. */
ag_status ag__ane_check_call(ag__ane *ane, ag__kernel *kernel, const ag__buffer *buffers,
                             ag__ane_verdict *out);

/* ---- variants.c ---- */

/* Loads a program and checks it, in the first variant and with the first choice of ops that work. */
ag_status ag__ane_load_and_validate(ag__ane_program *program, ag__ane_variant first_variant,
                                    unsigned rewrites);
/* Whether another variant might not fail in this way. */
bool ag__ane_may_try_again(const ag__ane *ane, ag_status status);

/* ---- compile.c ---- */

struct ag__kernel {
    const ag__func  *func;
    ag__ane_program *program; /* NULL for a kernel that never ran on the engine */
    size_t           index;
    ag__cpu_kernel  *on_cpu;
    bool             needs_check; /* each of its calls, on real data */
    bool             has_failed;  /* that check, so it runs on the CPU */
};

/* The worker is idle. */
ag_status ag__ane_compile(ag__ane *ane, const ag__func *const *funcs, size_t n_funcs, ag__kernel **kernels);
void      ag__ane_kernel_destroy(ag__kernel *kernel);
/* After a call of the kernel has failed on real data, with the thread's message as the cause: gives the
 * kernel safer ops, or else moves it to the CPU. The worker is idle. */
ag_status ag__ane_kernel_fall_back(ag__ane *ane, ag__kernel *kernel);

/* With the thread's message as the cause. AG_OK if the CPU may take over; a notice then says so. */
ag_status ag__ane_give_up(ag__ane *ane, const char *kernel_name, ag_status cause);

/* ---- device.c ---- */

struct ag__call {
    ag__kernel      *kernel;
    ag__ane_binding *binding;     /* NULL on the CPU */
    size_t           n_failures;  /* since it last ran well */
    size_t           checks_left; /* tries at the check on real data; 0 once it has passed */
    bool             has_run;
    ag__buffer      *buffers;
    void            *ports[];
};

static inline bool ag__ane_runs_on_engine(const ag__ane *ane, const ag__call *call) {
    return call->binding && !call->kernel->has_failed && !ane->failure[0];
}

ag__ane *ag__ane_of(const ag_device *device); /* NULL for another kind of device */
/* Waits for every call that has been submitted. */
ag_status ag__ane_drain(ag__ane *ane);

/* ---- faults.c ---- */

/* Sets ane->faults. If the check cannot run, they are those reported for the chip. */
ag_status ag__ane_find_faults(ag__ane *ane);
void      ag__ane_report_faults(const ag__ane *ane, const ag__report *report);

/* ---- int8.c ---- */

/* The vtable's try_int8. The worker is idle. */
ag_status ag__ane_try_int8(ag__ane *ane);
/* With the thread's message as the cause. */
void ag__ane_give_up_int8_inputs(ag__ane *ane);

/* ---- share.c ---- */

bool ag__ane_event_reaches(const ag__ane_runtime *runtime, void *event, uint64_t value, double timeout_s);
void ag__ane_event_set(const ag__ane_runtime *runtime, void *event, uint64_t value);
/* NULL if the engine itself can wait for and signal these events. */
const char *ag__ane_why_host_waits(const ag__ane *ane, const ag__call *call, const ag__ane_events *events);

/* ---- open.c ---- */

/* Finds the framework, takes the lock, and runs a small program to choose a path. */
ag_status ag__ane_open(ag_device *device, bool may_fall_back, ag__ane **out);
void      ag__ane_close(ag__ane *ane);

/* Loads and validates that small program by the device's paths, and gives its error against the CPU.
 * `bundle`, unless it is NULL, gets a description of the compiled program. */
ag_status ag__ane_smoke_test(ag__ane *ane, double *error, bool *layout_is_assumed, const ag__report *bundle);

#endif
