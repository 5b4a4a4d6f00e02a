#include "cpu/pool.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Steps follow each other within microseconds, and waking a sleeper costs tens of them. */
#define SPIN_SECONDS 500e-6

enum { LINE_BYTES = 128 }; /* Apple's cache line, and the pair that x86 fetches together */

typedef struct worker {
    _Alignas(LINE_BYTES) _Atomic uint64_t share; /* the tasks that are left: end << 32 | next */
    ag__pool *pool;
    pthread_t thread;
} worker;

struct ag__pool {
    _Alignas(LINE_BYTES) atomic_uint round;
    ag__task_fn run; /* read only after claiming a task, which keeps the round from ending */
    const void *context;
    atomic_bool closed;
    _Alignas(LINE_BYTES) atomic_size_t n_unfinished;
    _Alignas(LINE_BYTES) atomic_uint n_asleep;
    pthread_mutex_t mutex;
    pthread_cond_t  wake;
    size_t          n_threads, n_started;
    ag__pool_runner runner;
    void           *runner_user;
    worker          workers[];
};

/* One turn of a busy wait. Now and then it gives way, in case the awaited thread needs this core. */
static void relax(unsigned turn) {
    if (turn % 1024 == 1023) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool claim(worker *owner, bool from_end, size_t *task) {
    uint64_t share = atomic_load_explicit(&owner->share, memory_order_relaxed);
    while ((uint32_t)share < share >> 32) {
        uint64_t rest = from_end ? share - ((uint64_t)1 << 32) : share + 1;
        if (atomic_compare_exchange_weak(&owner->share, &share, rest)) {
            *task = from_end ? rest >> 32 : (uint32_t)share;
            return true;
        }
    }
    return false;
}

static void work(ag__pool *pool, size_t thread) {
    size_t n_done = 0, task;
    for (size_t i = 0; i < pool->n_threads; i++)
        for (; claim(&pool->workers[(thread + i) % pool->n_threads], i > 0, &task); n_done++)
            pool->run(pool->context, task, thread);
    if (n_done) atomic_fetch_sub(&pool->n_unfinished, n_done);
}

static void await_round(ag__pool *pool, unsigned last_round) {
    double deadline = 0;
    for (unsigned turn = 0; atomic_load_explicit(&pool->round, memory_order_acquire) == last_round; turn++) {
        relax(turn);
        if (turn % 256 != 255) continue;
        if (deadline == 0) deadline = ag__now() + SPIN_SECONDS;
        if (ag__now() < deadline) continue;
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->n_asleep, 1);
        while (atomic_load(&pool->round) == last_round)
            pthread_cond_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->n_asleep, 1);
        pthread_mutex_unlock(&pool->mutex);
    }
}

static void *serve(void *argument) {
    worker   *self = argument;
    ag__pool *pool = self->pool;
    for (;;) {
        unsigned round = atomic_load(&pool->round);
        if (atomic_load(&pool->closed)) return NULL;
        work(pool, (size_t)(self - pool->workers));
        await_round(pool, round);
    }
}

static void start_round(ag__pool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (atomic_load(&pool->n_asleep) == 0) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

void ag__pool_hand_over(ag__pool *pool, ag__pool_runner runner, void *user) {
    pool->runner      = runner;
    pool->runner_user = user;
}

void ag__pool_run(ag__pool *pool, size_t n_tasks, ag__task_fn run, const void *context) {
    if (pool->runner) {
        pool->runner(pool->runner_user, n_tasks, run, context);
        return;
    }
    if (n_tasks <= 1 || pool->n_threads == 1) {
        for (size_t task = 0; task < n_tasks; task++)
            run(context, task, 0);
        return;
    }
    pool->run     = run;
    pool->context = context;
    atomic_store_explicit(&pool->n_unfinished, n_tasks, memory_order_relaxed);
    for (size_t thread = 0; thread < pool->n_threads; thread++) {
        uint64_t first = ag__ceil_div(n_tasks * thread, pool->n_threads);
        uint64_t end   = ag__ceil_div(n_tasks * (thread + 1), pool->n_threads);
        atomic_store_explicit(&pool->workers[thread].share, end << 32 | first, memory_order_release);
    }
    start_round(pool);
    work(pool, 0);
    for (unsigned turn = 0; atomic_load_explicit(&pool->n_unfinished, memory_order_acquire); turn++)
        relax(turn);
}

ag_status ag__pool_create(size_t n_threads, ag__pool **out) {
    ag__pool *pool = *out = ag__pages_alloc(sizeof *pool + n_threads * sizeof(worker));
    if (!pool) return AG__NO_MEMORY();
    pool->n_threads = n_threads;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (; pool->n_started + 1 < n_threads; pool->n_started++) {
        worker *next     = &pool->workers[pool->n_started + 1];
        next->pool       = pool;
        ag_status status = ag__thread_start(&next->thread, serve, next);
        if (status == AG_OK) continue;
        ag__pool_destroy(pool);
        *out = NULL;
        return status;
    }
    return AG_OK;
}

void ag__pool_destroy(ag__pool *pool) {
    if (!pool) return;
    atomic_store(&pool->closed, true);
    start_round(pool);
    for (size_t thread = 1; thread <= pool->n_started; thread++)
        pthread_join(pool->workers[thread].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    ag__pages_free(pool);
}
