/* Several copies of the command, started by mpirun, as one run. Every rank goes through the same loop. Rank 0
 * alone has the folder and speaks: the others' failures reach the user through it. */
#include "run.h"

#include <stdlib.h>

/* As Open MPI and MPICH tell it. */
static size_t launched_ranks(void) {
    const char *count = getenv("OMPI_COMM_WORLD_SIZE");
    if (!count) count = getenv("PMI_SIZE");
    return count ? strtoul(count, NULL, 10) : 1;
}

/* Until train_start_together passes it on. */
static void keep_message(void *user, const char *message) {
    (void)user;
    ag_exchange_fail(AG_ERR_FILE, message);
}

int train_open_ranks(train_run *run) {
    size_t n_launched = launched_ranks();
    if (n_launched <= 1) return CLI_DONE;
    if (train_connect(run, n_launched) != CLI_DONE) return CLI_FAILED;
    run->rank    = run->exchange->rank;
    run->n_ranks = run->exchange->n_ranks;
    if (run->rank) cli_divert_messages(keep_message);

    size_t *batch = &run->options.trainer.batch;
    *batch        = (*batch + run->n_ranks - 1) / run->n_ranks;
    return cli_exit_status(ag_exchange_compare(run->exchange, "anegrad's version", ag_version()));
}

int train_start_together(const train_run *run, int exit_status) {
    ag_status status = ag_exchange_agree(run->exchange, exit_status == CLI_DONE ? AG_OK : AG_ERR_FILE);
    return exit_status == CLI_DONE ? cli_exit_status(status) : exit_status;
}

int train_join_ranks(train_run *run) {
    const ag_exchange *exchange = run->exchange;
    if (!exchange) return CLI_DONE;
    ag_status status = run->trainer ? ag_trainer_join(run->trainer, exchange) : AG_OK;
    if (status == AG_OK) status = exchange->broadcast(exchange->user, &run->state, sizeof run->state, 0);
    if (status != AG_OK) return cli_exit_status(status);
    run->first_step = run->state.step;

    size_t n_windows = train_step_windows(run), fewest = n_windows / run->n_ranks;
    if (n_windows % run->n_ranks == 0)
        train_say(run, "%zu ranks share each step's %zu windows", run->n_ranks, n_windows);
    else
        train_say(
            run,
            "%zu ranks take %zu or %zu windows of each step; a --batch that is a multiple of %zu is faster",
            run->n_ranks, fewest, fewest + 1, run->n_ranks);
    return CLI_DONE;
}

ag_status train_decide_together(const train_run *run, train_decision *decision) {
    if (!run->exchange) return AG_OK;
    bool      leads   = run->rank == 0;
    double    votes[] = {leads ? (double)decision->steps : 0, decision->stop, leads && decision->save};
    ag_status status  = run->exchange->combine(run->exchange->user, votes, CLI_COUNT(votes), AG_MAX);
    if (status == AG_OK) *decision = (train_decision){(size_t)votes[0], votes[1] != 0, votes[2] != 0};
    return status;
}
