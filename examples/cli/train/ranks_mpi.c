/* Starting and ending MPI. */
#include "command.h"

#include <anegrad/mpi.h>

#include <stdlib.h>
#include <unistd.h>

#define TIMEOUT "ANEGRAD_MPI_TIMEOUT"

static ag_mpi        *mpi;
static ag_mpi_options options = {sizeof options, .timeout_seconds = 60};

static int abort_job(void) {
    fflush(NULL);
    MPI_Abort(MPI_COMM_WORLD, CLI_FAILED);
    return CLI_FAILED;
}

int train_connect(size_t n_launched, const ag_exchange **exchange) {
    const char *timeout = getenv(TIMEOUT);
    if (timeout && !(train_parse_duration(timeout, &options.timeout_seconds) && options.timeout_seconds >= 1))
        return cli_fail(TIMEOUT " takes a span of at least 1s, such as 90s or 5m, not \"%s\"", timeout);
    int level, n_ranks;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_size(MPI_COMM_WORLD, &n_ranks);
    if ((size_t)n_ranks != n_launched) {
        cli_fail("started as one of %zu ranks, but MPI sees %d: use the mpirun of the MPI that anegrad was "
                 "built with",
                 n_launched, n_ranks);
        return abort_job();
    }
    if (cli_exit_status(ag_mpi_create(MPI_COMM_WORLD, &options, &mpi)) != CLI_DONE) return abort_job();
    *exchange = ag_mpi_exchange(mpi);
    return CLI_DONE;
}

/* Aborting kills every rank, so the others first leave rank 0 time to save and to say what happened. If
 * they live through that, it is rank 0 that is gone. */
int train_disconnect(int exit_status) {
    if (!mpi) return exit_status;
    size_t rank = ag_mpi_exchange(mpi)->rank;
    fflush(stdout);
    if (ag_mpi_destroy(mpi) == AG_OK) {
        MPI_Finalize();
        return exit_status;
    }
    for (int waited = 0; rank && waited < options.timeout_seconds; waited++)
        sleep(1);
    cli_divert_messages(NULL);
    if (rank || exit_status == CLI_DONE) cli_fail("%s", ag_last_error());
    return abort_job();
}
