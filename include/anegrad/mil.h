/* MIL, the text that the Neural Engine's compiler takes: reading, printing and checking it, and seeing
 * what anegrad writes. raw.h runs it. */
#ifndef ANEGRAD_MIL_H
#define ANEGRAD_MIL_H

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A parsed program. It need not be valid for the ANE. */
typedef struct ag_mil ag_mil;

/* `path` is a .mil file, or a folder that holds model.mil. Blob files are looked for beside it. */
AG_API ag_status ag_mil_load(const char *path, ag_mil **out);
/* `folder` is what "@model_path" stands for; it may be NULL if the text names no blob file. */
AG_API ag_status ag_mil_parse(const char *text, const char *folder, ag_mil **out);
AG_API void      ag_mil_destroy(ag_mil *mil);

/* The program in the layout of Apple's compiler. Free *text with ag_free. */
AG_API ag_status ag_mil_format(const ag_mil *mil, char **text);

/* A broken rule. It and its strings last until the callback returns. */
typedef struct ag_mil_finding {
    size_t      size;
    const char *path; /* of the text; NULL if it was not loaded from a file */
    size_t      line;
    size_t      is_error; /* 0 for a warning: a form that is disputed, unproven or slow */
    const char *rule;     /* its id, such as "port-width" */
    const char *message;  /* the op, its type and shape, and what is wrong */
    const char *remedy;
} ag_mil_finding;

typedef void (*ag_mil_finding_fn)(void *user, const ag_mil_finding *finding);

/* Reports, by line, each rule that the program breaks on `chip`, or with NULL on any chip. Names are
 * such as "m1", "m3-ultra" and "m4-max".
 * `report` may be NULL. If there is an error among them, the status is AG_ERR_UNSUPPORTED and the
 * message is the first one's. */
AG_API ag_status ag_mil_check(ag_mil *mil, const char *chip, ag_mil_finding_fn report, void *user);

/* An estimate of one call on a chip's Neural Engine, from other projects' published timings. */
typedef struct ag_mil_estimate {
    size_t size;
    double ms;          /* The sum of the next four. */
    double call_ms;     /* The fixed cost of a call in a tight loop. */
    double transfer_ms; /* Reading the inputs and writing the outputs, weights aside. */
    double
        matmul_ms; /* For each matmul or conv, its arithmetic or reading its weight, whichever is longer. */
    double vector_ms; /* Every other op. */
    double flops;     /* In the matmuls and convs. */
} ag_mil_estimate;

/* Estimates a function from its text alone, so no blob file is needed. A NULL `function` takes "main", or
 * the only one. */
AG_API ag_status ag_mil_cost(const ag_mil *mil, const char *function, const char *chip, ag_mil_estimate *out);

/* Writes the programs that a training step on `batch` sequences of `seq` tokens gives the ANE, as
 * <folder>/<kernel>/model.mil with its blob files, and passes each such path to `wrote`, which may be
 * NULL. The model must be on an fp16 device, whose options decide the programs' form. */
AG_API ag_status ag_mil_dump(ag_model *model, size_t batch, size_t seq, const char *folder, ag_log_fn wrote,
                             void *user);

#ifdef __cplusplus
}
#endif
#endif
