#include "cpu/pool.h"
#include "support/support.h"

#include <stdatomic.h>
#include <unistd.h>

enum { MAX_TASKS = 70, MAX_THREADS = 5, PATIENCE = 600000 /* naps */ };

/* Not atomic: the pool has to order the accesses. */
typedef struct tally {
    size_t by_task[MAX_TASKS], by_thread[MAX_THREADS];
} tally;

static void count(const void *context, size_t task, size_t thread) {
    tally *own = (tally *)context;
    own->by_task[task]++;
    own->by_thread[thread]++;
}

static void each_task_runs_once(void **state) {
    (void)state;
    for (size_t n_threads = 1; n_threads <= MAX_THREADS; n_threads++) {
        ag__pool *pool;
        assert_ok(ag__pool_create(n_threads, &pool));
        for (size_t round = 0; round < 10 * MAX_TASKS; round++) {
            tally  t       = {0};
            size_t n_tasks = round % MAX_TASKS, total = 0;
            ag__pool_run(pool, n_tasks, count, &t);
            for (size_t i = 0; i < MAX_TASKS; i++)
                assert_int_equal(t.by_task[i], i < n_tasks);
            for (size_t i = 0; i < n_threads; i++)
                total += t.by_thread[i];
            assert_int_equal(total, n_tasks);
        }
        ag__pool_destroy(pool);
    }
}

/* Task 0 ends only after all the others, some of which are in its own thread's share. */
static void hold_first(const void *context, size_t task, size_t thread) {
    (void)thread;
    atomic_int *n_done = (atomic_int *)context;
    for (int nap = 0; task == 0 && *n_done < MAX_TASKS - 1 && nap < PATIENCE; nap++)
        usleep(100);
    if (task > 0 || *n_done == MAX_TASKS - 1) ++*n_done;
}

static void sleeping_threads_wake_and_take_over_from_a_slow_one(void **state) {
    (void)state;
    ag__pool *pool;
    assert_ok(ag__pool_create(3, &pool));
    for (size_t round = 0; round < 3; round++) {
        atomic_int n_done = 0;
        usleep(5000);
        ag__pool_run(pool, MAX_TASKS, hold_first, &n_done);
        assert_int_equal(n_done, MAX_TASKS);
    }
    ag__pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(sleeping_threads_wake_and_take_over_from_a_slow_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
