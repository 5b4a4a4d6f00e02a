/* Times the CPU's attention alone, and prints one JSON object: the least time of each pass, and its rate as a
 * share of the measured peak. The backward pass has five matmuls, since it makes the scores again. Decoding
 * is one token after SEQ cached ones, and its rate is that at which the cache is read. usage: bench_attention
 * HEADS KEY_HEADS HEAD_DIM BATCH SEQ [THREADS [fp32|bf16]] */
#include "bench/bench.h"

#include "cpu/cpu.h"
#include "ir/attention.h"

typedef struct job {
    ag__cpu     *cpu;
    ag__cpu_mode mode;
    size_t       heads, key_heads, head_dim, batch, seq;
} job;

enum { MAX_PORTS = 8 };

static ag__dtype dtype_of(const job *j) {
    return j->mode == AG__CPU_BF16 ? AG__BF16 : AG__F32;
}

static ag__id activation(const job *j, ag__func *f, size_t heads, size_t n_tokens) {
    return ag__input(f, "", ag__shape4(1, heads * j->head_dim, 1, n_tokens), dtype_of(j));
}

static void *filled_port(const job *j, const ag__func *f, size_t index) {
    const ag__port *port  = ag__port_at(f, index);
    size_t          count = ag__port_bytes(f, port) / ag__dtype_bytes(port->dtype);
    void           *data  = ag__pages_alloc(ag__port_bytes(f, port));
    uint64_t        seed  = index;
    for (size_t i = 0; port->dtype != AG__I32 && i < count; i++)
        ag__dtype_set(data, port->dtype, i, (float)(3 * ag__random_uniform(&seed) - 1.5));
    for (size_t i = 0; port->dtype == AG__I32 && i < j->batch; i++) {
        int32_t *layout                        = (int32_t *)data + i;
        layout[AG__LAYOUT_END * j->batch]      = (int32_t)i + 1;
        layout[AG__LAYOUT_SEQUENCE * j->batch] = (int32_t)i;
        layout[AG__LAYOUT_POSITION * j->batch] = layout[AG__LAYOUT_CACHED * j->batch] = (int32_t)j->seq;
    }
    return data;
}

static double time_pass(const job *j, ag__opcode code) {
    ag__func *f;
    bench_check(ag__func_create("attention", &f));
    bool   decodes  = code == AG__OP_CACHED_ATTENTION;
    size_t n_tokens = j->batch * (decodes ? 1 : j->seq), capacity = ag__round_up(j->seq + 1, 64);
    ag__op op = {code, .attrs = {.heads = j->heads, .batch = decodes ? 1 : j->batch}};
    for (size_t i = 0; i < 3 + (code == AG__OP_ATTENTION_DQ); i++)
        op.operands[op.n_operands++] = activation(j, f, i % 3 ? j->key_heads : j->heads, n_tokens);
    if (decodes) {
        op.attrs.has_layout = true;
        op.attrs.capacity   = capacity;
        for (size_t i = 0; i < 2; i++)
            op.operands[op.n_operands++] = activation(j, f, j->key_heads, j->batch * capacity);
        op.operands[op.n_operands++] = ag__input(f, "", ag__shape4(1, AG__LAYOUT_ROWS, 1, n_tokens), AG__I32);
    }
    for (; op.code <= (code == AG__OP_ATTENTION_DQ ? AG__OP_ATTENTION_DV : code); op.code++)
        ag__output(f, "", ag__emit(f, op), dtype_of(j));

    ag__cpu_kernel *kernel;
    void           *ports[MAX_PORTS] = {0};
    bench_check(ag__cpu_compile(j->cpu, f, j->mode, &kernel));
    for (size_t i = 0; i < ag__cpu_kernel_ports(kernel); i++)
        ports[i] = filled_port(j, f, i);
    double least = INFINITY, start = ag__now();
    for (size_t n_runs = 0; n_runs < 3 || ag__now() - start < 0.3; n_runs++) {
        double began = ag__now();
        ag__cpu_run(kernel, ports, NULL);
        least = fmin(least, ag__now() - began);
    }
    for (size_t i = 0; i < MAX_PORTS; i++)
        ag__pages_free(ports[i]);
    ag__cpu_kernel_destroy(kernel);
    ag__func_destroy(f);
    return least;
}

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    job j = {NULL,
             argc > 7 && strcmp(argv[7], "bf16") == 0 ? AG__CPU_BF16 : AG__CPU_EXACT,
             bench_number(argv[1]),
             bench_number(argv[2]),
             bench_number(argv[3]),
             bench_number(argv[4]),
             bench_number(argv[5])};
    bench_check(ag__cpu_create(NULL, argc > 6 ? bench_number(argv[6]) : 0, &j.cpu));
    double forward = time_pass(&j, AG__OP_ATTENTION), backward = time_pass(&j, AG__OP_ATTENTION_DQ);
    double decoding = time_pass(&j, AG__OP_CACHED_ATTENTION), peak = ag__cpu_measure_peak(j.cpu, j.mode);
    double matmul_flops =
        (double)(j.batch * j.heads * j.head_dim * j.seq * (j.seq + 1)); /* the causal half */
    double cache_bytes =
        (double)(2 * j.batch * j.key_heads * j.head_dim * j.seq * ag__dtype_bytes(dtype_of(&j)));
    printf("{\"forward_ms\": %.3f, \"forward_of_peak\": %.2f, \"backward_ms\": %.3f, \"backward_of_peak\": "
           "%.2f, "
           "\"decoding_us\": %.1f, \"decoding_gb_per_s\": %.1f, \"peak_gflops\": %.0f}\n",
           1e3 * forward, 2 * matmul_flops / forward / peak, 1e3 * backward,
           5 * matmul_flops / backward / peak, 1e6 * decoding, 1e-9 * cache_bytes / decoding, 1e-9 * peak);
    ag__cpu_destroy(j.cpu);
    return 0;
}
