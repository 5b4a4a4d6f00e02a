#include "base/blas.h"

#include "base/error.h"
#include "base/memory.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>

#ifdef OPENBLAS_VERSION

enum { BUFFER_MB = 129, MOST_CALLERS = 64 };

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static bool has_room(size_t size_bytes) {
    void *room = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return room != MAP_FAILED && munmap(room, size_bytes) == 0;
}

/* OpenBLAS keeps a buffer that it has once allocated. Its allocator is exported, but is in no header. */
ag_status ag__blas_reserve(size_t n_callers) {
    if (!is_limited(RLIMIT_AS) && !is_limited(RLIMIT_DATA)) return AG_OK;
    void *(*take)(int)        = (void *(*)(int))dlsym(RTLD_DEFAULT, "blas_memory_alloc");
    void (*give_back)(void *) = (void (*)(void *))dlsym(RTLD_DEFAULT, "blas_memory_free");
    if (!take || !give_back) return AG_OK;
    void  *buffers[MOST_CALLERS];
    size_t n_taken = 0, n_wanted = ag__min(n_callers, MOST_CALLERS);
    while (n_taken < n_wanted && has_room((size_t)BUFFER_MB << 20))
        buffers[n_taken++] = take(0);
    for (size_t i = 0; i < n_taken; i++)
        give_back(buffers[i]);
    if (n_taken == n_wanted) return AG_OK;
    return AG__FAIL(
        AG_ERR_MEMORY,
        "OpenBLAS needs %zu MB of address space for fp16 or for weight gradients by cblas, and the "
        "process's limit (ulimit -v or -d) leaves less: raise it, or use fp32 or bf16",
        n_wanted * BUFFER_MB);
}

#else

ag_status ag__blas_reserve(size_t n_callers) {
    (void)n_callers;
    return AG_OK;
}

#endif
