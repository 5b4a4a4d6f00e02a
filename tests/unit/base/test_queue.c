/* The serial queue. tests/cross/gcd.sh runs the same tests on libdispatch. */
#include "base/queue.h"
#include "support/support.h"

#include <pthread.h>
#include <stdatomic.h>

enum { N_JOBS = 1000 };

static size_t          order[N_JOBS], n_run;
static pthread_t       last_thread;
static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool     is_at_gate;
static atomic_size_t   n_pushed;

static void record(void *argument) {
    order[n_run++] = *(const size_t *)argument;
    last_thread    = pthread_self();
}

static void pass_gate(void *unused) {
    (void)unused;
    is_at_gate = true;
    pthread_mutex_lock(&gate);
    pthread_mutex_unlock(&gate);
}

static void jobs_run_in_order_off_the_calling_thread(void **state) {
    (void)state;
    static size_t numbers[N_JOBS];
    ag__queue    *queue;
    assert_ok(ag__queue_create("test", &queue));
    n_run = 0;
    for (size_t i = 0; i < N_JOBS; i++) {
        numbers[i] = i;
        assert_int_equal(ag__queue_push(queue, record, &numbers[i]), i + 1);
    }
    ag__queue_wait(queue, N_JOBS / 2);
    assert_memory_equal(order, numbers, sizeof order / 2);
    ag__queue_destroy(queue); /* waits for the rest */
    assert_memory_equal(order, numbers, sizeof order);
    assert_false(pthread_equal(last_thread, pthread_self()));
}

static void a_timed_wait_gives_up_and_can_be_repeated(void **state) {
    (void)state;
    ag__queue *queue;
    assert_ok(ag__queue_create("test", &queue));
    assert_true(ag__queue_wait_for(queue, 0, 0));
    pthread_mutex_lock(&gate);
    uint64_t ticket = ag__queue_push(queue, pass_gate, NULL);
    assert_false(ag__queue_wait_for(queue, ticket, 0));
    assert_false(ag__queue_wait_for(queue, ticket, 0.02));
    pthread_mutex_unlock(&gate);
    assert_true(ag__queue_wait_for(queue, ticket, 60));
    ag__queue_destroy(queue);
}

static void *fill_to_overflowing(void *queue) {
    static size_t number;
    for (size_t i = 0; i < AG__QUEUE_DEPTH; i++, n_pushed++)
        ag__queue_push(queue, record, &number);
    return NULL;
}

static void a_push_waits_while_the_queue_is_full(void **state) {
    (void)state;
    ag__queue *queue;
    pthread_t  pusher;
    assert_ok(ag__queue_create("test", &queue));
    n_run = 0;
    pthread_mutex_lock(&gate);
    uint64_t held = ag__queue_push(queue, pass_gate, NULL);
    REQUIRE(pthread_create(&pusher, NULL, fill_to_overflowing, queue) == 0);
    while (n_pushed < AG__QUEUE_DEPTH - 1)
        ag__queue_wait_for(queue, held, 0.001);
    ag__queue_wait_for(queue, held, 0.02);
    assert_int_equal(n_pushed, AG__QUEUE_DEPTH - 1);
    pthread_mutex_unlock(&gate);
    pthread_join(pusher, NULL);
    ag__queue_destroy(queue);
    assert_int_equal(n_run, AG__QUEUE_DEPTH);
}

static void an_abandoned_queue_starts_no_more_jobs(void **state) {
    (void)state;
    static ag__queue *queue; /* never freed */
    static size_t     number;
    assert_ok(ag__queue_create("test", &queue));
    n_run      = 0;
    is_at_gate = false;
    pthread_mutex_lock(&gate);
    uint64_t hanging = ag__queue_push(queue, pass_gate, NULL),
             behind  = ag__queue_push(queue, record, &number);
    while (!is_at_gate)
        ag__queue_wait_for(queue, hanging, 0.001);
    ag__queue_abandon(queue);
    pthread_mutex_unlock(&gate);
    assert_true(ag__queue_wait_for(queue, hanging, 60));
    assert_false(ag__queue_wait_for(queue, behind, 0.05));
    assert_int_equal(n_run, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(jobs_run_in_order_off_the_calling_thread),
        cmocka_unit_test(a_timed_wait_gives_up_and_can_be_repeated),
        cmocka_unit_test(a_push_waits_while_the_queue_is_full),
        cmocka_unit_test(an_abandoned_queue_starts_no_more_jobs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
