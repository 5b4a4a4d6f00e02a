/* A build without MPI. Under mpirun each copy would train alone, into the same folder. */
#include "run.h"

int train_connect(train_run *run, size_t n_launched) {
    (void)run;
    return cli_fail("started as one of %zu MPI ranks, but built without MPI: install Open MPI (apt install "
                    "libopenmpi-dev, or brew install open-mpi) and build again",
                    n_launched);
}

int train_disconnect(train_run *run, int exit_status) {
    (void)run;
    return exit_status;
}
