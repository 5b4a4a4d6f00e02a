/* A policy decides where ops run and how they are grouped into kernels. It reads the device's traits and its
 * support query, never its name. */
#ifndef AG_LOWER_POLICY_H
#define AG_LOWER_POLICY_H

#include "lower/step.h"

typedef struct ag__policy {
    /* The lane of an op that has operands. All earlier ops have theirs. */
    ag__lane (*lane_of)(const ag__step_ir *step, ag__id id);
    /* For an op that is not on the host's lane: the name of the kernel that starts with it, or NULL if it
     * joins the kernel of `previous`. That is the last such op of the same call and phase, or 0 if there is
     * none, and then a kernel must start. */
    const char *(*kernel_starting_at)(const ag__step_ir *step, ag__id id, ag__id previous);
    /* Weight gradients on the device join the backward kernel. That form is unproven, so the device may
     * refuse such a kernel and ask for the six. */
    bool fuses_backward;
} ag__policy;

/* kFwdAttn, kFwdFFN, kFFNBwd, kSdpaBwd1, kSdpaBwd2 and kQKVb, which every other policy can fall back to. */
extern const ag__policy ag__six_kernels;

extern const ag__policy ag__chip_policy; /* faster, by the cost model */

/* Sets the step's policy: the spec's, or else the one that suits its traits, with the best dw_share. */
ag_status ag__choose_policy(ag__step_ir *step);

#endif
