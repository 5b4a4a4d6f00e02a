/* The fallbacks of one program. Its variant changes its ports and files, and its rewrites change its ops. */
#include "ane/ane.h"

#include <stdio.h>

enum { N_OP_CHOICES = 3 };

bool ag__ane_may_try_again(const ag__ane *ane, ag_status status) {
    return status != AG_ERR_UNAVAILABLE && status != AG_ERR_MEMORY && !ane->worker.hung;
}

typedef struct search {
    ag__ane_program *program;
    ag_status        first_status;
    bool             has_loaded; /* in this variant */
} search;

static ag_status attempt(search *self) {
    ag_status status = ag__ane_program_load(self->program);
    self->has_loaded |= status == AG_OK;
    if (status == AG_OK) status = ag__ane_self_check(self->program);
    if (status != AG_OK && self->first_status == AG_OK) {
        self->first_status = status;
        snprintf(self->program->first_failure, sizeof self->program->first_failure, "%s", ag_last_error());
    }
    return status;
}

/* A program that loads but goes wrong next avoids the disputed forms. One that does not load keeps to the
 * proven ops. Both have their weights in fp16. Last come the ops as they were expanded. A choice that gives
 * the same text as an earlier one is skipped. */
static ag_status try_each_choice_of_ops(search *self, unsigned wanted) {
    unsigned  tried[N_OP_CHOICES];
    ag_status status = AG_OK;
    for (size_t i = 0; i < N_OP_CHOICES; i++) {
        unsigned plainer = wanted & ~(unsigned)(AG__SPEED_REWRITES | AG__INT8_REWRITES);
        plainer =
            self->has_loaded ? plainer | AG__DEFENSIVE_REWRITES : plainer & ~(unsigned)AG__UNPROVEN_REWRITES;
        AG__TRY(ag__ane_program_rewrite(self->program, i == 0 ? wanted : i == 1 ? plainer : 0));
        tried[i] = self->program->applied;
        if (i > 0 && (tried[i] == tried[0] || tried[i] == tried[i - 1])) continue;
        status = attempt(self);
        if (status == AG_OK || !ag__ane_may_try_again(self->program->ane, status)) break;
    }
    return status;
}

ag_status ag__ane_load_and_validate(ag__ane_program *program, ag__ane_variant first_variant,
                                    unsigned rewrites) {
    search self = {.program = program};
    for (program->variant = first_variant; program->variant < AG__N_VARIANTS; program->variant++) {
        self.has_loaded  = false;
        ag_status status = try_each_choice_of_ops(&self, rewrites);
        if (status == AG_OK || self.first_status == AG_OK || !ag__ane_may_try_again(program->ane, status))
            return status;
        if (!self.has_loaded && program->variant == AG__VARIANT_JOINED)
            break; /* the next has the same text */
    }
    return AG__FAIL(self.first_status, "%s", program->first_failure);
}
