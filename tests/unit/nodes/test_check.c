/* The check passes sound nodes, finds planted faults, and says where they are. */
#include "fixture.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

/* The rows of a report, as "section/name;" or "section/name FAILS;". */
typedef struct transcript {
    char text[4096];
} transcript;

static void note_row(void *user, const ag_reading *row) {
    transcript *self   = user;
    size_t      length = strlen(self->text);
    snprintf(self->text + length, sizeof self->text - length, "%s/%s%s;", row->section, row->name,
             row->failed ? " FAILS" : "");
}

static ag_status check(const ag_node_type *type, int64_t layer, const char *precision, transcript *rows) {
    ag_device       *device  = open_device((ag_device_options){.precision = precision});
    ag_check_options options = {sizeof options,  CONFIG_WITH(""),        layer, BATCH, SEQ,
                                .seconds = 1e-9, rows ? note_row : NULL, rows};
    ag_status        status  = ag_node_check(device, type, &options);
    ag_device_destroy(device);
    return status;
}

static void sound_nodes_pass_in_every_precision(void **state) {
    (void)state;
    static const char *const precisions[] = {"fp32", "bf16", "fp16"};
    for (size_t i = 0; i < AG__COUNT(precisions); i++) {
        assert_ok(check(&geglu_node, 0, precisions[i], NULL));
        assert_ok(check(&experts_node, 0, precisions[i], NULL));
        assert_ok(check(&gated_heads_node, 0, precisions[i], NULL));
        assert_ok(check(&written_node, 0, precisions[i], NULL));
        assert_ok(check(&scaled_embedding_node, AG_EMBEDDING, precisions[i], NULL));
        assert_ok(check(&capped_head_node, AG_HEAD, precisions[i], NULL));
    }
}

static void the_report_covers_each_parameter_and_kernel(void **state) {
    (void)state;
    transcript rows = {""};
    assert_ok(check(&written_node, 0, "fp16", &rows));
    assert_string_equal(rows.text,
                        "finite differences/dx;finite differences/gate.weight;finite differences/gate.bias;"
                        "finite differences/gain;decoding/loss;"
                        "ANE rules/written_forward;ANE rules/written_backward;ANE time/written_forward;ANE "
                        "time/written_backward;"
                        "device against CPU/loss;device against CPU/dx;device against CPU/gate.weight;"
                        "device against CPU/gate.bias;device against CPU/gain;"
                        "time/written_forward;time/written_backward;time/dW;");
}

static void a_gradient_that_is_three_percent_off_is_named(void **state) {
    (void)state;
    static const char *const outputs[] = {"gate.weight", "gate.bias", "gain", "dx"};
    for (size_t i = 0; i < AG__COUNT(outputs); i++) {
        ag_node_type type = written_node;
        transcript   rows = {""};
        char         row[64];
        type.user = (void *)outputs[i];
        assert_fails(check(&type, 0, "fp32", &rows), AG_ERR_INVALID, "node \"written\"", outputs[i],
                     "finite differences");
        snprintf(row, sizeof row, "finite differences/%s FAILS;", outputs[i]);
        const char *found = strstr(rows.text, row);
        REQUIRE(found);
        assert_null(strstr(found + strlen(row), "FAILS"));
    }
}

/* ---- Faulty nodes ---- */

static void declare_up(ag_builder *b) {
    ag_declare_linear(b, "up", 50, ag_config_size(b, "hidden_size"), 0);
}

static ag_status check_faulty(void (*forward)(ag_builder *b), void (*backward)(ag_builder *b),
                              const char *precision, transcript *rows) {
    return check(&(ag_node_type){sizeof(ag_node_type), "faulty", declare_up, forward, .backward = backward},
                 0, precision, rows);
}

static void add_unequal(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "y", ag_silu(b, ag_add(b, x, ag_linear(b, "up", x))));
}

static void project_twice(ag_builder *b) {
    ag_output(b, "y", ag_linear(b, "up", ag_linear(b, "up", ag_input(b, "x"))));
}

static void stay_wide(ag_builder *b) {
    ag_output(b, "y", ag_linear(b, "up", ag_input(b, "x")));
}

static void a_wrong_shape_names_the_kernel_the_op_and_the_shapes(void **state) {
    (void)state;
    assert_fails(check_faulty(add_unequal, NULL, "fp32", NULL), AG_ERR_INVALID, "faulty_forward",
                 "add([1,36,1,38], [1,50,1,38])");
    assert_fails(check_faulty(project_twice, NULL, "fp32", NULL), AG_ERR_INVALID, "faulty_forward",
                 "linear up([1,50,1,36], [1,50,1,38])");
    assert_fails(check_faulty(stay_wide, NULL, "fp32", NULL), AG_ERR_INVALID, "faulty_forward",
                 "output \"y\"", "linear of [1,50,1,38]", "must be [1,36,1,38]");
}

static void misspell_a_weight(ag_builder *b) {
    ag_output(b, "y", ag_linear(b, "upp", ag_input(b, "x")));
}

static void an_unknown_weight_names_the_kernel_the_op_and_the_shapes(void **state) {
    (void)state;
    assert_fails(check_faulty(misspell_a_weight, NULL, "fp32", NULL), AG_ERR_INVALID, "faulty_forward",
                 "ag_linear([1,36,1,38])", "\"upp.weight\"", "up.weight [50,36]");
}

static void narrow_again(ag_builder *b) {
    ag_output(b, "y", ag_slice(b, ag_linear(b, "up", ag_input(b, "x")), 1, 0, 36));
}

static void forget_the_weight(ag_builder *b) {
    ag_output(b, "dx", ag_input(b, "dy"));
}

static void transpose_the_weight(ag_builder *b) {
    forget_the_weight(b);
    ag_output(b, "up.weight", ag_transpose(b, ag_param(b, "up.weight"), 1, 3));
}

static void a_written_pass_must_give_each_gradient_in_its_shape(void **state) {
    (void)state;
    assert_fails(check_faulty(narrow_again, forget_the_weight, "fp32", NULL), AG_ERR_INVALID,
                 "faulty_backward", "no output \"up.weight\"");
    assert_fails(check_faulty(narrow_again, transpose_the_weight, "fp32", NULL), AG_ERR_INVALID,
                 "faulty_backward", "transpose of [1,36,1,50]", "must be [1,50,1,36]");
}

static void exponentiate(ag_builder *b) {
    ag_output(b, "y", ag_exp(b, ag_scale(b, ag_input(b, "x"), 0.25)));
}

/* The outer product of each token with itself is laid out along one axis that is too long. */
static void stretch(ag_builder *b) {
    ag_val x = ag_input(b, "x"), outer = ag_mul(b, x, ag_transpose(b, x, 1, 2));
    size_t dim = ag_dim(b, x, 1), n_tokens = ag_dim(b, x, 3);
    ag_val flat = ag_sigmoid(b, ag_reshape(b, outer, 1, 1, 1, dim * dim * n_tokens));
    ag_output(b, "y", ag_scale(b, ag_sum(b, ag_reshape(b, flat, 1, dim, dim, n_tokens), 2), 0.1));
}

static void a_broken_ane_rule_names_the_kernel_the_op_and_the_shapes(void **state) {
    (void)state;
    transcript rows = {""};
    assert_ok(check_faulty(exponentiate, NULL, "fp32", NULL)); /* the host runs an op that has no ANE form */
    assert_fails(check_faulty(stretch, NULL, "fp32", &rows), AG_ERR_UNSUPPORTED, "faulty_forward", "reshape",
                 "[1,1,1,165888]", "[max-extent]");
    assert_non_null(strstr(rows.text, "finite differences/dx;"));
    assert_non_null(strstr(rows.text, "time/faulty_forward;")); /* the CPU still runs it */
}

static void training_in_fp16_gives_the_same_refusal(void **state) {
    (void)state;
    ag_registry *registry;
    assert_ok(ag_registry_create(&registry));
    assert_ok(ag_registry_add(registry, &(ag_node_type){sizeof(ag_node_type), "faulty", .forward = stretch}));
    test_model self = open_model(CONFIG_WITH("\"layers\": [\"faulty\"]"),
                                 (setting){.device.precision = "fp16", .model.registry = registry});
    assert_fails(ag_trainer_step(self.trainer, BATCH, TOKENS, TOKENS + 1, NULL), AG_ERR_UNSUPPORTED,
                 "faulty_forward", "reshape", "[1,1,1,165888]", "[max-extent]");
    close_model(&self);
    ag_registry_destroy(registry);
}

static void peek_ahead(ag_builder *b) {
    ag_output(b, "y", ag_softmax(b, ag_input(b, "x"), 3));
}

static void a_node_that_sees_later_tokens_is_found(void **state) {
    (void)state;
    assert_fails(check_faulty(peek_ahead, NULL, "fp32", NULL), AG_ERR_INVALID, "tokens are mixed");
}

/* Exact in fp32, and all rounding in fp16. */
static void cancel(ag_builder *b) {
    ag_val far = ag_scalar(b, 2048);
    ag_output(b, "y", ag_sub(b, ag_add(b, ag_input(b, "x"), far), far));
}

static void a_device_that_disagrees_is_found(void **state) {
    (void)state;
    transcript rows = {""};
    assert_int_not_equal(check_faulty(cancel, NULL, "fp16", &rows), AG_OK);
    assert_non_null(strstr(rows.text, "device against CPU/dx FAILS;"));
}

static void take_a_root(ag_builder *b) {
    ag_output(b, "y", ag_pow(b, ag_input(b, "x"), 0.5));
}

static void a_result_that_is_not_finite_is_found(void **state) {
    (void)state;
    assert_fails(check_faulty(take_a_root, NULL, "fp32", NULL), AG_ERR_INVALID, "faulty", "not finite",
                 "; pow([1,36,1,38]) is the first");
}

/* relu by way of a square root. In fp16 a small x squares to 0, where the root has no finite slope. */
static void relu_by_a_root(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "y", ag_scale(b, ag_add(b, x, ag_pow(b, ag_mul(b, x, x), 0.5)), 0.5));
}

static void a_node_that_fails_only_in_fp16_is_found_and_its_op_named(void **state) {
    (void)state;
    ag_device       *device  = open_device((ag_device_options){0});
    ag_node_type     type    = {sizeof type, "rooted", .forward = relu_by_a_root};
    ag_check_options options = {sizeof options, .seconds = 1e-9};
    assert_fails(ag_node_check(device, &type, &options), AG_ERR_DEVICE, "fp16",
                 "the gradient of pow([1,128,1,128])");
    options.skip_fp16 = 1;
    assert_ok(ag_node_check(device, &type, &options));
    ag_device_destroy(device);
}

/* Far from 0 and with a small spread, so that fp32 and finite differences cope, and fp16 does not. */
static void cancel_gently(ag_builder *b) {
    ag_val far = ag_scalar(b, 2048);
    ag_output(b, "y", ag_tanh(b, ag_sub(b, ag_add(b, ag_input(b, "x"), far), far)));
}

static void the_op_that_loses_precision_is_named(void **state) {
    (void)state;
    assert_fails(check_faulty(cancel_gently, NULL, "fp32", NULL), AG_ERR_DEVICE,
                 "sub([1,36,1,38]) loses the most");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sound_nodes_pass_in_every_precision),
        cmocka_unit_test(the_report_covers_each_parameter_and_kernel),
        cmocka_unit_test(a_gradient_that_is_three_percent_off_is_named),
        cmocka_unit_test(a_wrong_shape_names_the_kernel_the_op_and_the_shapes),
        cmocka_unit_test(an_unknown_weight_names_the_kernel_the_op_and_the_shapes),
        cmocka_unit_test(a_written_pass_must_give_each_gradient_in_its_shape),
        cmocka_unit_test(a_broken_ane_rule_names_the_kernel_the_op_and_the_shapes),
        cmocka_unit_test(training_in_fp16_gives_the_same_refusal),
        cmocka_unit_test(a_node_that_sees_later_tokens_is_found),
        cmocka_unit_test(a_device_that_disagrees_is_found),
        cmocka_unit_test(a_result_that_is_not_finite_is_found),
        cmocka_unit_test(a_node_that_fails_only_in_fp16_is_found_and_its_op_named),
        cmocka_unit_test(the_op_that_loses_precision_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
