/* A build without MPI. Under mpirun each copy would train alone, into the same folder. */
#include "command.h"

int train_connect(size_t n_launched, const ag_exchange **exchange) {
    (void)exchange;
    return cli_fail("started as one of %zu MPI ranks, but built without MPI: install Open MPI (apt install "
                    "libopenmpi-dev, or brew install open-mpi) and build again",
                    n_launched);
}

int train_disconnect(int exit_status) {
    return exit_status;
}
