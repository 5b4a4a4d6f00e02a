/* Run under mpirun, on anegrad::mpi alone.      usage: mpi_probe unattended | leave */
#include <anegrad/mpi.h>

#include <stdio.h>
#include <string.h>
#include <time.h>

enum { N_SUMS = 6, N_VALUES = 1 << 20, PATIENCE_MS = 60000 };

static float values[N_SUMS][N_VALUES];

static void sleep_ms(long ms) {
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

/* Starts more sums than run at once, and watches the last arrive without another call. */
static ag_status sum_unattended(const ag_exchange *exchange) {
    float total = (float)(exchange->n_ranks * (exchange->n_ranks + 1)) / 2;
    for (size_t sum = 0; sum < N_SUMS; sum++) {
        for (size_t i = 0; i < N_VALUES; i++)
            values[sum][i] = (float)((exchange->rank + 1) * (i % 1000 + sum));
        exchange->start_sum(exchange->user, values[sum], N_VALUES);
    }
    const volatile float *last = &values[N_SUMS - 1][N_VALUES - 1];
    for (int waited = 0; *last != total * ((N_VALUES - 1) % 1000 + N_SUMS - 1); waited++) {
        if (waited == PATIENCE_MS) return ag_exchange_fail(AG_ERR_INVALID, "the sums stand still");
        sleep_ms(1);
    }
    ag_status status = exchange->finish_sums(exchange->user);
    for (size_t sum = 0; sum < N_SUMS && status == AG_OK; sum++)
        for (size_t i = 0; i < N_VALUES; i++)
            if (values[sum][i] != total * (float)(i % 1000 + sum))
                return ag_exchange_fail(AG_ERR_INVALID, "a sum is wrong");
    return status;
}

/* Rank 1 is busy for longer than the timeout, which does no harm. Then it leaves, and is missed. */
static ag_status leave_early(const ag_exchange *exchange) {
    if (exchange->rank == 1) sleep_ms(3000);
    ag_status status = ag_exchange_agree(exchange, AG_OK);
    return status != AG_OK || exchange->rank == 1 ? status : ag_exchange_agree(exchange, AG_OK);
}

int main(int argc, char **argv) {
    int level, leaves = argc > 1 && strcmp(argv[1], "leave") == 0;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level);
    ag_mpi        *mpi;
    ag_mpi_options options = {sizeof options, .timeout_seconds = leaves ? 2 : 0};
    ag_status      status  = ag_mpi_create(MPI_COMM_WORLD, &options, &mpi);
    if (status == AG_OK) status = (leaves ? leave_early : sum_unattended)(ag_mpi_exchange(mpi));
    if (status == AG_OK) status = ag_mpi_destroy(mpi);
    if (status == AG_OK) return MPI_Finalize();
    fprintf(stderr, "mpi_probe: %s\n", ag_last_error());
    return MPI_Abort(MPI_COMM_WORLD, 1);
}
