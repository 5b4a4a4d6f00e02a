/* What the stand-in's files share. The classes are Objective-C; the machine behind them is C. */
#ifndef STANDIN_INTERNAL_H
#define STANDIN_INTERNAL_H

#include "standin/standin.h"

#include "cpu/emulator.h"
#include "mil/syntax.h"

/* ---- settings.c ---- */

typedef struct standin_settings {
#define NUMBER(name, initial) long name;
#define TEXT(name) char name[512];
#include "standin/settings.def"
#undef NUMBER
#undef TEXT
} standin_settings;

extern standin_settings settings;

typedef enum count_id {
#define EVENT(name) COUNT_##name,
#define LEVEL(name) COUNT_##name,
#include "standin/counts.def"
#undef EVENT
#undef LEVEL
    N_COUNTS
} count_id;

const ag__chip *chip_model(void);
unsigned        chip_faults(void); /* those that the settings switch on */
long            n_rests(void);     /* long waits that the device has made */

long count_add(count_id which, long amount); /* returns the new count */
void hang_if(bool hangs);                    /* until standin_end_hang */
void hang_is_over(void);                     /* this thread's call has done its work */

_Noreturn void misuse(const char *format, ...) AG__PRINTF(1);
void          *allocate(size_t count, size_t item_bytes); /* zeroed, and never NULL */

/* ---- surface.c ---- */

typedef struct surface {
    unsigned char  *host, *engine; /* two mappings of the same pages */
    size_t          size_bytes;
    long            n_readers, n_writers, n_references;
    bool            is_dead, host_wrote, is_large, is_zero;
    size_t          int8_pitch; /* of a picture with 8-bit pixels; else 0 */
    struct surface *next;
} surface;

surface *surface_create(size_t size_bytes);
void    *surface_retain(surface *self);
size_t   surface_size(surface *self);
bool     surface_release(const void *object); /* false if it is no surface */
int32_t  surface_lock(surface *self, uint32_t options, uint32_t *seed);
int32_t  surface_unlock(surface *self, uint32_t options, uint32_t *seed);
void    *surface_address(surface *self);
/* The engine is about to use it. Returns whether the host has written to it since the last time. */
bool surface_use(surface *self, bool writes, size_t tensor_bytes);

/* ---- compiler.c ---- */

typedef struct failure {
    long code;
    char text[768];
} failure;

bool fail(failure *why, long code, const char *format, ...) AG__PRINTF(3); /* returns false */

typedef struct tensor {
    char   name[AG__NAME_BYTES + 8]; /* an output's ends in @output */
    size_t symbol, element_bytes;
    size_t batches, channels, height, width;
    size_t batch_stride, plane_stride, row_stride;
} tensor;

typedef struct procedure {
    char      name[AG__NAME_BYTES];
    ag__func *func;
    tensor   *tensors; /* the inputs, then the outputs, as declared */
    bool      is_corrupt, fails_to_evaluate;
    double    modelled_ms;
    /* Made by the engine. */
    ag__emulator_kernel *kernel;
} procedure;

typedef struct program {
    char      *key;
    procedure *procedures; /* by ID */
    size_t     n_procedures, n_symbols[2], weight_bytes;
    long       n_references, n_loads;
} program;

/* Reads <folder>/model.mil and the files that it names. */
program *program_compile(const char *folder, failure *why);
void     program_release(program *self);
void     compiler_reset(void);

/* ---- refusals.c: what is reported to fail, whatever anegrad's rule checker says. Each gives NULL or a
 * reason. ---- */

const char *compile_refusal(const ag__mil_function *function);
const char *evaluation_refusal(const ag__mil_function *function);

/* ---- engine.c: the daemon and the hardware. Safe on any thread. ---- */

/* A program's place in the pool. Zeroed is none. */
typedef struct instance {
    program *program; /* NULL once unloaded */
    bool     has_slot;
    long     epoch;
} instance;

typedef struct request {
    size_t   procedure, count[2]; /* inputs, outputs */
    surface *surfaces[2][255];
    size_t   symbols[2][255];
    bool     has_run;
} request;

void engine_reset(void);
bool engine_is_cached(const char *key);
void engine_purge(const char *key);
bool engine_compile(const char *key, const char *folder, bool by_client, failure *why);
bool engine_load(const char *key, instance *self, failure *why);
void engine_unload(instance *self);
void engine_release(instance *self);
bool engine_evaluate(const instance *self, request *work, failure *why);

void remove_folder(const char *path);

#endif
