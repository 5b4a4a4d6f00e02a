/* tests/oracle/test_quantized.py compares every format with llama.cpp. These are the edges. */
#include "support/support.h"

#include "base/blocks.h"
#include "base/random.h"

#include <math.h>

static const ag__block_format WRITTEN[] = {AG__Q8_0, AG__Q4_0};

static void known_blocks_have_their_bytes(void **state) {
    (void)state;
    float    x[32] = {[0] = 63.5f, [1] = -0.25f, [2] = 0.25f, [16] = -63.5f, [31] = 31.75f};
    ag__q8_0 wide;
    assert_true(ag__quantize(&wide, AG__Q8_0, x, 32));
    assert_int_equal(wide.scale, 0x3800); /* 0.5, and ties go away from zero */
    assert_memory_equal(wide.q, ((int8_t[32]){127, -1, 1, [16] = -127, [31] = 64}), 32);

    ag__q4_0 narrow;
    assert_true(ag__quantize(&narrow, AG__Q4_0, x, 32));
    assert_true(ag__f16_to_float(narrow.scale) == -63.5f / 8);
    assert_int_equal(narrow.nibbles[0], 0xf0); /* the first extreme is exact, and its opposite is clipped */
    assert_int_equal(narrow.nibbles[1], 0x88);
    assert_int_equal(narrow.nibbles[15], 0x48);
}

static void a_round_trip_is_within_a_step_and_then_changes_nothing(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (size_t trial = 0; trial < 2000; trial++) {
        ag__block_format format = WRITTEN[trial % 2];
        float            x[64], y[64], most[2] = {0}, size = ldexpf(1, (int)(trial / 2 % 18) - 6);
        char             blocks[2][1 + 2 * sizeof(ag__q8_0)], *odd = blocks[1] + 1;
        for (size_t i = 0; i < 64; i++) {
            x[i]         = size * (float)ag__random_normal(&seed);
            most[i / 32] = fmaxf(most[i / 32], fabsf(x[i]));
        }
        assert_true(ag__quantize(odd, format, x, 64));
        ag__dequantize(y, odd, format, 64);
        /* Half a step of Q8_0, or the whole one that Q4_0 clips; and the scale's own rounding to fp16. */
        for (size_t i = 0; i < 64; i++)
            assert_true(fabsf(y[i] - x[i]) <=
                        most[i / 32] * ((format == AG__Q8_0 ? 1 / 254.0f : 1 / 8.0f) + 0x1p-10f));
        assert_true(ag__quantize(blocks[0], format, y, 64));
        assert_memory_equal(blocks[0], odd, ag__stored_bytes(format, AG__F32, 64));
    }
}

static void tiny_values_become_zero_and_huge_ones_are_refused(void **state) {
    (void)state;
    static const float tiny[] = {0, -0.0f, 1e-45f, -1e-38f, 1e-12f},
                       bad[]  = {NAN, INFINITY, -INFINITY, 1e7f, -3e38f};
    ag__q8_0 room;
    for (size_t f = 0; f < 2; f++)
        for (size_t i = 0; i < 5; i++) {
            float x[32] = {[13] = tiny[i]}, y[32];
            assert_true(ag__quantize(&room, WRITTEN[f], x, 32));
            ag__dequantize(y, &room, WRITTEN[f], 32);
            for (size_t j = 0; j < 32; j++)
                assert_true(y[j] == 0);
            x[31] = bad[i];
            assert_false(ag__quantize(&room, WRITTEN[f], x, 32));
        }
}

static void formats_have_names_and_sizes(void **state) {
    (void)state;
    for (ag__block_format format = AG__Q8_0; format < AG__N_BLOCK_FORMATS; format++) {
        assert_int_equal(ag__block_format_named(ag__block_format_name(format)), format);
        assert_int_equal(ag__stored_bytes(format, AG__F32, SIZE_MAX), SIZE_MAX);
    }
    assert_int_equal(ag__block_format_named("Q4_K"), AG__Q4_K);
    assert_int_equal(ag__block_format_named("q3_k"), AG__DENSE);
    assert_int_equal(ag__stored_bytes(AG__Q6_K, AG__F32, 768), 630);
    assert_int_equal(ag__stored_bytes(AG__DENSE, AG__BF16, 7), 14);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_blocks_have_their_bytes),
        cmocka_unit_test(a_round_trip_is_within_a_step_and_then_changes_nothing),
        cmocka_unit_test(tiny_values_become_zero_and_huge_ones_are_refused),
        cmocka_unit_test(formats_have_names_and_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
