/* The gradient exchange over MPI. Link anegrad::mpi. */
#ifndef ANEGRAD_MPI_H
#define ANEGRAD_MPI_H

#include "exchange.h"

#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_mpi ag_mpi;

typedef struct ag_mpi_options {
    size_t size;
    /* A rank that has not been heard from for this long is lost, and the exchange then fails with
     * AG_ERR_UNAVAILABLE. One that is only busy is still heard. It is at least 1. Default: 60. */
    double timeout_seconds;
} ag_mpi_options;

/* Collective over `ranks`. A thread of its own keeps the sums moving, so MPI must have been started with
 * MPI_THREAD_SERIALIZED, or with MPI_THREAD_MULTIPLE if the program calls MPI itself while this lives. */
AG_API ag_status ag_mpi_create(MPI_Comm ranks, const ag_mpi_options *options, ag_mpi **out);

/* Waits for the other ranks to do the same, and frees it. Accepts NULL. After a failure here or in
 * ag_mpi_create, MPI may hold requests that never end: call MPI_Abort, not MPI_Finalize. */
AG_API ag_status ag_mpi_destroy(ag_mpi *mpi);

AG_API const ag_exchange *ag_mpi_exchange(const ag_mpi *mpi);

#ifdef __cplusplus
}
#endif
#endif
