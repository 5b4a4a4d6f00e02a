/* The linker's --wrap sends our calls of malloc and its kin here. */
#include "support/failing_malloc.h"

#include <cjson/cJSON.h>
#include <stdatomic.h>

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size);
void  __real_free(void *memory);

static atomic_long until_failure = -1; /* allocations that still succeed; negative once one has failed */
static atomic_long n_live;

static bool must_fail(void) {
    return atomic_fetch_sub(&until_failure, 1) == 0;
}

static void *counted(void *memory) {
    n_live += memory != NULL;
    return memory;
}

void *__wrap_malloc(size_t size) {
    return must_fail() ? NULL : counted(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size) {
    return must_fail() ? NULL : counted(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size) {
    if (!memory) return __wrap_malloc(size);
    return must_fail() ? NULL : __real_realloc(memory, size);
}

void __wrap_free(void *memory) {
    n_live -= memory != NULL;
    __real_free(memory);
}

long count_allocations(void) {
    return -until_failure;
}

void fail_each_allocation(ag_status (*attempt)(void *user), void *user) {
    cJSON_InitHooks(&(cJSON_Hooks){__wrap_malloc, __wrap_free});
    assert_ok(attempt(user)); /* whatever is set up only once is not a leak */
    for (long index = 0;; index++) {
        long live_before = n_live;
        until_failure    = index;
        ag_status status = attempt(user);
        bool      failed = atomic_exchange(&until_failure, -1) < 0;
        if (status != AG_OK && (status != AG_ERR_MEMORY || !failed))
            FAIL("with allocation %ld failing: status %d: %s", index, status, ag_last_error());
        if (n_live != live_before)
            FAIL("with allocation %ld failing: %ld blocks leaked", index, n_live - live_before);
        if (failed) continue;
        REQUIRE(index > 0);
        break;
    }
    cJSON_InitHooks(NULL);
}
