#include "bench/simulation.h"

#include <stdio.h>
#include <stdlib.h>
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

static const char SERIAL[] = "serial";

static void add_round(simulation *self, simulation_round now) {
    bool              is_new = self->next_round == self->rounds.count;
    simulation_round *best   = is_new ? AG__PUSH(&self->rounds) : &self->rounds.items[self->next_round];
    if (!best || (!is_new && strcmp(best->name, now.name) != 0)) {
        fputs(best ? "the steps differ in their rounds\n" : "out of memory\n", stderr);
        exit(1);
    }
    if (is_new || now.elapsed < best->elapsed) *best = now;
    self->next_round++;
}

static void add_serial_time(simulation *self) {
    double seconds = lap(self);
    add_round(self, (simulation_round){SERIAL, seconds, seconds});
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
    simulation_round round     = {.name = self->cpu->running_op ? self->cpu->running_op : "update"};
    size_t           n_threads = n_tasks > 1 ? self->cpu->n_threads : 1;
    share            shares[SIMULATION_MAX_THREADS] = {{0}};
    for (size_t i = 0; i < n_threads; i++)
        shares[i] =
            (share){ag__ceil_div(n_tasks * i, n_threads), ag__ceil_div(n_tasks * (i + 1), n_threads), 0};
    for (size_t done = 0; done < n_tasks; done++) {
        size_t thread = 0;
        for (size_t i = 1; i < n_threads; i++)
            if (shares[i].clock < shares[thread].clock) thread = i;
        run(context, claim(shares, n_threads, thread), thread);
        double seconds = lap(self);
        round.work += seconds;
        shares[thread].clock += seconds;
        if (shares[thread].clock > round.elapsed) round.elapsed = shares[thread].clock;
    }
    if (n_threads > 1) round.elapsed += simulation_barrier_seconds(n_threads);
    add_round(self, round);
}

void simulation_create(simulation *self, const ag__cpu *cpu) {
    enum { N_READINGS = 1000 };
    *self        = (simulation){.cpu = cpu};
    double first = read_clock();
    for (int i = 0; i < N_READINGS; i++)
        self->last_reading = read_clock();
    self->clock_cost = (self->last_reading - first) / N_READINGS;
    ag__pool_hand_over(cpu->pool, run_round, self);
}

void simulation_start(simulation *self) {
    self->next_round   = 0;
    self->last_reading = read_clock();
}

void simulation_stop(simulation *self) {
    add_serial_time(self);
}

double simulation_finish(simulation *self) {
    double seconds = 0;
    for (size_t i = 0; i < self->rounds.count; i++) {
        const simulation_round *round = &self->rounds.items[i];
        simulation_part        *part  = part_named(self, round->name);
        part->n_rounds += round->name != SERIAL;
        part->work += round->work;
        part->elapsed += round->elapsed;
        seconds += round->elapsed;
    }
    free(self->rounds.items);
    return seconds;
}
