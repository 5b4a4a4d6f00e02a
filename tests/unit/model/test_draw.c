#include "support/support.h"

#include "model/weights.h"

#include <math.h>

enum { COUNT = 1 << 21 };

static float values[COUNT];

/* The share of the values below `limit` is `expected`, to five standard errors. */
static void assert_share_below(double limit, double expected) {
    size_t below = 0;
    for (size_t i = 0; i < COUNT; i++)
        below += values[i] < limit;
    double share = (double)below / COUNT;
    if (fabs(share - expected) > 5 * sqrt(expected * (1 - expected) / COUNT))
        FAIL("%g of the values are below %g, and not %g", share, limit, expected);
}

static void normal_values_follow_the_bell_curve_into_its_tails(void **state) {
    (void)state;
    ag__param_draw(&(ag__param){"w", COUNT, 1, .init = AG__INIT_NORMAL, .init_value = 0.02f}, 1, values);
    for (int half_deviations = -8; half_deviations <= 8; half_deviations++)
        assert_share_below(0.01 * half_deviations, 0.5 * erfc(-0.5 * half_deviations / sqrt(2)));
}

static void uniform_values_fill_their_range(void **state) {
    (void)state;
    ag__param_draw(&(ag__param){"w", COUNT, 1, .init = AG__INIT_UNIFORM, .init_value = 2}, 1, values);
    assert_share_below(-2, 0);
    assert_share_below(1, 0.75);
    assert_share_below(2.000001, 1);
}

static void values_depend_on_the_seed_and_the_name(void **state) {
    (void)state;
    ag__param param = {"a", 8, 8, .init = AG__INIT_NORMAL, .init_value = 1};
    float     first[64], next[64];
    ag__param_draw(&param, 1, first);
    ag__param_draw(&param, 1, next);
    assert_memory_equal(first, next, sizeof first);
    ag__param_draw(&param, 2, next);
    REQUIRE(relative_error(next, first, 64) > 1);
    param.name = "b";
    ag__param_draw(&param, 1, next);
    REQUIRE(relative_error(next, first, 64) > 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(normal_values_follow_the_bell_curve_into_its_tails),
        cmocka_unit_test(uniform_values_fill_their_range),
        cmocka_unit_test(values_depend_on_the_seed_and_the_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
