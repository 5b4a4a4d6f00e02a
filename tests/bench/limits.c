/* The machine's limits, and how near the GEMM comes to them. Prints one JSON object.
 * usage: bench_limits [gemm | --isa NAME] */
#include "bench/bench.h"
#include "cpu/cpu.h"

enum { N_TRIES = 31, STREAM_BYTES = 768 << 20, CHUNK_BYTES = 1 << 18 };

typedef struct stream {
    const ag__isa *isa;
    float         *data;
} stream;

/* Reads three arrays and writes them back, much as the optimizer does. */
static void stream_chunk(const void *context, size_t task, size_t thread) {
    (void)thread;
    const stream *s     = context;
    size_t        count = CHUNK_BYTES / sizeof(float), third = STREAM_BYTES / 3 / sizeof(float);
    for (size_t at = task * count; at < (task + 1) * count; at += 256)
        for (float *x = s->data + at; x < s->data + 3 * third; x += third)
            s->isa->add(x, x, 256);
}

/* Bytes read and written each second. */
static double measure_bandwidth(ag__cpu *cpu) {
    stream s = {cpu->isa, ag__pages_alloc(STREAM_BYTES)};
    double rates[9];
    for (size_t i = 0; i < AG__COUNT(rates); i++) {
        double began = ag__now();
        ag__pool_run(cpu->pool, STREAM_BYTES / 3 / CHUNK_BYTES, stream_chunk, &s);
        rates[i] = 2.0 * STREAM_BYTES / (ag__now() - began);
    }
    ag__pages_free(s.data);
    return bench_median(rates, AG__COUNT(rates));
}

static void *random_bf16(size_t count) {
    uint16_t *values = ag__pages_alloc(count * sizeof(float));
    uint64_t  state  = count;
    for (size_t i = 0; i < count; i++)
        values[i] = ag__float_to_bf16((float)ag__random_uniform(&state) - 0.5f);
    return values;
}

/* One of a linear layer's three products, packing included, in FLOP/s. */
static double measure_product(ag__cpu *cpu, ag__opcode code, size_t out, size_t in, size_t n_tokens) {
    ag__shape first  = code == AG__OP_LINEAR_DW ? ag__shape4(1, in, 1, n_tokens) : ag__shape4(1, out, 1, in);
    ag__shape second = ag__shape4(1, code == AG__OP_LINEAR ? in : out, 1, n_tokens);
    ag__func *func;
    bench_check(ag__func_create("product", &func));
    ag__id a = ag__input(func, "a", first, AG__BF16), b = ag__input(func, "b", second, AG__BF16);
    ag__output(func, "c", ag__binary(func, code, a, b), code == AG__OP_LINEAR_DW ? AG__F32 : AG__BF16);
    ag__cpu_kernel *kernel;
    bench_check(ag__cpu_compile(cpu, func, AG__CPU_BF16, &kernel));

    size_t count   = ag__max(out, in) * ag__max(ag__min(out, in), n_tokens);
    void  *ports[] = {random_bf16(count), random_bf16(count + 1), random_bf16(count)};
    /* A thread that has slept may take some milliseconds to get a core of its own. */
    for (double until = ag__now() + 0.1; ag__now() < until;)
        ag__cpu_run(kernel, ports, NULL);
    double rates[N_TRIES];
    for (size_t i = 0; i < N_TRIES; i++) {
        double began = ag__now();
        ag__cpu_run(kernel, ports, NULL);
        rates[i] = ag__func_flops(func) / (ag__now() - began);
    }
    for (size_t i = 0; i < AG__COUNT(ports); i++)
        ag__pages_free(ports[i]);
    ag__cpu_kernel_destroy(kernel);
    ag__func_destroy(func);
    return bench_median(rates, N_TRIES);
}

static void print_products(ag__cpu *all, ag__cpu *one) {
    static const size_t     WEIGHTS[][2] = {{768, 768}, {2048, 768}, {768, 2048}};
    static const ag__opcode CODES[]      = {AG__OP_LINEAR, AG__OP_LINEAR_DX, AG__OP_LINEAR_DW};
    const char             *separator    = ", \"products\": [";
    for (size_t n_tokens = 256; n_tokens <= 512; n_tokens *= 2)
        for (size_t w = 0; w < AG__COUNT(WEIGHTS); w++)
            for (size_t c = 0; c < AG__COUNT(CODES); c++, separator = ",") {
                size_t out = WEIGHTS[w][0], in = WEIGHTS[w][1];
                printf("%s\n{\"name\": \"%s %zux%zu, %zu tokens\"", separator, ag__op_name(CODES[c]), out, in,
                       n_tokens);
                printf(", \"gflops\": %.0f", 1e-9 * measure_product(all, CODES[c], out, in, n_tokens));
                printf(", \"one_thread\": %.0f}", 1e-9 * measure_product(one, CODES[c], out, in, n_tokens));
            }
    printf("]");
}

int main(int argc, char **argv) {
    const char *isa = argc > 2 && strcmp(argv[1], "--isa") == 0 ? argv[2] : NULL;
    ag__cpu    *all, *one;
    bench_check(ag__cpu_create(isa, 0, &all));
    bench_check(ag__cpu_create(isa, 1, &one));
    printf("{\"bf16_gflops\": %.0f", 1e-9 * ag__cpu_measure_peak(all, AG__CPU_BF16));
    printf(", \"fp32_gflops\": %.0f", 1e-9 * ag__cpu_measure_peak(all, AG__CPU_EXACT));
    printf(", \"gb_per_s\": %.1f", 1e-9 * measure_bandwidth(all));
    if (argc > 1 && strcmp(argv[1], "gemm") == 0) print_products(all, one);
    printf("}\n");
    ag__cpu_destroy(all);
    ag__cpu_destroy(one);
    return 0;
}
