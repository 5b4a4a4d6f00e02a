/* The system's CBLAS: Accelerate on Apple, OpenBLAS elsewhere. */
#ifndef AG_BASE_BLAS_H
#define AG_BASE_BLAS_H

#if defined(__APPLE__) || defined(AG__USE_ACCELERATE) /* the second is for tests/cross/accelerate.sh */
#define AG__HAS_ACCELERATE 1
#define ACCELERATE_NEW_LAPACK /* without it, cblas_sgemm is deprecated from macOS 13.3 */
#include <Accelerate/Accelerate.h>
#else
#define AG__HAS_ACCELERATE 0
#include <cblas.h>
#endif

#include <anegrad/base.h>

/* Call it before `n_callers` threads use the BLAS at once. OpenBLAS allocates a large buffer for each, and
 * retries forever if a limit on the process's memory refuses one. This takes them now, or fails. */
ag_status ag__blas_reserve(size_t n_callers);

/* OpenBLAS has one thread count for the whole process, so this only lowers it. Accelerate has none. */
static inline void ag__blas_limit_threads(size_t n_threads) {
#ifdef OPENBLAS_VERSION
    if (n_threads < (size_t)openblas_get_num_threads()) openblas_set_num_threads((int)n_threads);
#endif
    (void)n_threads;
}

#endif
