/* The system's CBLAS: Accelerate on Apple, OpenBLAS elsewhere. */
#ifndef AG_BASE_BLAS_H
#define AG_BASE_BLAS_H

#ifdef __APPLE__
#define ACCELERATE_NEW_LAPACK /* without it, cblas_sgemm is deprecated from macOS 13.3 */
#include <Accelerate/Accelerate.h>
#else
#include <cblas.h>
#endif

#endif
