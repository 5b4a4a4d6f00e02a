/* The builder's newer calls, inside models: each passes the node check, and gives the numbers it should. */
#include "fixture.h"

#include "base/memory.h"

#include <anegrad/family.h>

#include <math.h>
#include <string.h>

static void declare(ag_builder *b) {
    size_t dim = ag_config_size(b, "hidden_size");
    ag_declare_linear(b, "in", dim, dim, 1);
    ag_declare_linear(b, "out", dim, dim, 0);
    ag_declare_layer_norm(b, "whole", dim);
    ag_declare_layer_norm(b, "each", dim / 3);
    ag_declare_vector(b, "gain", dim, 0.5);
}

static ag_val apply(ag_builder *b, const char *name, ag_val h, ag_val x) {
    static const double   ANGLES[] = {0.7, 0.01, 2};
    const ag_norm_options offset   = {sizeof offset, .gain_offset = 1,
                                      .gain = ag_sigmoid(b, ag_param(b, "gain"))};
    const ag_rope_options partial  = {sizeof partial, .head_dim = 12, .rotary_dim = 6, .frequencies = ANGLES,
                                      .scale = 1.5};
    const ag_rope_options base     = {sizeof base, .theta = 50};
    if (strcmp(name, "abs") == 0) return ag_abs(b, h);
    if (strcmp(name, "maximum") == 0) return ag_maximum(b, h, ag_minimum(b, x, ag_param(b, "gain")));
    if (strcmp(name, "clamp") == 0) return ag_clamp(b, ag_clamp(b, h, -0.5, INFINITY), -INFINITY, 1);
    if (strcmp(name, "select") == 0) return ag_select(b, h, h, ag_scale(b, h, 0.1));
    if (strcmp(name, "log") == 0) return ag_log(b, ag_add(b, ag_exp(b, h), ag_scalar(b, 1)));
    if (strcmp(name, "mean") == 0) return ag_mul(b, h, ag_mean(b, ag_mul(b, x, x), 1));
    if (strcmp(name, "layer_norm") == 0)
        return ag_layer_norm(b, "each", ag_layer_norm(b, "whole", h, 1e-5), 1e-5);
    if (strcmp(name, "norm") == 0) return ag_norm(b, NULL, ag_norm(b, NULL, h, &offset), NULL);
    if (strcmp(name, "rope") == 0) return ag_rope_with(b, ag_rope_with(b, ag_rope(b, h), &partial), &base);
    return ag_activation(b, name, h);
}

static void forward(ag_builder *b) {
    ag_val x = ag_input(b, "x");
    ag_output(b, "y", ag_linear(b, "out", apply(b, ag_builder_user(b), ag_linear(b, "in", x), x)));
}

static void end_in_a_layer_norm(ag_builder *b) {
    ag_val y = ag_linear(b, "out", ag_gelu(b, ag_linear(b, "in", ag_input(b, "x"))));
    ag_output(b, "y", ag_scale(b, ag_layer_norm(b, "whole", y, 1e-5), 0.5));
}

/* The check compares with finite differences, decodes, and runs the ANE's form in fp16. */
static void each_op_passes_the_node_check(void **state) {
    (void)state;
    static const char *const NAMES[] = {"relu", "abs",      "maximum", "clamp",      "select", "log",
                                        "gelu", "gelu_new", "mean",    "layer_norm", "norm",   "rope"};
    ag_device               *device  = open_device((ag_device_options){.precision = "bf16"});
    ag_check_options         options = {sizeof options, CONFIG_WITH(""), 0, BATCH, SEQ, .seconds = 1e-9};
    for (size_t i = 0; i < AG__COUNT(NAMES); i++) {
        ag_node_type type = {sizeof type, NAMES[i], declare, forward, .user = (void *)NAMES[i]};
        assert_ok(ag_node_check(device, &type, &options));
    }
    ag_node_type normed = {sizeof normed, "normed", declare, .forward = end_in_a_layer_norm};
    assert_ok(ag_node_check(device, &normed, &options));
    ag_device_destroy(device);
}

/* An op on the host cuts the node's kernels, and must do so under every choice of plan. */
static void host_ops_train_in_every_fp16_plan(void **state) {
    (void)state;
    ag_registry *registry;
    assert_ok(ag_registry_create(&registry));
    assert_ok(ag_registry_add(registry,
                              &(ag_node_type){sizeof(ag_node_type), "log", declare, forward, .user = "log"}));
    assert_ok(ag_registry_add(
        registry, &(ag_node_type){sizeof(ag_node_type), "normed", declare, .forward = end_in_a_layer_norm}));
    static const char CONFIG[] = CONFIG_WITH("\"0\": [\"attention\", \"log\"], \"1\": [\"normed\"]");
    const setting     plans[]  = {
             {.device = {.precision = "fp16", .dw = "device", .norm = "fused"}},
             {.device = {.precision = "fp16", .weights = "baked"}, .recompute = 1},
             {.device = {.precision = "fp16"}, .model.train_only = "0.in.,1.whole.bias"},
    };
    for (size_t i = 0; i < AG__COUNT(plans); i++) {
        setting how        = plans[i];
        how.model.registry = registry;
        test_model exact   = open_model(CONFIG, (setting){.model = how.model}),
                   tested  = open_model(CONFIG, how);
        REQUIRE(fabs(take_steps(&tested, 1) / take_steps(&exact, 1) - 1) < 1e-3);
        REQUIRE(gradient_error(&tested, &exact) < 1e-2);
        close_model(&tested);
        close_model(&exact);
    }
    ag_registry_destroy(registry);
}

static void parameters_are_frozen_by_name(void **state) {
    (void)state;
    ag_device    *device = open_device((ag_device_options){0});
    ag_model     *model;
    ag_trainer   *trainer;
    ag_param_info info = AG_INIT(ag_param_info);
    assert_ok(ag_model_create_from_json(device, CONFIG_WITH(""), NULL, &model));
    assert_ok(ag_model_train_only(model, "mlp, model.norm"));
    assert_ok(ag_model_freeze(model, "layers.0."));
    assert_fails(ag_model_freeze(model, "weight"), AG_ERR_INVALID, "nothing to train");
    assert_fails(ag_model_train_only(model, "mlp,nothing"), AG_ERR_INVALID, "\"nothing\"");
    assert_fails(ag_model_train_only(model, ","), AG_ERR_INVALID, "empty");
    assert_ok(ag_model_param_info(model, "model.layers.0.mlp.up_proj.weight", &info));
    REQUIRE(!info.is_trainable && info.rank == 2 && info.rows == 50 && info.cols == 36 && !info.is_new);
    assert_ok(ag_model_param_info(model, "model.norm.weight", &info));
    REQUIRE(info.is_trainable && info.rank == 1 && info.rows == 36);

    float gradient[50 * 36];
    assert_ok(
        ag_trainer_create(model, &(ag_trainer_options){sizeof(ag_trainer_options), .seq = SEQ}, &trainer));
    assert_ok(ag_trainer_step(trainer, 1, TOKENS, TOKENS + 1, NULL));
    assert_ok(ag_trainer_read_gradient(trainer, "model.layers.1.mlp.up_proj.weight", gradient,
                                       AG__COUNT(gradient)));
    assert_int_not_equal(
        ag_trainer_read_gradient(trainer, "model.layers.0.mlp.up_proj.weight", gradient, AG__COUNT(gradient)),
        AG_OK);
    assert_fails(ag_model_freeze(model, "norm"), AG_ERR_INVALID, "has a trainer");
    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
}

/* ---- Gradients at corners ---- */

static void declare_points(ag_builder *b) {
    ag_declare_vector(b, "at", ag_config_size(b, "hidden_size"), 0);
}

/* Every element of the parameter is 0, and so on the op's corner. */
static void at_a_corner(ag_builder *b) {
    const char *name = ag_builder_user(b);
    ag_val      at = ag_param(b, "at"), zero = ag_scalar(b, 0);
    ag_val      value = strcmp(name, "relu") == 0      ? ag_relu(b, at)
                        : strcmp(name, "abs") == 0     ? ag_abs(b, at)
                        : strcmp(name, "maximum") == 0 ? ag_maximum(b, at, zero)
                        : strcmp(name, "minimum") == 0 ? ag_minimum(b, zero, at)
                        : strcmp(name, "clamp") == 0   ? ag_clamp(b, at, 0, 1)
                                                       : at;
    ag_output(b, "y", ag_mul(b, value, ag_input(b, "x")));
}

static float gradient_at_the_corner(const char *name) {
    ag_registry *registry;
    float        gradient[36];
    assert_ok(ag_registry_create(&registry));
    assert_ok(ag_registry_add(registry, &(ag_node_type){sizeof(ag_node_type), "corner", declare_points,
                                                        at_a_corner, .user = (void *)name}));
    test_model self = open_model(CONFIG_WITH("\"0\": [\"corner\"]"), (setting){.model.registry = registry});
    take_steps(&self, 1);
    assert_ok(ag_trainer_read_gradient(self.trainer, "model.layers.0.at", gradient, AG__COUNT(gradient)));
    close_model(&self);
    ag_registry_destroy(registry);
    return gradient[5];
}

static void slopes_at_corners_are_those_of_pytorch(void **state) {
    (void)state;
    float whole = gradient_at_the_corner("identity");
    REQUIRE(whole != 0 && gradient_at_the_corner("relu") == 0 && gradient_at_the_corner("abs") == 0);
    REQUIRE(fabsf(gradient_at_the_corner("clamp") / whole - 1) < 1e-5);
    REQUIRE(fabsf(gradient_at_the_corner("maximum") / whole - 0.5f) < 1e-5);
    REQUIRE(fabsf(gradient_at_the_corner("minimum") / whole - 0.5f) < 1e-5);
}

/* ---- The config, and families ---- */

static void read_the_config(ag_builder *b) {
    int64_t layer = ag_builder_layer(b);
    ++*(int *)ag_builder_user(b);
    assert_string_equal(ag_config_string(b, ag_config_item(b, "mine.kinds", (size_t)layer), ""),
                        layer ? "b" : "a");
    assert_string_equal(ag_config_string(b, "mine.kinds.2", "none"), "none");
    assert_int_equal(ag_config_length(b, "mine.kinds"), 2);
    assert_int_equal(ag_config_size(b, "a.dotted"), 7);
    REQUIRE(ag_config_has(b, "mine") && !ag_config_has(b, "mine.empty") && !ag_config_has(b, "mine.kinds.x"));
}

static void pass_through(ag_builder *b) {
    ag_output(b, "y", ag_input(b, "x"));
}

static void a_node_knows_its_layer_and_reads_lists(void **state) {
    (void)state;
    ag_registry *registry;
    int          n_calls = 0;
    assert_ok(ag_registry_create(&registry));
    assert_ok(ag_registry_add(registry, &(ag_node_type){sizeof(ag_node_type), "reader", read_the_config,
                                                        pass_through, .user = &n_calls}));
    test_model self =
        open_model(CONFIG_AND("\"mine\": {\"kinds\": [\"a\", \"b\"], \"empty\": null}, \"a.dotted\": 7,"
                              " \"graph_nodes\": {\"layers\": [\"reader\"]}"),
                   (setting){.model.registry = registry});
    assert_int_equal(n_calls, 2);
    assert_string_equal(ag_model_config_string(self.model, "mine.kinds.1"), "b");
    REQUIRE(ag_model_config_number(self.model, "head_dim", 0) == 18);
    REQUIRE(ag_model_config_number(self.model, "mine.kinds", -1) == -1);
    close_model(&self);
    ag_registry_destroy(registry);
}

static void skip_an_item(ag_builder *b) {
    ag_config_set_flag(b, "builtin.skip_rope.1", 1);
}

static void a_wrong_family_is_refused(void **state) {
    (void)state;
    ag_registry *registry;
    ag_model    *model;
    ag_device   *device = open_device((ag_device_options){0});
    ag_family    family = {sizeof family, "llama", .architecture = "Mine"};
    assert_ok(ag_registry_create(&registry));
    assert_fails(ag_registry_add_family(registry, &family), AG_ERR_INVALID, "already a family");
    family.model_type = "mine";
    family.keys       = "{\"a\": }";
    assert_fails(ag_registry_add_family(registry, &family), AG_ERR_INVALID, "`keys`", "1:7");
    family.keys         = NULL;
    family.renamed_keys = "{\"hidden_size\": 3}";
    assert_fails(ag_registry_add_family(registry, &family), AG_ERR_INVALID, "hidden_size", "string or null");
    family.renamed_keys = NULL;
    family.configure    = skip_an_item;
    assert_ok(ag_registry_add_family(registry, &family));
    assert_fails(
        ag_model_create_from_json(
            device,
            "{\"model_type\": \"mine\", \"vocab_size\": 9, \"hidden_size\": 8, \"intermediate_size\": 8,"
            " \"num_hidden_layers\": 2, \"num_attention_heads\": 2}",
            &(ag_model_options){sizeof(ag_model_options), .registry = registry}, &model),
        AG_ERR_FILE, "builtin.skip_rope.1", "next item");
    ag_registry_destroy(registry);
    ag_device_destroy(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_op_passes_the_node_check),
        cmocka_unit_test(host_ops_train_in_every_fp16_plan),
        cmocka_unit_test(parameters_are_frozen_by_name),
        cmocka_unit_test(slopes_at_corners_are_those_of_pytorch),
        cmocka_unit_test(a_node_knows_its_layer_and_reads_lists),
        cmocka_unit_test(a_wrong_family_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
