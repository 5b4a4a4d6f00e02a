#include "mpi/roll_call.h"

#include "base/clock.h"

#include <stdio.h>

/* A message is this, or a farewell's count of operations. */
static const uint64_t BEAT = UINT64_MAX;

bool ag__roll_call_check(ag__roll_call *roll, int result) {
    if (result != MPI_SUCCESS && !*roll->failure) {
        char text[MPI_MAX_ERROR_STRING] = "";
        int  length;
        MPI_Error_string(result, text, &length);
        snprintf(roll->failure, sizeof roll->failure, "MPI failed: %s", text);
    }
    return !*roll->failure;
}

static void tell_all(ag__roll_call *roll, const uint64_t *message) {
    for (int rank = 0; rank < roll->n_ranks && !*roll->failure; rank++) {
        MPI_Request request;
        if (rank != roll->rank &&
            ag__roll_call_check(roll, MPI_Isend(message, 1, MPI_UINT64_T, rank, 0, roll->comm, &request)))
            MPI_Request_free(&request);
    }
}

static void note_leaving(ag__roll_call *roll, int rank, uint64_t n_operations) {
    roll->peers[rank] = (ag__peer){.has_left = true, .n_operations = n_operations};
    roll->n_left++;
}

static void hear_all(ag__roll_call *roll) {
    MPI_Status from;
    uint64_t   message;
    int        has_news;
    while (ag__roll_call_check(roll, MPI_Iprobe(MPI_ANY_SOURCE, 0, roll->comm, &has_news, &from)) &&
           has_news &&
           ag__roll_call_check(roll,
                               MPI_Recv(&message, 1, MPI_UINT64_T, from.MPI_SOURCE, 0, roll->comm, &from))) {
        roll->peers[from.MPI_SOURCE].silent_beats = 0;
        if (message != BEAT) note_leaving(roll, from.MPI_SOURCE, message);
    }
}

/* One that has left is silent by right, until all have: then only a barrier remains. */
static void beat(ag__roll_call *roll) {
    roll->next_beat_at = ag__now() + AG__BEAT_SECONDS;
    if (!roll->peers[roll->rank].has_left) tell_all(roll, &BEAT);
    for (int rank = 0; rank < roll->n_ranks; rank++)
        roll->peers[rank].silent_beats +=
            rank != roll->rank && (!roll->peers[rank].has_left || roll->n_left == roll->n_ranks);
}

void ag__roll_call_take(ag__roll_call *roll) {
    if (*roll->failure) return;
    if (ag__now() >= roll->next_beat_at) beat(roll);
    hear_all(roll);
    for (int rank = 0; rank < roll->n_ranks && !*roll->failure; rank++) {
        const ag__peer *peer = &roll->peers[rank];
        if (peer->has_left && peer->n_operations < roll->n_operations)
            snprintf(roll->failure, sizeof roll->failure, "rank %d has left the job", rank);
        else if ((double)peer->silent_beats * AG__BEAT_SECONDS > roll->timeout_seconds)
            snprintf(roll->failure, sizeof roll->failure, "rank %d is lost: it has been silent for %.0f s",
                     rank, roll->timeout_seconds);
    }
}

void ag__roll_call_leave(ag__roll_call *roll) {
    note_leaving(roll, roll->rank, roll->n_operations);
    tell_all(roll, &roll->n_operations);
}
