/* A persistent pool of threads that runs numbered tasks. */
#ifndef AG_CPU_POOL_H
#define AG_CPU_POOL_H

#include "base/error.h"

typedef struct ag__pool ag__pool;
typedef void (*ag__task_fn)(const void *context, size_t task, size_t thread);

/* The caller is thread 0, and counts as one of n_threads. */
ag_status ag__pool_create(size_t n_threads, ag__pool **out);
void      ag__pool_destroy(ag__pool *pool);

/* Thread t starts on the t-th equal share of the tasks, in order, so that neighbouring steps find their
 * data in its cache. Then it takes from the end of the others' shares, so that a slow or absent thread
 * holds nobody up. A task's result must not depend on its thread. */
void ag__pool_run(ag__pool *pool, size_t n_tasks, ag__task_fn run, const void *context);

/* For a simulation of more cores than there are: from now on `runner` gets every call of ag__pool_run, and
 * has to run the tasks. */
typedef void (*ag__pool_runner)(void *user, size_t n_tasks, ag__task_fn run, const void *context);
void ag__pool_hand_over(ag__pool *pool, ag__pool_runner runner, void *user);

#endif
