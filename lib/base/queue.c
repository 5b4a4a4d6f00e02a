#include "base/queue.h"

#include "base/clock.h"
#include "base/thread.h"

#include <stdlib.h>

#if defined(__APPLE__) && !defined(AG__USE_GCD)
#define AG__USE_GCD
#endif
#ifdef AG__USE_GCD
#include <dispatch/dispatch.h>
#endif

typedef struct queued_job {
    void (*run)(void *argument);
    void *argument;
} queued_job;

struct ag__queue {
    pthread_mutex_t mutex;
    pthread_cond_t  changed;
    queued_job      ring[AG__QUEUE_DEPTH];
    uint64_t        n_pushed, n_done;
    bool            closed;
#ifdef AG__USE_GCD
    dispatch_queue_t serial;
#else
    pthread_t thread;
#endif
};

/* Waits for the oldest job and runs it. False once the queue is closed. */
static bool run_next(ag__queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    while (queue->n_done == queue->n_pushed && !queue->closed)
        pthread_cond_wait(&queue->changed, &queue->mutex);
    queued_job job    = queue->ring[queue->n_done % AG__QUEUE_DEPTH];
    bool       closed = queue->closed;
    pthread_mutex_unlock(&queue->mutex);
    if (closed) return false;

    job.run(job.argument);
    pthread_mutex_lock(&queue->mutex);
    queue->n_done++;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
    return true;
}

#ifdef AG__USE_GCD

static void run_one(void *queue) {
    run_next(queue);
}

static ag_status worker_start(ag__queue *queue, const char *name) {
    dispatch_queue_attr_t attributes = DISPATCH_QUEUE_SERIAL;
#ifdef __APPLE__
    /* Lower classes may be kept on the efficiency cores. */
    attributes = dispatch_queue_attr_make_with_qos_class(attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
    queue->serial = dispatch_queue_create(name, attributes);
    return queue->serial ? AG_OK : AG__NO_MEMORY();
}

static void worker_wake(ag__queue *queue) {
    dispatch_async_f(queue->serial, queue, run_one);
}

static void worker_join(ag__queue *queue) {
    dispatch_sync_f(queue->serial, queue, run_one);
    dispatch_release(queue->serial);
}

static void worker_detach(ag__queue *queue) {
    dispatch_release(queue->serial);
}

#else

static void *run_all(void *queue) {
    while (run_next(queue)) {
    }
    return NULL;
}

static ag_status worker_start(ag__queue *queue, const char *name) {
    (void)name;
    return ag__thread_start(&queue->thread, run_all, queue);
}

static void worker_wake(ag__queue *queue) {
    pthread_cond_broadcast(&queue->changed);
}

static void worker_join(ag__queue *queue) {
    pthread_join(queue->thread, NULL);
}

static void worker_detach(ag__queue *queue) {
    pthread_detach(queue->thread);
}

#endif

static void queue_free(ag__queue *queue) {
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->mutex);
    free(queue);
}

ag_status ag__queue_create(const char *name, ag__queue **out) {
    ag__queue *queue = calloc(1, sizeof *queue);
    *out             = NULL;
    if (!queue) return AG__NO_MEMORY();
    pthread_mutex_init(&queue->mutex, NULL);
    pthread_cond_init(&queue->changed, NULL);
    ag_status status = worker_start(queue, name);
    if (status == AG_OK)
        *out = queue;
    else
        queue_free(queue);
    return status;
}

static void queue_close(ag__queue *queue) {
    pthread_mutex_lock(&queue->mutex);
    queue->closed = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
}

void ag__queue_destroy(ag__queue *queue) {
    if (!queue) return;
    ag__queue_wait(queue, queue->n_pushed);
    queue_close(queue);
    worker_join(queue);
    queue_free(queue);
}

void ag__queue_abandon(ag__queue *queue) {
    queue_close(queue);
    worker_detach(queue);
}

uint64_t ag__queue_push(ag__queue *queue, void (*job)(void *argument), void *argument) {
    pthread_mutex_lock(&queue->mutex);
    while (queue->n_pushed - queue->n_done == AG__QUEUE_DEPTH)
        pthread_cond_wait(&queue->changed, &queue->mutex);
    queue->ring[queue->n_pushed % AG__QUEUE_DEPTH] = (queued_job){job, argument};
    uint64_t ticket                                = ++queue->n_pushed;
    pthread_mutex_unlock(&queue->mutex);
    worker_wake(queue);
    return ticket;
}

void ag__queue_wait(ag__queue *queue, uint64_t ticket) {
    pthread_mutex_lock(&queue->mutex);
    while (queue->n_done < ticket)
        pthread_cond_wait(&queue->changed, &queue->mutex);
    pthread_mutex_unlock(&queue->mutex);
}

/* Condition variables time out by the wall clock, which jumps while a laptop sleeps. So the wait goes in
 * short slices, and each counts for no more than was asked of it. */
bool ag__queue_wait_for(ag__queue *queue, uint64_t ticket, double seconds) {
    pthread_mutex_lock(&queue->mutex);
    while (queue->n_done < ticket && seconds > 0) {
        double          slice = seconds < 0.25 ? seconds : 0.25, began = ag__now();
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_nsec += (long)(slice * 1e9);
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;
        pthread_cond_timedwait(&queue->changed, &queue->mutex, &until);
        double waited = ag__now() - began;
        seconds -= waited < slice ? waited : slice;
    }
    bool done = queue->n_done >= ticket;
    pthread_mutex_unlock(&queue->mutex);
    return done;
}
