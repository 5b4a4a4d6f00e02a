/* Several copies of the command, started by mpirun, are one run. Only rank 0 prints: the others' failures
 * reach the user through it. */
#include "command.h"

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

int train_open_ranks(const ag_exchange **exchange) {
    size_t n_launched = launched_ranks();
    if (n_launched <= 1) return CLI_DONE;
    if (train_connect(n_launched, exchange) != CLI_DONE) return CLI_FAILED;
    if ((*exchange)->rank) cli_divert_messages(keep_message);
    /* First of all, since another release may agree on other things, or in another order. */
    return cli_exit_status(ag_exchange_compare(*exchange, "anegrad's version", ag_version()));
}

int train_start_together(const ag_exchange *exchange, int exit_status) {
    ag_status status = ag_exchange_agree(exchange, exit_status == CLI_DONE ? AG_OK : AG_ERR_FILE);
    return exit_status == CLI_DONE ? cli_exit_status(status) : exit_status;
}
