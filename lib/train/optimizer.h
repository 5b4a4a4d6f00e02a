/* The optimizer of a graph's trained parameters. It owns their gradients and its own state. What the state
 * is, and how it updates a weight, is its rule's business, and nothing else knows. */
#ifndef AG_TRAIN_OPTIMIZER_H
#define AG_TRAIN_OPTIMIZER_H

#include <anegrad/train.h>

#include "cpu/cpu.h"
#include "sched/runtime.h"

enum { AG__MAX_STATES = 2 };

/* One update of all parameters. */
typedef struct ag__update {
    const ag_trainer_options *options;
    uint64_t                  count; /* from 1 */
    double                    learning_rate, gradient_scale;
} ag__update;

/* Some adjacent values of one parameter. */
typedef struct ag__update_span {
    const ag__param *param;
    size_t           first, count;
    void            *states[AG__MAX_STATES]; /* from the same value on */
    void            *copy;                   /* the device's, which gets the new weights too; may be NULL */
    ag__dtype        copy_dtype;
} ag__update_span;

typedef struct ag__optimizer_rule {
    const char *name;
    size_t      n_states; /* arrays, each with one element for each of a parameter's, that start as zeros */
    struct {
        const char *prefix; /* of its name in a checkpoint */
        ag__dtype   dtype;
    } states[AG__MAX_STATES];
    void (*update)(const ag__isa *isa, const ag__update *update,
                   const ag__update_span *span); /* on any thread */
} ag__optimizer_rule;

extern const ag__optimizer_rule ag__adamw_rule;

/* Bytes of state for each trained value. */
size_t ag__optimizer_state_bytes(const ag__optimizer_rule *rule);

typedef struct ag__optimizer ag__optimizer;

/* Sets each trained parameter's `gradient`, until the optimizer is destroyed. */
ag_status ag__optimizer_create(ag__runtime *runtime, const ag__optimizer_rule *rule, ag__optimizer **out);
void      ag__optimizer_destroy(ag__optimizer *optimizer);
/* One of the rule's arrays for the graph's parameter of that index; NULL for a frozen one. */
void *ag__optimizer_state(const ag__optimizer *optimizer, size_t param, size_t state);

/* The L2 norm of all gradients. */
double ag__optimizer_measure(ag__optimizer *optimizer);
/* As of that measurement, the first parameter whose gradient is all zero, or NULL. Adapters do not count:
 * A has no gradient while B is zero. */
const ag__param *ag__optimizer_find_zero(const ag__optimizer *optimizer);

/* The device's copies of the weights are written in the same pass. On a device that overlaps, the work is
 * deferred into the next forward pass: see ag__runtime_finish_update. */
ag_status ag__optimizer_update(ag__optimizer *optimizer, const ag__update *update);

#endif
