/* Who is still there. MPI waits for ever on a machine that sleeps or has lost its cable, so each rank sends
 * the others a beat a few times a second, and a farewell when it leaves. */
#ifndef AG_MPI_ROLL_CALL_H
#define AG_MPI_ROLL_CALL_H

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>

#define AG__BEAT_SECONDS 0.25

typedef struct ag__peer {
    /* Counted in our own beats, not by the clock: a job that was suspended as a whole has lost nobody. */
    uint64_t silent_beats;
    bool     has_left;
    uint64_t n_operations; /* that it had taken part in when it left */
} ag__peer;

typedef struct ag__roll_call {
    MPI_Comm  comm;
    int       rank, n_ranks, n_left;
    ag__peer *peers; /* by rank, with this one */
    double    timeout_seconds, next_beat_at;
    uint64_t  n_operations;                       /* the collective ones that this rank has asked for */
    char      failure[MPI_MAX_ERROR_STRING + 16]; /* the first; empty while all is well */
} ag__roll_call;

/* Records the failure, if an MPI call's result is one. Returns whether all is still well. */
bool ag__roll_call_check(ag__roll_call *roll, int result);

/* Beats if that is due, listens, and records a rank that is lost or has left too early. */
void ag__roll_call_take(ag__roll_call *roll);
void ag__roll_call_leave(ag__roll_call *roll);

#endif
