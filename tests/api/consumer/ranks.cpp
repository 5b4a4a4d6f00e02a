// Links anegrad::mpi, which has to see that MPI has not been started.
#include <anegrad/mpi.h>

#include <cstring>

int main() {
    ag_mpi   *mpi;
    ag_status status = ag_mpi_create(MPI_COMM_WORLD, nullptr, &mpi);
    return status == AG_ERR_INVALID && std::strstr(ag_last_error(), "MPI_Init_thread") ? 0 : 1;
}
