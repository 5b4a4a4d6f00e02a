#include "bench/simulation.h"

#include <time.h>

/* The thread's own time, which other processes do not lengthen. */
static double read_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static double lap(simulation *self) {
    double before      = self->last_reading;
    self->last_reading = read_clock();
    double seconds     = self->last_reading - before - self->clock_cost;
    return seconds > 0 ? seconds : 0;
}

/* Each thread moves a few cache lines between cores, one thread after the other. */
double simulation_barrier_seconds(size_t n_threads) {
    return 1e-6 + 0.25e-6 * (double)n_threads;
}

static simulation_part *part_named(simulation *self, const char *name) {
    for (size_t i = 0; i < self->n_parts; i++)
        if (strcmp(self->parts[i].name, name) == 0) return &self->parts[i];
    if (self->n_parts < SIMULATION_MAX_PARTS) self->parts[self->n_parts++].name = name;
    return &self->parts[self->n_parts - 1];
}

static void add_serial_time(simulation *self) {
    self->parts[0].work += lap(self);
    self->parts[0].elapsed = self->parts[0].work;
}

typedef struct share {
    size_t next, end;
    double clock; /* of its thread */
} share;

/* As in pool.c: from the front of the thread's own share, and then from the end of the next that has any. */
static size_t claim(share *shares, size_t n_threads, size_t thread) {
    if (shares[thread].next < shares[thread].end) return shares[thread].next++;
    while (shares[thread].next == shares[thread].end)
        thread = thread + 1 < n_threads ? thread + 1 : 0;
    return --shares[thread].end;
}

static void run_round(void *user, size_t n_tasks, ag__task_fn run, const void *context) {
    simulation *self = user;
    add_serial_time(self);
    simulation_part *part      = part_named(self, self->cpu->running_op ? self->cpu->running_op : "update");
    size_t           n_threads = n_tasks > 1 ? self->cpu->n_threads : 1;
    share            shares[SIMULATION_MAX_THREADS] = {{0}};
    for (size_t i = 0; i < n_threads; i++)
        shares[i] =
            (share){ag__ceil_div(n_tasks * i, n_threads), ag__ceil_div(n_tasks * (i + 1), n_threads), 0};
    double end = 0;
    for (size_t done = 0; done < n_tasks; done++) {
        size_t thread = 0;
        for (size_t i = 1; i < n_threads; i++)
            if (shares[i].clock < shares[thread].clock) thread = i;
        run(context, claim(shares, n_threads, thread), thread);
        double seconds = lap(self);
        part->work += seconds;
        shares[thread].clock += seconds;
        if (shares[thread].clock > end) end = shares[thread].clock;
    }
    part->elapsed += end + (n_threads > 1 ? simulation_barrier_seconds(n_threads) : 0);
    part->n_rounds++;
}

void simulation_start(simulation *self, const ag__cpu *cpu) {
    enum { N_READINGS = 1000 };
    *self        = (simulation){.cpu = cpu, .n_parts = 1, .parts = {{.name = "serial"}}};
    double first = read_clock();
    for (int i = 0; i < N_READINGS; i++)
        self->last_reading = read_clock();
    self->clock_cost = (self->last_reading - first) / N_READINGS;
    ag__pool_hand_over(cpu->pool, run_round, self);
}

double simulation_stop(simulation *self) {
    add_serial_time(self);
    double seconds = 0;
    for (size_t i = 0; i < self->n_parts; i++)
        seconds += self->parts[i].elapsed;
    return seconds;
}
