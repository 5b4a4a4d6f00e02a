/* Linear layers against sums in double: weights in every block format, sizes on both sides of each way to
 * multiply, and up to 32 threads. */
#include "base/blas.h"
#include "base/random.h"
#include "conformance/compare.h"
#include "cpu/cpu.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_CPUS = 16, GROUP = AG__BLOCK_VALUES };

static const size_t THREADS[] = {1, 3, 32};
static ag__cpu     *cpus[MAX_CPUS]; /* each instruction set with each number of threads */
static size_t       n_cpus;
static uint64_t     seed = 1;

static void *allocate(size_t count, size_t size_bytes) {
    void *memory = calloc(count, size_bytes);
    REQUIRE(memory);
    return memory;
}

typedef struct matrix {
    size_t           n_rows, n_cols;
    ag__block_format format;
    ag__dtype        dtype;
    void            *stored; /* it ends with its last byte, so that a sanitizer sees a read beyond */
    float           *values;
} matrix;

static matrix matrix_create(size_t n_rows, size_t n_cols, ag__block_format format, ag__dtype dtype) {
    return (matrix){n_rows,
                    n_cols,
                    format,
                    dtype,
                    allocate(ag__stored_bytes(format, dtype, n_rows * n_cols), 1),
                    allocate(n_rows * n_cols, sizeof(float))};
}

static void matrix_destroy(matrix *x) {
    free(x->stored);
    free(x->values);
}

static void store(matrix *x) {
    ag__dtype_convert(x->stored, x->dtype, x->values, AG__F32, x->n_rows * x->n_cols);
    ag__dtype_convert(x->values, AG__F32, x->stored, x->dtype, x->n_rows * x->n_cols);
}

static matrix normal_matrix(size_t n_rows, size_t n_cols, ag__dtype dtype) {
    matrix x = matrix_create(n_rows, n_cols, AG__DENSE, dtype);
    for (size_t i = 0; i < n_rows * n_cols; i++)
        x.values[i] = (float)ag__random_normal(&seed);
    store(&x);
    return x;
}

/* Gives a block a scale, and an offset if it has one, of either sign. */
static void set_factors(void *block, ag__block_format format) {
    bool  has_one = format == AG__Q8_0 || format == AG__Q4_0 || format == AG__Q5_0 || format == AG__Q6_K;
    char *first   = (char *)block + (format == AG__Q6_K ? offsetof(ag__q6_k, scale) : 0);
    for (size_t i = 0; i < (has_one ? 1 : 2); i++)
        ag__dtype_set(first, AG__F16, i, 0.01f * (float)ag__random_normal(&seed));
}

static matrix random_blocks(size_t n_rows, size_t n_cols, ag__block_format format) {
    matrix   x     = matrix_create(n_rows, n_cols, format, AG__F32);
    size_t   size  = ag__block_bytes(format);
    uint8_t *block = x.stored;
    for (size_t i = 0; i < n_rows * n_cols / ag__block_values(format); i++, block += size) {
        for (size_t j = 0; j < size; j++)
            block[j] = (uint8_t)(ag__random(&seed) >> 32);
        set_factors(block, format);
    }
    ag__dequantize(x.values, x.stored, format, n_rows * n_cols);
    return x;
}

/* Each group of a column is integers up to 127 times a power of two, so rounding to int8 loses nothing. */
static matrix exact_activations(size_t n_rows, size_t n_cols, ag__dtype dtype) {
    matrix x = matrix_create(n_rows, n_cols, AG__DENSE, dtype);
    for (size_t col = 0; col < n_cols; col++)
        for (size_t first = 0; first < n_rows; first += GROUP) {
            float  scale   = ag__random(&seed) % 16 ? ldexpf(1, (int)(ag__random(&seed) % 3) - 8) : 0;
            size_t largest = ag__random(&seed) % GROUP;
            for (size_t i = 0; i < GROUP && first + i < n_rows; i++) {
                float integer = (float)(ag__random(&seed) % 255) - 127;
                x.values[(first + i) * n_cols + col] =
                    scale * (i == largest ? copysignf(127, integer) : integer);
            }
        }
    store(&x);
    return x;
}

static ag__id input_of(ag__func *func, const char *name, const matrix *x) {
    ag__id id = ag__input(func, name, ag__shape4(1, x->n_rows, 1, x->n_cols), x->dtype);
    func->inputs.items[func->inputs.count - 1].format = x->format;
    return id;
}

static void run(ag__cpu *cpu, const ag__func *func, ag__cpu_mode mode, void *const *ports) {
    ag__cpu_kernel *kernel;
    assert_ok(ag__cpu_compile(cpu, func, mode, &kernel));
    ag__cpu_run(kernel, ports, NULL);
    ag__cpu_kernel_destroy(kernel);
}

static double *product_in_double(ag__opcode code, const matrix *w, const matrix *x) {
    size_t  m = code == AG__OP_LINEAR ? w->n_rows : w->n_cols, n = x->n_cols;
    double *y = allocate(m * n, sizeof *y);
    for (size_t i = 0; i < m; i++)
        for (size_t k = 0; k < x->n_rows; k++) {
            double weight = w->values[code == AG__OP_LINEAR ? i * w->n_cols + k : k * w->n_cols + i];
            for (size_t j = 0; j < n; j++)
                y[i * n + j] += weight * x->values[k * n + j];
        }
    return y;
}

/* Makes the product twice from one input, as a layer's projections are, and the second with an addend. The
 * instruction sets take turns at the threads and the modes. */
static void expect_product(ag__opcode code, const matrix *w, const matrix *x, double relative) {
    static size_t turn;
    size_t        m = code == AG__OP_LINEAR ? w->n_rows : w->n_cols, n = x->n_cols;
    double       *expected = product_in_double(code, w, x), *actual = allocate(m * n, sizeof *actual);
    matrix        addend     = normal_matrix(m, n, AG__F32);
    float        *results[2] = {allocate(m * n, sizeof(float)), allocate(m * n, sizeof(float))};
    ag__func     *func;
    assert_ok(ag__func_create("product", &func));
    ag__id first = input_of(func, "w", w), second = input_of(func, "w2", w), input = input_of(func, "x", x);
    ag__id added = input_of(func, "addend", &addend);
    ag__output(func, "y", ag__binary(func, code, first, input), AG__F32);
    ag__output(func, "y2", ag__binary(func, AG__OP_ADD, ag__binary(func, code, second, input), added),
               AG__F32);

    turn++;
    for (size_t i = 0; i < n_cpus; i++) {
        ag__cpu_mode mode = (turn + i) % 4 % 3;
        char         name[128];
        snprintf(name, sizeof name, "%s of %s %zux%zu, %zu tokens, on %s with %zu threads in mode %d",
                 ag__op_name(code), ag__block_format_name(w->format), w->n_rows, w->n_cols, n,
                 ag__cpu_isa_name(cpus[i]), cpus[i]->n_threads, mode);
        memset(results[0], 0xff, m * n * sizeof(float));
        memset(results[1], 0xff, m * n * sizeof(float));
        run(cpus[i], func, mode,
            (void *[]){w->stored, w->stored, x->stored, addend.stored, results[0], results[1]});
        for (size_t which = 0; which < 2; which++) {
            for (size_t j = 0; j < m * n; j++)
                actual[j] = results[which][j] - (which ? addend.values[j] : 0);
            /* bf16 rounds each weight by up to 2^-8. */
            expect_close(name, actual, expected, m * n, AG__F32,
                         (tolerance){relative + (mode == AG__CPU_BF16 ? 0x1p-6 : 0), .cancels = true,
                                     .absolute = 1e-6});
        }
    }
    ag__func_destroy(func);
    matrix_destroy(&addend);
    free(results[0]), free(results[1]), free(expected), free(actual);
}

/* x86 without VNNI rounds some activations to 14 bits, in which these integers are not exact. */
#define ALMOST_EXACT 5e-4

static void try_sizes(ag__opcode code, ag__block_format format, ag__dtype dtype, const size_t size[3]) {
    size_t n_cols = format == AG__DENSE ? size[1] : ag__round_up(size[1], ag__block_values(format));
    matrix w =
        format == AG__DENSE ? normal_matrix(size[0], n_cols, dtype) : random_blocks(size[0], n_cols, format);
    matrix x = exact_activations(code == AG__OP_LINEAR ? n_cols : size[0], size[2],
                                 size[0] % 2 ? AG__F32 : AG__BF16);
    expect_product(code, &w, &x, format != AG__DENSE && code == AG__OP_LINEAR ? ALMOST_EXACT : 2e-5);
    matrix_destroy(&w);
    matrix_destroy(&x);
}

static void blocks_multiply_as_their_values_do(void **state) {
    (void)state;
    /* Rows and columns of the weight, and tokens. */
    static const size_t FORWARD[][3]  = {{1, 32, 1},    {37, 288, 1}, {70, 576, 1}, {18, 256, 2},
                                         {5, 96, 3},    {33, 544, 4}, {9, 64, 5},   {40, 512, 16},
                                         {35, 160, 17}, {6, 256, 71}, {34, 4352, 9}};
    static const size_t BACKWARD[][3] = {
        {1, 32, 1}, {37, 288, 5}, {70, 96, 33}, {259, 512, 3}, {2601, 64, 2}};
    for (ag__block_format format = AG__DENSE + 1; format < AG__N_BLOCK_FORMATS; format++) {
        for (size_t i = 0; i < AG__COUNT(FORWARD); i++)
            try_sizes(AG__OP_LINEAR, format, AG__F32, FORWARD[i]);
        for (size_t i = 0; i < AG__COUNT(BACKWARD); i++)
            try_sizes(AG__OP_LINEAR_DX, format, AG__F32, BACKWARD[i]);
    }
}

/* Shared packing with k whole and in parts, several blocks of columns, and two of the BLAS's strips. */
static void large_products_split_among_threads(void **state) {
    (void)state;
    static const size_t SIZES[][3] = {
        {101, 301, 131}, {98, 1409, 50}, {1409, 98, 50}, {16, 70, 700}, {1060, 1000, 5}};
    for (size_t i = 0; i < AG__COUNT(SIZES); i++)
        for (ag__opcode code = AG__OP_LINEAR; code <= AG__OP_LINEAR_DX; code++) {
            try_sizes(code, AG__DENSE, i % 2 ? AG__F32 : AG__BF16, SIZES[i]);
            try_sizes(code, i % 2 ? AG__Q8_0 : AG__Q4_0, AG__F32, SIZES[i]);
        }
}

/* A long sum takes several steps. Only the last may round it, run an epilogue or count its squares, and only
 * the first may add to an earlier gradient. */
static void a_long_sum_is_finished_once(void **state) {
    (void)state;
    enum { M = 45, K = 2700, N = 210, COUNT = M * N };
    matrix    w = normal_matrix(M, K, AG__BF16), x = normal_matrix(K, N, AG__BF16);
    double   *product = product_in_double(AG__OP_LINEAR, &w, &x);
    ag__func *func;
    assert_ok(ag__func_create("long", &func));
    ag__id first = input_of(func, "w", &w), second = input_of(func, "w2", &w),
           input = input_of(func, "x", &x);
    ag__id y     = ag__binary(func, AG__OP_LINEAR, first, input);
    ag__output(func, "doubled", ag__binary(func, AG__OP_ADD, y, y), AG__F32);
    ag__output(func, "sum", ag__unary(func, AG__OP_COPY, ag__binary(func, AG__OP_LINEAR, second, input)),
               AG__F32);
    func->outputs.items[1].is_gradient = true;

    static float  results[2][COUNT];
    static double expected[COUNT], actual[COUNT];
    double        squares = 0;
    for (size_t j = 0; j < COUNT; j++) {
        expected[j] = 2 * product[j];
        squares += expected[j] * expected[j];
    }
    for (size_t i = 0; i < 2 * n_cpus; i++) {
        ag__cpu_mode    mode = i % 2 ? AG__CPU_BF16 : AG__CPU_EXACT;
        ag__cpu_kernel *kernel;
        assert_ok(ag__cpu_compile(cpus[i / 2], func, mode, &kernel));
        for (size_t j = 0; j < COUNT; j++)
            results[0][j] = NAN, results[1][j] = (float)product[j];
        ag__cpu_run(kernel, (void *[]){w.stored, w.stored, x.stored, results[0], results[1]},
                    (bool[]){false, true});
        for (size_t which = 0; which < 2; which++) {
            for (size_t j = 0; j < COUNT; j++)
                actual[j] = results[which][j];
            bool is_rounded = mode == AG__CPU_BF16 && which == 0;
            expect_close(func->outputs.items[which].name, actual, expected, COUNT, AG__F32,
                         (tolerance){is_rounded ? 0x1p-8 : 2e-5, .cancels = true});
        }
        /* On a Mac, and in accelerate.sh, the fp32 product goes to the BLAS, which counts no squares. */
        bool is_blas = mode == AG__CPU_EXACT && (AG__HAS_ACCELERATE || getenv("ANEGRAD_AS_ACCELERATE"));
        ag__squares counted = ag__cpu_squares(kernel, 1);
        REQUIRE(is_blas ? !counted.is_known : fabs(counted.sum / squares - 1) < 1e-5);
        ag__cpu_kernel_destroy(kernel);
    }
    ag__func_destroy(func);
    matrix_destroy(&w);
    matrix_destroy(&x);
    free(product);
}

/* int8 moves each of a group's values by up to 1/254 of the largest, which makes 0.5% of a typical sum. */
static void rounded_activations_stay_close(void **state) {
    (void)state;
    for (size_t n_tokens = 1; n_tokens < 30; n_tokens += 20) {
        matrix w = random_blocks(40, 320, AG__Q4_0), x = normal_matrix(320, n_tokens, AG__F32);
        expect_product(AG__OP_LINEAR, &w, &x, 0.025);
        matrix_destroy(&w);
        matrix_destroy(&x);
    }
}

/* The sums that are kept in int16 come nearest to its ends here. */
static void the_largest_integers_do_not_overflow(void **state) {
    (void)state;
    static const uint8_t BYTES[] = {0xff, 0x80, 0x7f, 1};
    for (ag__block_format format = AG__DENSE + 1; format < AG__N_BLOCK_FORMATS; format++)
        for (size_t i = 0; i < 2 * AG__COUNT(BYTES); i++) {
            matrix w    = random_blocks(3, AG__SUPERBLOCK_VALUES, format),
                   x    = normal_matrix(w.n_cols, i % 2 ? 6 : 2, AG__F32);
            size_t size = ag__block_bytes(format), count = w.n_rows * w.n_cols;
            for (size_t block = 0; block < count / ag__block_values(format); block++) {
                char *bytes = (char *)w.stored + block * size;
                memset(bytes, BYTES[i / 2], size);
                set_factors(bytes, format);
            }
            ag__dequantize(w.values, w.stored, format, count);
            for (size_t j = 0; j < x.n_rows * x.n_cols; j++)
                x.values[j] = j % 2 ? 1 : -1;
            store(&x);
            expect_product(AG__OP_LINEAR, &w, &x, ALMOST_EXACT);
            matrix_destroy(&w);
            matrix_destroy(&x);
        }
}

static void what_is_not_finite_stays_so_in_its_own_token(void **state) {
    (void)state;
    enum { ROWS = 5, COLS = 64, MAX_TOKENS = 9 };
    for (size_t trial = 0; trial < 8; trial++) {
        size_t n                        = trial & 1 ? MAX_TOKENS : 2;
        matrix w                        = random_blocks(ROWS, COLS, trial & 2 ? AG__Q8_0 : AG__Q4_0),
               x                        = normal_matrix(COLS, n, AG__F32);
        ((float *)x.stored)[40 * n + 1] = trial & 4 ? NAN : INFINITY;
        ag__func *func;
        assert_ok(ag__func_create("product", &func));
        ag__id weight = input_of(func, "w", &w);
        ag__output(func, "y", ag__binary(func, AG__OP_LINEAR, weight, input_of(func, "x", &x)), AG__F32);
        for (size_t i = 0; i < n_cpus; i += AG__COUNT(THREADS)) {
            float y[ROWS * MAX_TOKENS];
            run(cpus[i], func, AG__CPU_EXACT, (void *[]){w.stored, x.stored, y});
            for (size_t j = 0; j < ROWS * n; j++)
                REQUIRE(!isfinite(y[j]) == (j % n == 1));
        }
        ag__func_destroy(func);
        matrix_destroy(&w);
        matrix_destroy(&x);
    }
}

static void gather_reads_blocks(void **state) {
    (void)state;
    enum { VOCAB = 7, WIDTH = 512, TOKENS = 19 };
    int32_t ids[TOKENS];
    for (size_t i = 0; i < TOKENS; i++)
        ids[i] = (int32_t)(i * 5 % VOCAB);
    for (ag__block_format format = AG__DENSE + 1; format < AG__N_BLOCK_FORMATS; format++) {
        matrix    table = random_blocks(VOCAB, WIDTH, format);
        ag__func *func;
        assert_ok(ag__func_create("gather", &func));
        ag__id weight = input_of(func, "table", &table),
               tokens = ag__input(func, "ids", ag__shape4(1, 1, 1, TOKENS), AG__I32);
        ag__output(func, "y", ag__binary(func, AG__OP_GATHER, weight, tokens), AG__F32);
        for (size_t i = 0; i < n_cpus; i += AG__COUNT(THREADS)) {
            float y[WIDTH][TOKENS], expected[WIDTH][TOKENS];
            run(cpus[i], func, AG__CPU_EXACT, (void *[]){table.stored, ids, y});
            for (size_t channel = 0; channel < WIDTH; channel++)
                for (size_t token = 0; token < TOKENS; token++)
                    expected[channel][token] = table.values[(size_t)ids[token] * WIDTH + channel];
            REQUIRE(relative_error(y[0], expected[0], sizeof y / sizeof(float)) < 1e-7);
        }
        ag__func_destroy(func);
        matrix_destroy(&table);
    }
}

static void blocks_unpack_to_each_type(void **state) {
    (void)state;
    enum { ROWS = 3, COLS = 512, FIRST = 224 };
    static const ag__dtype TYPES[] = {AG__F32, AG__BF16, AG__F16};
    for (ag__block_format format = AG__DENSE + 1; format < AG__N_BLOCK_FORMATS; format++) {
        matrix      w    = random_blocks(ROWS, COLS, format);
        ag__operand from = {
            {w.stored, ag__stored_bytes(format, AG__F32, COLS), AG__F32}, false, format, FIRST};
        for (size_t i = 0; i < n_cpus; i++) {
            float    stored[ROWS][COLS], values[COLS];
            ag__rows to = {(char *)stored, sizeof stored[0], TYPES[i % AG__COUNT(TYPES)]};
            cpus[i]->isa->unpack(to, &from, ROWS, COLS - FIRST);
            for (size_t row = 0; row < ROWS; row++) {
                ag__dtype_convert(values, AG__F32, stored[row], to.dtype, COLS - FIRST);
                REQUIRE(relative_error(values, w.values + row * COLS + FIRST, COLS - FIRST) <
                        (to.dtype == AG__F32 ? 1e-7 : 0x1p-8));
            }
        }
        matrix_destroy(&w);
    }
}

/* With three threads the cache is small, so that small products take several blocks. */
static int create_cpus(void **state) {
    (void)state;
    for (const char *isa; (isa = ag__cpu_isa_at(n_cpus / AG__COUNT(THREADS))); n_cpus++) {
        assert_ok(ag__cpu_create(isa, THREADS[n_cpus % AG__COUNT(THREADS)], &cpus[n_cpus]));
        if (cpus[n_cpus]->n_threads == 3) cpus[n_cpus]->cache_bytes = 64 << 10;
    }
    print_message("The best instruction set here is %s.\n", ag__cpu_isa_at(0));
    return 0;
}

static int destroy_cpus(void **state) {
    (void)state;
    while (n_cpus > 0)
        ag__cpu_destroy(cpus[--n_cpus]);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_multiply_as_their_values_do),
        cmocka_unit_test(large_products_split_among_threads),
        cmocka_unit_test(a_long_sum_is_finished_once),
        cmocka_unit_test(rounded_activations_stay_close),
        cmocka_unit_test(the_largest_integers_do_not_overflow),
        cmocka_unit_test(what_is_not_finite_stays_so_in_its_own_token),
        cmocka_unit_test(gather_reads_blocks),
        cmocka_unit_test(blocks_unpack_to_each_type),
    };
    return cmocka_run_group_tests(tests, create_cpus, destroy_cpus);
}
