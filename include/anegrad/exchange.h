/* Data-parallel training: several ranks hold the same model, each takes a share of a step's sequences, and
 * their gradients are summed (an all-reduce). The library moves no bytes itself: an ag_exchange is the set of
 * collectives that it calls. mpi.h provides one, and so can any other transport.
 *
 * A call that is "collective" is made by every rank, in the same order. If it fails on one it fails on
 * all, with a message that names the rank. */
#ifndef ANEGRAD_EXCHANGE_H
#define ANEGRAD_EXCHANGE_H

#include "train.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ag_combination { AG_SUM = 0, AG_MAX = 1 } ag_combination;

/* Every rank gets the same calls with the same sizes, on the caller's thread, and must end up with the same
 * bits. One that fails returns ag_exchange_fail(), and so do all later ones. */
typedef struct ag_exchange {
    size_t size;
    size_t rank, n_ranks;
    void  *user;
    /* Starts to sum at most 2^20 values over the ranks, in place, and returns while that goes on. */
    void (*start_sum)(void *user, float *values, size_t n_values);
    /* Returns once all of those sums are done. The next two are never called while one is under way. */
    ag_status (*finish_sums)(void *user);
    ag_status (*combine)(void *user, double *values, size_t n_values, ag_combination how); /* in place */
    ag_status (*broadcast)(void *user, void *bytes, size_t size_bytes, size_t from_rank);
} ag_exchange;

/* Collective. Checks that all ranks have the same version, model, precision and recipe, then gives each the
 * trained weights and the optimizer's state of rank 0, which alone need have loaded a checkpoint. The
 * exchange is copied; its `user` outlives the trainer's last step.
 *
 * From then on ag_trainer_step and ag_trainer_update are collective. A rank passes its own sequences, which
 * may be none. The result is that of all ranks' sequences together, except for its time and flops. */
AG_API ag_status ag_trainer_join(ag_trainer *trainer, const ag_exchange *exchange);

/* Collective. Returns the status of the first rank whose own is not AG_OK, and makes that rank's
 * ag_last_error() everyone's. Here and below, a NULL exchange is a rank that is alone. */
AG_API ag_status ag_exchange_agree(const ag_exchange *exchange, ag_status status);

/* Collective. Fails with AG_ERR_INVALID unless `value` is the same on every rank. */
AG_API ag_status ag_exchange_compare(const ag_exchange *exchange, const char *name, const char *value);

/* Sets ag_last_error() and returns `status`: for a transport, or for a failure to be agreed on. */
AG_API ag_status ag_exchange_fail(ag_status status, const char *message);

#ifdef __cplusplus
}
#endif
#endif
