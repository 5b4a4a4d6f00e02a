/* The optimizer of a graph's trained parameters. It owns their gradients and its own state. What the state
 * is, and how it updates a weight, is its rule's business, and nothing else knows. */
#ifndef AG_TRAIN_OPTIMIZER_H
#define AG_TRAIN_OPTIMIZER_H

#include <anegrad/train.h>

#include "cpu/cpu.h"
#include "sched/runtime.h"

#define AG__UPDATE_NAME "adamw"   /* in timings */
#define AG__STATE_PREFIX "adamw." /* starts the name of every state in a checkpoint */

enum { AG__MAX_STATES = 2 };

/* One update of all parameters. */
typedef struct ag__update {
    const ag_trainer_options *options;
    uint64_t                  count; /* from 1 */
    double                    learning_rate, gradient_scale;
} ag__update;

/* Some adjacent values of one parameter. Each array starts at value `first`. */
typedef struct ag__update_span {
    const ag__param *param;
    size_t           first, count;
    void            *weights, *states[AG__MAX_STATES];
    ag__rows         copy; /* the device's, which gets the new weights too; may be absent */
} ag__update_span;

/* Its functions run on any thread. */
typedef struct ag__optimizer_rule {
    ag__dtype weight_dtype;
    size_t    n_states; /* arrays, each with one element for each of a parameter's */
    struct {
        const char *prefix;     /* of its name in a checkpoint */
        size_t      item_bytes; /* 4 is an fp32; anything less is bits that only the rule can read */
    } states[AG__MAX_STATES];
    void (*update)(const ag__isa *isa, const ag__update *update, const ag__update_span *span);
    /* To and from fp32, by way of which a state passes from one rule to another. */
    void (*unpack)(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays to);
    void (*pack)(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays from);
    /* Sets a whole parameter's first state. NULL leaves it as zeros. */
    void (*start)(const ag__update_span *span);
} ag__optimizer_rule;

/* The rule for trained weights of that type: AdamW for fp32, and its lean forms for bf16 and fp16. */
const ag__optimizer_rule *ag__adamw_rule(ag__dtype weight_dtype);

/* Bytes of weight and state for each trained value. */
size_t ag__optimizer_value_bytes(const ag__optimizer_rule *rule);

typedef struct ag__optimizer ag__optimizer;

/* Sets each trained parameter's `gradient`, until the optimizer is destroyed. They keep their types. */
ag_status ag__optimizer_create(ag__runtime *runtime, ag__optimizer **out);
void      ag__optimizer_destroy(ag__optimizer *optimizer);

/* For the graph's parameter of that index; NULL for a frozen one. An array is padded to whole 32-bit words.
 */
const ag__optimizer_rule *ag__optimizer_rule_of(const ag__optimizer *optimizer, size_t param);
void                     *ag__optimizer_state(const ag__optimizer *optimizer, size_t param, size_t state);

/* Sets a stretch of that parameter's weights and state from arrays that are in another rule's form. */
void ag__optimizer_import(ag__optimizer *optimizer, size_t param, const ag__optimizer_rule *rule,
                          ag__update_span from);

/* The L2 norm of all gradients. It reads only those that the BLAS wrote, or that were summed over ranks. */
double ag__optimizer_measure(ag__optimizer *optimizer);
/* As of that measurement, the first parameter whose gradient is all zero, or NULL. Adapters do not count:
 * A has no gradient while B is zero. */
const ag__param *ag__optimizer_find_zero(const ag__optimizer *optimizer);

/* The device's copies of the weights are written in the same pass. On a device that overlaps, the work is
 * deferred into the next forward pass: see ag__runtime_finish_update. */
ag_status ag__optimizer_update(ag__optimizer *optimizer, const ag__update *update);

#endif
