/* The CPU's kernels on many threads, and attention on long sequences. */
#include "base/random.h"
#include "conformance/cases.h"
#include "cpu/cpu.h"

#include <stdlib.h>

static const size_t THREAD_COUNTS[] = {1, 2, 7, 32};
static ag__cpu     *cpus[AG__COUNT(THREAD_COUNTS)];

#define MOST_THREADS cpus[AG__COUNT(cpus) - 1]

static void expect_agrees(const op_case *c, const instance *it, ag__cpu *cpu, ag__cpu_mode mode) {
    expect_cpu_agrees(it->name, &it->reference,
                      &(cpu_trial){cpu, mode, .allowed = tolerance_of(c->code, mode)});
}

static void every_op_is_right_on_32_threads(void **state) {
    (void)state;
    for (const op_case *c = CASES; c < CASES + N_CASES; c++) {
        size_t largest = 0;
        for (size_t i = 0; c->sweep && c->sweep[i]; i++)
            largest = ag__max(largest, c->sweep[i]);
        if (c->code == AG__OP_CACHE_WRITE) continue; /* it leaves columns alone, which needs a prior */
        instance it = instance_create(c, largest, VARIANTS);
        instance_run(&it, c);
        expect_agrees(c, &it, MOST_THREADS, AG__CPU_EXACT);
        instance_destroy(&it);
    }
}

static void attention_is_right_on_32_real_threads(void **state) {
    (void)state;
    const op_case c  = {AG__OP_ATTENTION_DK, "(32,n) (8,n) (8,n) (32,n)", .attrs = {.heads = 16, .batch = 1}};
    instance      it = instance_create(&c, 300, VARIANTS);
    ag__cpu      *cpu;
    instance_run(&it, &c);
    assert_ok(ag__cpu_create(NULL, 32, &cpu));
    expect_agrees(&c, &it, cpu, AG__CPU_EXACT);
    ag__cpu_destroy(cpu);
    instance_destroy(&it);
}

/* The bytes of the one output, to be freed. */
static void *result_on(ag__cpu *cpu, const instance *it) {
    const ag__func *func = it->func;
    void           *ports[AG__MAX_OPERANDS + 1];
    for (size_t i = 0; i <= func->inputs.count; i++) {
        const ag__port *port = ag__port_at(func, i);
        ports[i]             = calloc(1, ag__port_bytes(func, port));
        REQUIRE(ports[i]);
        for (size_t at = 0; i < func->inputs.count && at < reference_size(&it->reference, port->value); at++)
            ag__dtype_set(ports[i], port->dtype, at, (float)it->reference.values[port->value][at]);
    }
    ag__cpu_kernel *kernel;
    assert_ok(ag__cpu_compile(cpu, func, AG__CPU_EXACT, &kernel));
    ag__cpu_run(kernel, ports, NULL);
    ag__cpu_kernel_destroy(kernel);
    for (size_t i = 0; i < func->inputs.count; i++)
        free(ports[i]);
    return ports[func->inputs.count];
}

static void long_attention_is_right_and_the_same_on_any_threads(void **state) {
    (void)state;
#define ON(n_heads, n_sequences, ...) .attrs = {.heads = n_heads, .batch = n_sequences, __VA_ARGS__ }
    static const struct {
        size_t  n;
        op_case of;
    } LONG[] = {
        {2077, {AG__OP_ATTENTION, "(3,n) (3,n) (3,n)", ON(1, 1, .window = 0)}},
        {700, {AG__OP_ATTENTION_DQ, "(2,n) (2,n) (2,n) (2,n)", ON(1, 1, .window = 0)}},
        {2077, {AG__OP_ATTENTION_DK, "(2,n) (2,n) (2,n) (2,n)", ON(1, 1, .window = 0)}},
        {2077, {AG__OP_ATTENTION_DV, "(2,n) (2,n) (2,n) (2,n) (4,n)p", ON(1, 1, .has_layout = 1)}},
        {200, {AG__OP_ATTENTION_DK, "(12,3n) (4,3n) (4,3n) (12,3n)", ON(6, 3, .window = 150, .soft_cap = 2)}},
        {170, {AG__OP_ATTENTION_DV, "(80,n) (40,n) (40,n) (80,n)", ON(2, 1, .window = 0)}},
        {1,
         {AG__OP_CACHED_ATTENTION, "(66,n) (22,n) (22,n) (22,6600) (22,6600) (4,n)d",
          ON(6, 1, .has_layout = 1, .capacity = 2200), .limit = 2077}},
        {3,
         {AG__OP_CACHED_ATTENTION, "(66,n) (22,n) (22,n) (22,2100) (22,2100) (4,n)d",
          ON(6, 1, .has_layout = 1, .capacity = 700, .window = 300, .soft_cap = 2), .limit = 2077}},
        {205,
         {AG__OP_CACHED_ATTENTION, "(4,n) (2,n) (2,n) (2,6900) (2,6900) (4,n)d",
          ON(2, 1, .has_layout = 1, .capacity = 2300), .limit = 2077}},
    };
    for (size_t i = 0; i < AG__COUNT(LONG); i++) {
        instance it = instance_create(&LONG[i].of, LONG[i].n, VARIANTS);
        instance_run(&it, &LONG[i].of);
        expect_agrees(&LONG[i].of, &it, MOST_THREADS, AG__CPU_EXACT);
        expect_agrees(&LONG[i].of, &it, cpus[1], AG__CPU_BF16);
        void *alone = result_on(cpus[0], &it);
        for (size_t j = 1; j < AG__COUNT(cpus); j++) {
            void *shared = result_on(cpus[j], &it);
            if (memcmp(alone, shared, ag__port_bytes(it.func, it.func->outputs.items)) != 0)
                FAIL("%s differs on %zu threads", it.name, THREAD_COUNTS[j]);
            free(shared);
        }
        free(alone);
        instance_destroy(&it);
    }
}

/* Threads beyond the machine's cores would mostly wait for each other. So one thread plays them, and takes
 * the tasks in a scrambled order. The stride is a prime, so each task runs once. */
static void run_scrambled(void *user, size_t n_tasks, ag__task_fn run, const void *context) {
    static uint64_t seed;
    size_t          first = ag__random(&seed) % 1000;
    for (size_t i = 0; i < n_tasks; i++)
        run(context, (first + i * 1000003) % n_tasks, ag__random(&seed) % ((const ag__cpu *)user)->n_threads);
}

static int create_cpus(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(cpus); i++) {
        assert_ok(ag__cpu_create(NULL, THREAD_COUNTS[i], &cpus[i]));
        if (THREAD_COUNTS[i] > 2) ag__pool_hand_over(cpus[i]->pool, run_scrambled, cpus[i]);
    }
    return 0;
}

static int destroy_cpus(void **state) {
    (void)state;
    for (size_t i = 0; i < AG__COUNT(cpus); i++)
        ag__cpu_destroy(cpus[i]);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_is_right_on_32_threads),
        cmocka_unit_test(attention_is_right_on_32_real_threads),
        cmocka_unit_test(long_attention_is_right_and_the_same_on_any_threads),
    };
    return cmocka_run_group_tests(tests, create_cpus, destroy_cpus);
}
