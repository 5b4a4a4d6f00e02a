/* A simulation of many cores on one. The device cuts its work for N threads, and each task is run and timed
 * on the calling thread. It is charged to the simulated thread that the pool's own rule would give it to, and
 * each round of tasks ends in a barrier. What runs outside the pool is serial.
 *
 * Each round counts with its fastest time over the steps, on one thread as on many. Otherwise any task that
 * the machine interrupts would hold up all the simulated threads.
 *
 * The cores are taken not to compete for memory, and the barrier's cost is assumed. */
#ifndef BENCH_SIMULATION_H
#define BENCH_SIMULATION_H

#include "base/memory.h"
#include "cpu/cpu.h"

enum { SIMULATION_MAX_THREADS = 256, SIMULATION_MAX_PARTS = 64 };

/* The rounds of one kind of op. Times are in seconds. */
typedef struct simulation_part {
    const char *name;
    size_t      n_rounds;
    double      work, elapsed; /* its tasks added up, and the simulated time that they took */
} simulation_part;

typedef struct simulation_round {
    const char *name;
    double      work, elapsed;
} simulation_round;

typedef struct simulation {
    const ag__cpu *cpu;
    double         clock_cost, last_reading;
    AG__LIST(simulation_round) rounds; /* of a step; each stretch of serial work is one too */
    size_t          next_round, n_parts;
    simulation_part parts[SIMULATION_MAX_PARTS];
} simulation;

/* Takes over the pool. `self` must outlive the pool's last round. */
void simulation_create(simulation *self, const ag__cpu *cpu);
/* Around each step. All steps must have the same rounds. */
void simulation_start(simulation *self);
void simulation_stop(simulation *self);
/* Frees the rounds, once they are added up in `parts`. Returns the simulated seconds of a step. */
double simulation_finish(simulation *self);

double simulation_barrier_seconds(size_t n_threads);

#endif
