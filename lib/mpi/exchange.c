/* The exchange over MPI. A non-blocking collective moves only while someone is inside MPI, so a thread keeps
 * testing the sums while the caller computes. Whoever holds the mutex may call MPI; after a failure nobody
 * does, since the open requests point to memory that the caller has back. */
#include <anegrad/mpi.h>

#include "base/clock.h"
#include "mpi/roll_call.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

enum {
    MAX_QUEUED      = 1024,
    MAX_IN_FLIGHT   = 4, /* MPI keeps a buffer of each one's size */
    TESTS_IN_A_TURN = 8,
    BROADCAST_BYTES = 1 << 24
};

#define TURN_SECONDS 250e-6 /* between the thread's turns: about a socket's buffer at 10 Gbit/s */
#define SPIN_SECONDS 0.05   /* a caller that has waited for longer sleeps between its turns */

typedef struct sum {
    float      *values;
    int         n_values;
    MPI_Request request;
} sum;

struct ag_mpi {
    ag_exchange   exchange;
    ag__roll_call roll;
    sum           sums[MAX_QUEUED]; /* a ring, with these three counts into it */
    size_t        n_done, n_started, n_queued;

    pthread_t       thread;
    pthread_mutex_t mutex;
    pthread_cond_t  wake;
    bool            is_closed;
};

/* ---- Making progress, with the mutex held. ---- */

static bool is_well(const ag_mpi *mpi) {
    return !*mpi->roll.failure;
}

static bool has_ended(ag_mpi *mpi, MPI_Request *request) {
    int is_done = 0;
    return is_well(mpi) && ag__roll_call_check(&mpi->roll, MPI_Test(request, &is_done, MPI_STATUS_IGNORE)) &&
           is_done;
}

static void move_sums(ag_mpi *mpi) {
    while (is_well(mpi) && mpi->n_started < mpi->n_queued && mpi->n_started - mpi->n_done < MAX_IN_FLIGHT) {
        sum *next = &mpi->sums[mpi->n_started++ % MAX_QUEUED];
        ag__roll_call_check(&mpi->roll, MPI_Iallreduce(MPI_IN_PLACE, next->values, next->n_values, MPI_FLOAT,
                                                       MPI_SUM, mpi->roll.comm, &next->request));
    }
    while (mpi->n_done < mpi->n_started && has_ended(mpi, &mpi->sums[mpi->n_done % MAX_QUEUED].request))
        mpi->n_done++;
}

/* One turn of the caller's wait. Returns whether all is still well. */
static bool pass_time(ag_mpi *mpi, double waiting_since) {
    if (ag__now() - waiting_since < SPIN_SECONDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * TURN_SECONDS)}, NULL);
    ag__roll_call_take(&mpi->roll);
    return is_well(mpi);
}

static void await_sums(ag_mpi *mpi, size_t n_may_remain) {
    while (is_well(mpi) && mpi->n_queued - mpi->n_done > n_may_remain) {
        size_t n_done = mpi->n_done;
        double since  = ag__now();
        do
            move_sums(mpi);
        while (mpi->n_done == n_done && pass_time(mpi, since));
    }
}

static void await(ag_mpi *mpi, int start_result, MPI_Request *request) {
    double since = ag__now();
    ag__roll_call_check(&mpi->roll, start_result);
    while (!has_ended(mpi, request) && pass_time(mpi, since))
        continue;
}

static void sleep_unless_woken(ag_mpi *mpi, double seconds) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += (long)(1e9 * seconds);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&mpi->wake, &mpi->mutex, &until);
}

static void *serve(void *argument) {
    ag_mpi *mpi = argument;
    pthread_mutex_lock(&mpi->mutex);
    while (!mpi->is_closed && is_well(mpi)) {
        for (int i = 0; i < TESTS_IN_A_TURN; i++)
            move_sums(mpi);
        ag__roll_call_take(&mpi->roll);
        sleep_unless_woken(mpi, mpi->n_done < mpi->n_queued ? TURN_SECONDS : AG__BEAT_SECONDS);
    }
    pthread_mutex_unlock(&mpi->mutex);
    return NULL;
}

/* ---- The hook. ---- */

static ag_mpi *enter(void *user) {
    ag_mpi *mpi = user;
    pthread_mutex_lock(&mpi->mutex);
    return mpi;
}

static ag_status leave(ag_mpi *mpi) {
    ag_status status = is_well(mpi) ? AG_OK : ag_exchange_fail(AG_ERR_UNAVAILABLE, mpi->roll.failure);
    pthread_mutex_unlock(&mpi->mutex);
    return status;
}

static void start_sum(void *user, float *values, size_t n_values) {
    ag_mpi *mpi = enter(user);
    await_sums(mpi, MAX_QUEUED - 1);
    mpi->roll.n_operations++;
    mpi->sums[mpi->n_queued++ % MAX_QUEUED] = (sum){values, (int)n_values, MPI_REQUEST_NULL};
    pthread_mutex_unlock(&mpi->mutex);
    pthread_cond_signal(&mpi->wake);
}

static ag_status finish_sums(void *user) {
    ag_mpi *mpi = enter(user);
    await_sums(mpi, 0);
    return leave(mpi);
}

static ag_status combine(void *user, double *values, size_t n_values, ag_combination how) {
    ag_mpi     *mpi = enter(user);
    MPI_Request request;
    mpi->roll.n_operations++;
    if (is_well(mpi))
        await(mpi,
              MPI_Iallreduce(MPI_IN_PLACE, values, (int)n_values, MPI_DOUBLE,
                             how == AG_MAX ? MPI_MAX : MPI_SUM, mpi->roll.comm, &request),
              &request);
    return leave(mpi);
}

static ag_status broadcast(void *user, void *bytes, size_t size_bytes, size_t from_rank) {
    ag_mpi *mpi = enter(user);
    mpi->roll.n_operations++;
    for (size_t at = 0; at < size_bytes && is_well(mpi); at += BROADCAST_BYTES) {
        int         count = size_bytes - at < BROADCAST_BYTES ? (int)(size_bytes - at) : BROADCAST_BYTES;
        MPI_Request request;
        await(mpi, MPI_Ibcast((char *)bytes + at, count, MPI_BYTE, (int)from_rank, mpi->roll.comm, &request),
              &request);
    }
    return leave(mpi);
}

/* ---- Life. ---- */

static ag_status read_timeout(const ag_mpi_options *options, double *seconds) {
    if (options && options->size < sizeof *options)
        return ag_exchange_fail(AG_ERR_INVALID, "ag_mpi_options has no size: initialise it with AG_INIT");
    for (size_t i = sizeof *options; options && i < options->size; i++)
        if (((const char *)options)[i])
            return ag_exchange_fail(AG_ERR_UNSUPPORTED, "ag_mpi_options asks for what a later release has");
    *seconds = options && options->timeout_seconds != 0 ? options->timeout_seconds : 60;
    return *seconds >= 1 ? AG_OK : ag_exchange_fail(AG_ERR_INVALID, "the timeout must be at least 1 s");
}

static ag_status check_threads(void) {
    int is_started = 0, level = MPI_THREAD_SINGLE;
    MPI_Initialized(&is_started);
    if (is_started) MPI_Query_thread(&level);
    if (level >= MPI_THREAD_SERIALIZED) return AG_OK;
    return ag_exchange_fail(AG_ERR_INVALID,
                            "MPI must be started by MPI_Init_thread, with MPI_THREAD_SERIALIZED");
}

/* The thread takes no signal, so that the host program's handlers run on its own. */
static bool start_thread(ag_mpi *mpi) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&mpi->thread, NULL, serve, mpi);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error == 0;
}

static ag_status set_up(ag_mpi *mpi, MPI_Comm ranks) {
    ag__roll_call *roll = &mpi->roll;
    if (!ag__roll_call_check(roll, MPI_Comm_dup(ranks, &roll->comm)))
        return ag_exchange_fail(AG_ERR_UNAVAILABLE, roll->failure);
    MPI_Comm_set_errhandler(roll->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(roll->comm, &roll->rank);
    MPI_Comm_size(roll->comm, &roll->n_ranks);
    mpi->exchange = (ag_exchange){sizeof mpi->exchange,
                                  (size_t)roll->rank,
                                  (size_t)roll->n_ranks,
                                  mpi,
                                  start_sum,
                                  finish_sums,
                                  combine,
                                  broadcast};
    roll->peers   = calloc((size_t)roll->n_ranks, sizeof *roll->peers);
    return roll->peers && start_thread(mpi) ? AG_OK : ag_exchange_fail(AG_ERR_MEMORY, "out of memory");
}

static void release(ag_mpi *mpi) {
    pthread_cond_destroy(&mpi->wake);
    pthread_mutex_destroy(&mpi->mutex);
    free(mpi->roll.peers);
    free(mpi);
}

ag_status ag_mpi_create(MPI_Comm ranks, const ag_mpi_options *options, ag_mpi **out) {
    if (!out) return ag_exchange_fail(AG_ERR_INVALID, "ag_mpi_create: out is NULL");
    *out                      = NULL;
    double    timeout_seconds = 0;
    ag_status status          = read_timeout(options, &timeout_seconds);
    if (status == AG_OK) status = check_threads();
    if (status != AG_OK) return status;
    ag_mpi *mpi = calloc(1, sizeof *mpi);
    if (!mpi) return ag_exchange_fail(AG_ERR_MEMORY, "out of memory");
    mpi->roll.timeout_seconds = timeout_seconds;
    pthread_mutex_init(&mpi->mutex, NULL);
    pthread_cond_init(&mpi->wake, NULL);
    status = set_up(mpi, ranks);
    if (status == AG_OK)
        *out = mpi;
    else
        release(mpi);
    return status;
}

/* After the barrier, every beat and farewell has been received. */
static void say_farewell(ag_mpi *mpi) {
    double      since = ag__now();
    MPI_Request request;
    ag__roll_call_leave(&mpi->roll);
    while (mpi->roll.n_left < mpi->roll.n_ranks && pass_time(mpi, since))
        continue;
    if (is_well(mpi)) await(mpi, MPI_Ibarrier(mpi->roll.comm, &request), &request);
    if (is_well(mpi)) MPI_Comm_free(&mpi->roll.comm);
}

ag_status ag_mpi_destroy(ag_mpi *mpi) {
    if (!mpi) return AG_OK;
    enter(mpi);
    await_sums(mpi, 0);
    say_farewell(mpi);
    mpi->is_closed = true;
    pthread_cond_signal(&mpi->wake);
    ag_status status = leave(mpi);
    pthread_join(mpi->thread, NULL);
    release(mpi);
    return status;
}

const ag_exchange *ag_mpi_exchange(const ag_mpi *mpi) {
    return mpi ? &mpi->exchange : NULL;
}
