/* A serial queue: jobs run one at a time, in order, off the calling thread. It is a GCD queue on
 * Apple systems, or where AG__USE_GCD is defined, and a thread of its own elsewhere. */
#ifndef AG_BASE_QUEUE_H
#define AG_BASE_QUEUE_H

#include "base/error.h"

#include <stdbool.h>

enum { AG__QUEUE_DEPTH = 127 }; /* jobs that wait or run; the ANE's own limit on requests */

typedef struct ag__queue ag__queue;

ag_status ag__queue_create(const char *name, ag__queue **out);
void      ag__queue_destroy(ag__queue *queue); /* waits for its jobs; accepts NULL */
/* Gives up on a queue whose job hangs. Jobs that have not begun never will; the queue is not freed. */
void ag__queue_abandon(ag__queue *queue);

/* Returns the job's ticket; tickets count from 1. Waits while the queue is full. */
uint64_t ag__queue_push(ag__queue *queue, void (*job)(void *argument), void *argument);
/* Returns once the job with that ticket and all before it are done; at once for ticket 0. */
void ag__queue_wait(ag__queue *queue, uint64_t ticket);
/* The same, but false if they are not done within `seconds`, which may be 0. */
bool ag__queue_wait_for(ag__queue *queue, uint64_t ticket, double seconds);

#endif
