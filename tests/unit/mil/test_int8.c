/* A weight in blocks, through the text of each int8 form and back, against its exact values in doubles. */
#include "program.h"

#include "base/random.h"
#include "cpu/emulator.h"
#include "ir/int8.h"
#include "mil/cost.h"
#include "mil/emit.h"
#include "mil/rewrite.h"

#include <math.h>
#include <stdlib.h>

/* Long enough for a sum to be split, whichever way the weight is used. */
enum { SHORT = 64, LONG = 2112, SIZE = SHORT * LONG, TOKENS = 64 };

static ag__q8_0 blocks[SIZE / AG__BLOCK_VALUES];
static float    exact[SIZE];

static int draw_weight(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (size_t i = 0; i < SIZE; i++)
        exact[i] = (float)(0.01 * ag__random_normal(&seed) * (double)(1 + i / LONG % 7));
    ag__quantize(blocks, AG__Q8_0, exact, SIZE);
    ag__dequantize(exact, blocks, AG__Q8_0, SIZE);
    return 0;
}

/* It sums over LONG terms. Transposed, the same blocks are read as LONG rows. */
static ag__func *layer(bool transposed) {
    ag__func *f;
    assert_ok(ag__func_create("layer", &f));
    ag__shape shape = transposed ? ag__shape4(1, LONG, 1, SHORT) : ag__shape4(1, SHORT, 1, LONG);
    ag__id w = ag__emit(f, (ag__op){AG__OP_CONST, .shape = shape, .data = blocks, .data_format = AG__Q8_0});
    ag__id x = ag__input(f, "x", ag__shape4(1, LONG, 1, TOKENS), AG__F16);
    ag__output(f, "y", ag__binary(f, transposed ? AG__OP_LINEAR_DX : AG__OP_LINEAR, w, x), AG__F16);
    return f;
}

static double error_of(const ag__func *func, bool transposed) {
    static uint16_t x[LONG * TOKENS], y[SHORT * TOKENS];
    uint64_t        seed = 2;
    for (size_t i = 0; i < AG__COUNT(x); i++)
        x[i] = ag__float_to_f16((float)ag__random_normal(&seed));
    ag__emulator        *emulator;
    ag__emulator_kernel *kernel;
    assert_ok(ag__emulator_create(NULL, 0, &emulator));
    assert_ok(ag__emulator_compile(emulator, func, &kernel));
    assert_null(ag__emulator_run(kernel, (void *[]){x, y}));
    ag__emulator_kernel_destroy(kernel);
    ag__emulator_destroy(emulator);
    double error = 0, size = 0;
    for (size_t i = 0; i < AG__COUNT(y); i += 7) {
        double sum = 0;
        for (size_t k = 0, row = i / TOKENS; k < LONG; k++)
            sum += (double)exact[transposed ? k * SHORT + row : row * LONG + k] *
                   ag__f16_to_float(x[k * TOKENS + i % TOKENS]);
        error += pow(ag__f16_to_float(y[i]) - sum, 2);
        size += sum * sum;
    }
    return sqrt(error / size);
}

static void each_form_halves_the_file_and_keeps_the_values(void **state) {
    (void)state;
    static const struct {
        unsigned    rewrites;
        const char *text;
    } FORMS[] = {{AG__INT8_BY_BLOCKWISE, "constexpr_blockwise_shift_scale(data = "},
                 {AG__INT8_BY_AFFINE, "scale = tensor<fp16, [64]>(BLOBFILE"},
                 {AG__INT8_BY_ONE_SCALE, "scale = fp16(0x1p-7), zero_point = int8(0)"}};
    for (size_t turn = 0; turn < 4 * AG__COUNT(FORMS); turn++) {
        bool           transposed = turn & 1;
        ag__func      *source     = layer(transposed), *reread;
        ag__mil_bundle bundle;
        assert_ok(ag__mil_emit_kernel(source, FORMS[turn / 4].rewrites | (turn & 2 ? AG__SPLIT_LONG_SUMS : 0),
                                      &bundle));
        assert_non_null(strstr(bundle.text, FORMS[turn / 4].text));
        assert_in_range(bundle.files.list.items[0].contents.length, SIZE, SIZE + 1024);
        assert_ok(import_text(bundle.text, &bundle.files, &reread));
        /* A row's largest value is up to 6 deviations, so rounding is off by up to 6 / 127 / sqrt(12). */
        assert_true(error_of(reread, transposed) < 0.014);
        ag__func_destroy(reread);
        ag__func_destroy(source);
        ag__mil_bundle_free(&bundle);
    }
}

static void a_weight_that_is_streamed_costs_half(void **state) {
    (void)state;
    const ag__chip *chip;
    ag__cost        costs[2];
    ag__func       *source = layer(false);
    assert_ok(ag__chip_named("m4", &chip));
    for (size_t i = 0; i < 2; i++)
        assert_ok(ag__kernel_cost(source, i ? AG__INT8_BY_BLOCKWISE : 0, chip, &costs[i]));
    assert_true(fabs(costs[1].matmul_ms / costs[0].matmul_ms - 0.5) < 1e-9);
    ag__func_destroy(source);
}

/* Small fp16 numbers, one after the other, are a block of any format. */
static void a_row_of_any_format_is_within_half_a_step(void **state) {
    (void)state;
    enum { COUNT = 3 * AG__SUPERBLOCK_VALUES };
    uint16_t bytes[COUNT];
    uint64_t seed = 3;
    for (size_t i = 0; i < COUNT; i++)
        bytes[i] = (uint16_t)(ag__random(&seed) & 0x1bff);
    for (ag__block_format format = AG__Q8_0; format < AG__N_BLOCK_FORMATS; format++) {
        float  values[COUNT];
        int8_t row[COUNT], largest = 0;
        ag__dequantize(values, bytes, format, COUNT);
        float step = AG__I8_UNIT * ag__int8_row(row, bytes, format, COUNT);
        for (size_t i = 0; i < COUNT; i++) {
            assert_true(fabsf(step * (float)row[i] - values[i]) <= 0.5001f * step);
            if (abs(row[i]) > largest) largest = (int8_t)abs(row[i]);
        }
        assert_int_equal(largest, INT8_MAX);
    }
}

static void a_row_of_zeros_or_of_nan_stays_so(void **state) {
    (void)state;
    int8_t   row[AG__BLOCK_VALUES];
    ag__q8_0 block = {0};
    assert_true(ag__int8_row(row, &block, AG__Q8_0, AG__BLOCK_VALUES) > 0 && row[0] == 0);
    block.scale = ag__float_to_f16(NAN);
    assert_true(isnan(ag__int8_row(row, &block, AG__Q8_0, AG__BLOCK_VALUES)));
}

static void integers_are_not_taken_for_numbers(void **state) {
    (void)state;
#define Q "tensor<int8, [2]>"
    static const char *const TEXTS[] = {
        PROGRAM(Q " q", HALF(2) " y = cast(x = q, dtype = string(\"fp16\"));", "y"),
        PROGRAM(HALF(2) " x", Q " y = cast(x = x, dtype = string(\"int8\"));", "x"), PROGRAM(Q " q", "", "q"),
        PROGRAM(Q " q", HALF(2) " y = dequantize(input = q, scale = fp16(1), zero_point = int8(3));", "y")};
    ag__func *func;
    for (size_t i = 0; i < AG__COUNT(TEXTS); i++)
        assert_int_equal(import_text(TEXTS[i], NULL, &func), AG_ERR_UNSUPPORTED);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_form_halves_the_file_and_keeps_the_values),
        cmocka_unit_test(a_weight_that_is_streamed_costs_half),
        cmocka_unit_test(a_row_of_any_format_is_within_half_a_step),
        cmocka_unit_test(a_row_of_zeros_or_of_nan_stays_so),
        cmocka_unit_test(integers_are_not_taken_for_numbers),
    };
    return cmocka_run_group_tests(tests, draw_weight, NULL);
}
