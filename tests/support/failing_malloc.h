/* Makes each allocation fail in turn. For programs made with anegrad_add_allocation_test. */
#ifndef TEST_FAILING_MALLOC_H
#define TEST_FAILING_MALLOC_H

#include "support/support.h"

/* Runs `attempt` again and again: first its first allocation fails, then its second, and so on, until
 * none does. Each run must give AG_ERR_MEMORY or, having done without, AG_OK, and must free all that it
 * allocated. It covers our own code and cJSON, on all threads. */
void fail_each_allocation(ag_status (*attempt)(void *user), void *user);

/* Grows by one with each allocation outside fail_each_allocation. */
long count_allocations(void);

#endif
