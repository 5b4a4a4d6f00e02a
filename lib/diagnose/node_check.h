/* A node is checked inside the smallest model that has it: between an embedding and a head, or in
 * place of one. So it takes the same path through lowering and the scheduler as it does in training. */
#ifndef AG_DIAGNOSE_NODE_CHECK_H
#define AG_DIAGNOSE_NODE_CHECK_H

#include "base/report.h"
#include "train/trainer.h"

#define AG__BYPASS "check_bypass" /* a node of the check's own, and its table */

/* The model on one device, with the seeded weights. Zeroed is empty. */
typedef struct ag__checked_model {
    ag_model   *model;
    ag_trainer *trainer; /* it has taken one step, which changed no weight */
    double      loss;    /* the mean */
} ag__checked_model;

typedef struct ag__node_check {
    ag_check_options  options; /* with defaults filled in */
    ag_device        *device, *exact_device;
    ag_registry      *registry;
    char             *config_json;
    size_t            node; /* its index in the graph */
    size_t            n_tokens;
    int32_t          *tokens; /* one more than n_tokens: each is the target of the one before */
    float            *losses;
    ag__checked_model exact, tested;

    ag__report report;
    ag_status  verdict; /* the first fault, and its message */
    char       fault[AG__MESSAGE_BYTES];
} ag__node_check;

/* Reports a failed row. Its text is the thread's message. */
void ag__check_fault(ag__node_check *check, ag_status status, const char *name, double value,
                     const char *unit);

/* Each reports one section. What they find is a fault; their status says that they could not go on. */
ag_status ag__check_differences(ag__node_check *check);
ag_status ag__check_decoding(ag__node_check *check);
ag_status ag__check_rules(ag__node_check *check);
ag_status ag__check_cost(ag__node_check *check);
ag_status ag__check_device(ag__node_check *check); /* compares `tested` with `exact` */

/* Adds to the thread's message the op that first goes wrong in the device's precision, if it can be found. */
void ag__check_name_op(const ag__node_check *check, const ag_device *device);
/* Whether the node has an op whose gradient jumps, such as relu. */
bool ag__check_has_corners(const ag__node_check *check);

#endif
