/* A simulation of many cores on one. The device cuts its work for N threads, and each task is run and timed
 * on the calling thread. It is charged to the simulated thread that the pool's own rule would give it to, and
 * each round of tasks ends in a barrier. What runs outside the pool is serial.
 *
 * The cores are taken not to compete for memory, and the barrier's cost is assumed. */
#ifndef BENCH_SIMULATION_H
#define BENCH_SIMULATION_H

#include "cpu/cpu.h"

enum { SIMULATION_MAX_THREADS = 256, SIMULATION_MAX_PARTS = 64 };

/* The rounds of one kind of op. Times are in seconds. */
typedef struct simulation_part {
    const char *name;
    size_t      n_rounds;
    double      work, elapsed; /* its tasks added up, and the simulated time that they took */
} simulation_part;

typedef struct simulation {
    const ag__cpu  *cpu;
    double          clock_cost, last_reading;
    size_t          n_parts;
    simulation_part parts[SIMULATION_MAX_PARTS]; /* the first is the serial work */
} simulation;

/* Takes over the pool, and starts from zero. `self` must outlive the pool's last round. */
void simulation_start(simulation *self, const ag__cpu *cpu);
/* The simulated seconds since the start. */
double simulation_stop(simulation *self);

double simulation_barrier_seconds(size_t n_threads);

#endif
