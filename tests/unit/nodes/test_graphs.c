/* Naming nodes in a config or in C, and what becomes of them in a saved folder. */
#include "fixture.h"

#include "base/json.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>

static ag_status try_config(const char *config, const ag_graph *graph) {
    ag_device       *device   = open_device((ag_device_options){0});
    ag_registry     *registry = register_samples();
    ag_model_options options  = {.size = sizeof options, .registry = registry, .graph = graph};
    ag_model        *model;
    ag_status        status = ag_model_create_from_json(device, config, &options, &model);
    ag_model_destroy(model);
    ag_registry_destroy(registry);
    ag_device_destroy(device);
    return status;
}

static void assert_saved_type(const ag_model *model, const char *model_type, const char *architecture) {
    cJSON *config;
    assert_ok(ag_model_save(model, scratch_path("saved")));
    assert_ok(ag__json_read(scratch_path("saved/config.json"), 1 << 20, &config));
    assert_string_equal(cJSON_GetStringValue(ag__json_get(config, "model_type")), model_type);
    assert_string_equal(cJSON_GetStringValue(ag__json_get(config, "architectures")->child), architecture);
    cJSON_Delete(config);
}

static void a_layers_number_overrides_the_common_list(void **state) {
    (void)state;
    test_model self = open_model(
        CONFIG_WITH("\"layers\": [\"experts\"], \"1\": [\"attention\", \"derived\"]"), (setting){0});
    assert_int_equal(ag_model_param_size(self.model, "model.layers.0.experts.gain"), 36);
    assert_int_equal(ag_model_param_size(self.model, "model.layers.0.self_attn.q_proj.weight"), 0);
    assert_int_equal(ag_model_param_size(self.model, "model.layers.1.experts.gain"), 0);
    assert_int_equal(ag_model_param_size(self.model, "model.layers.1.gate.weight"), 36 * 36);
    close_model(&self);
}

static void parameters_start_as_declared(void **state) {
    (void)state;
    test_model self = open_model(CONFIG_AND("\"expert_scale\": 0.3, \"graph_nodes\": {\"1\": [\"experts\"]}"),
                                 (setting){0});
    float      scale, bias[2], weights[3600];
    assert_ok(ag_model_read_param(self.model, "model.layers.1.experts.scale", &scale, 1));
    assert_ok(ag_model_read_param(self.model, "model.layers.1.experts.router.bias", bias, 2));
    assert_ok(ag_model_read_param(self.model, "model.layers.1.experts.up.weight", weights, 3600));
    double squares = 0;
    for (size_t i = 0; i < 3600; i++)
        squares += weights[i] * weights[i];
    assert_true(scale == 0.3f && bias[0] == 0 && bias[1] == 0);
    assert_float_equal(squares / 3600, 0.2 * 0.2, 0.004);
    assert_int_equal(ag_model_param_size(self.model, "model.layers.0.mlp.up_proj.weight"), 36 * 50);
    close_model(&self);
}

static ag_graph *every_sample_in_c(void) {
    ag_graph *graph;
    assert_ok(ag_graph_create(&graph));
    assert_ok(ag_graph_add(graph, AG_EMBEDDING, "scaled_embedding"));
    assert_ok(ag_graph_add(graph, 0, "gated_heads"));
    assert_ok(ag_graph_add(graph, 0, "geglu"));
    assert_ok(ag_graph_add(graph, 1, "attention"));
    assert_ok(ag_graph_add(graph, 1, "experts"));
    assert_ok(ag_graph_add(graph, 1, "written"));
    assert_ok(ag_graph_add(graph, AG_HEAD, "capped_head"));
    return graph;
}

static void a_graph_built_in_c_trains_saves_and_loads_like_a_config(void **state) {
    (void)state;
    ag_graph  *graph = every_sample_in_c();
    test_model built = open_model(CONFIG_WITH("\"layers\": []"), (setting){.model.graph = graph});
    test_model named = open_model(EVERY_SAMPLE, (setting){0});
    ag_graph_destroy(graph);
    assert_true(take_steps(&built, 3) == take_steps(&named, 3));
    assert_saved_type(built.model, "anegrad", "AnegradForCausalLM");

    ag_registry     *registry = register_samples();
    ag_model_options options  = {.size = sizeof options, .registry = registry};
    ag_model        *loaded;
    assert_ok(ag_model_load(named.device, scratch_path("saved"), &options, &loaded));
    assert_true(weight_error(loaded, named.model) == 0);
    assert_true(decoding_error(loaded, named.model) < 1e-5);
    ag_model_destroy(loaded);
    ag_registry_destroy(registry);
    close_model(&built);
    close_model(&named);
}

static void loading_without_the_node_names_it(void **state) {
    (void)state;
    test_model self = open_model(CONFIG_WITH("\"1\": [\"attention\", \"geglu\"]"), (setting){0});
    ag_model  *loaded;
    assert_saved_type(self.model, "anegrad", "AnegradForCausalLM");
    assert_fails(ag_model_load(self.device, scratch_path("saved"), NULL, &loaded), AG_ERR_UNSUPPORTED,
                 "node type \"geglu\"", "not registered");
    close_model(&self);
}

static void only_the_stock_order_is_saved_as_a_stock_model(void **state) {
    (void)state;
    test_model stock =
        open_model(CONFIG_WITH("\"layers\": [\"attention\", \"ffn\"], \"head\": \"head\""), (setting){0});
    test_model swapped = open_model(CONFIG_WITH("\"0\": [\"ffn\", \"attention\"]"), (setting){0});
    test_model capped  = open_model(CONFIG_WITH("\"head\": \"capped_head\""), (setting){0});
    assert_saved_type(stock.model, "llama", "LlamaForCausalLM");
    assert_saved_type(swapped.model, "anegrad", "AnegradForCausalLM");
    assert_saved_type(capped.model, "anegrad", "AnegradForCausalLM");
    close_model(&stock);
    close_model(&swapped);
    close_model(&capped);
}

static void a_bad_list_is_refused_by_name(void **state) {
    (void)state;
    assert_fails(try_config(CONFIG_AND("\"graph_nodes\": [\"ffn\"]"), NULL), AG_ERR_FILE,
                 "must be an object");
    assert_fails(try_config(CONFIG_AND("\"graph_node\": {}"), NULL), AG_ERR_FILE,
                 "did you mean \"graph_nodes\"");
    assert_fails(try_config(CONFIG_WITH("\"2\": []"), NULL), AG_ERR_FILE, "graph_nodes", "\"2\"", "0 to 1");
    assert_fails(try_config(CONFIG_WITH("\"01\": []"), NULL), AG_ERR_FILE, "unknown key \"01\"");
    assert_fails(try_config(CONFIG_WITH("\"layer\": []"), NULL), AG_ERR_FILE, "unknown key \"layer\"");
    assert_fails(try_config(CONFIG_WITH("\"0\": \"ffn\""), NULL), AG_ERR_FILE, "must be a list");
    assert_fails(try_config(CONFIG_WITH("\"layers\": [\"ffn\", 3]"), NULL), AG_ERR_FILE, "must be a list");
    assert_fails(try_config(CONFIG_WITH("\"head\": [\"head\"]"), NULL), AG_ERR_FILE, "must name a node type");
    assert_fails(try_config(CONFIG_WITH("\"0\": [\"gelgu\"]"), NULL), AG_ERR_UNSUPPORTED, "\"gelgu\"");
}

static void another_activation_needs_every_ffn_replaced(void **state) {
    (void)state;
    assert_ok(
        try_config(CONFIG_AND("\"hidden_act\": \"mish\", \"graph_nodes\": {\"layers\": [\"geglu\"]}"), NULL));
    assert_fails(
        try_config(CONFIG_AND("\"hidden_act\": \"mish\", \"graph_nodes\": {\"0\": [\"geglu\"]}"), NULL),
        AG_ERR_UNSUPPORTED, "activation \"mish\"");
}

static void a_graph_has_no_gaps_and_one_of_each_end(void **state) {
    (void)state;
    ag_graph *graph;
    assert_ok(ag_graph_create(&graph));
    assert_fails(try_config(CONFIG_WITH(""), graph), AG_ERR_INVALID, "no layer");
    assert_fails(ag_graph_add(graph, 1, "ffn"), AG_ERR_INVALID, "layer 1", "next new layer is 0");
    assert_fails(ag_graph_add(graph, -3, "ffn"), AG_ERR_INVALID, "layer -3");
    assert_ok(ag_graph_add(graph, AG_HEAD, "head"));
    assert_fails(ag_graph_add(graph, AG_HEAD, "capped_head"), AG_ERR_INVALID, "already has its head");
    for (int layer = 0; layer < 3; layer++)
        assert_ok(ag_graph_add(graph, layer, "derived"));
    test_model self = open_model(CONFIG_WITH(""), (setting){.model.graph = graph});
    assert_int_equal(ag_model_param_size(self.model, "model.layers.2.gain"), 36);
    close_model(&self);
    ag_graph_destroy(graph);
}

static void registries_are_separate_and_refuse_bad_types(void **state) {
    (void)state;
    ag_registry *full = register_samples(), *empty;
    assert_ok(ag_registry_create(&empty));
    assert_string_equal(ag_registry_type(full, 4)->forward_kernel, "geglu_forward");
    assert_null(ag_registry_type(empty, 4));
    assert_fails(ag_registry_add(full, &geglu_node), AG_ERR_INVALID, "already", "geglu");
    ag_node_type type = geglu_node;
    type.name         = "ge\"glu";
    assert_fails(ag_registry_add(empty, &type), AG_ERR_INVALID, "cannot name a node type");
    ag_registry_destroy(full);
    ag_registry_destroy(empty);
}

static void list_task(void *user, const ag_task *task) {
    char *text = user;
    if (strcmp(task->node, "geglu") == 0 && task->flops > 0)
        snprintf(text + strlen(text), 256 - strlen(text), "%s %s %.0f;", task->kernel, task->lane,
                 task->flops / (2 * N_TOKENS * 36 * 50));
}

static void a_custom_node_gets_fused_kernels_and_dw_on_the_host(void **state) {
    (void)state;
    test_model self =
        open_model(CONFIG_WITH("\"0\": [], \"1\": [\"geglu\"]"), (setting){.device.dw = "cblas"});
    ag_trainer_options options   = {.size = sizeof options, .seq = SEQ, .batch = BATCH};
    char               text[256] = "";
    assert_ok(ag_trainer_plan(self.model, &options, list_task, text));
    assert_string_equal(text, "geglu_forward device 3;geglu_backward device 3;dW_2 host 3;");
    close_model(&self);
}

static void count_ports(void *user, const ag_task *task) {
    if (strcmp(task->lane, "device") == 0) *(size_t *)user += task->n_inputs + task->n_outputs;
}

static void primitive_ops_save_no_more_activations_than_the_built_in_node(void **state) {
    (void)state;
    test_model ffn = open_model(CONFIG_WITH("\"layers\": [\"ffn\"]"), (setting){.device.precision = "fp16"});
    test_model geglu =
        open_model(CONFIG_WITH("\"layers\": [\"geglu\"]"), (setting){.device.precision = "fp16"});
    size_t expected = 0, actual = 0;
    assert_ok(ag_trainer_plan(ffn.model, NULL, count_ports, &expected));
    assert_ok(ag_trainer_plan(geglu.model, NULL, count_ports, &actual));
    assert_true(expected > 0);
    assert_int_equal(actual, expected);
    close_model(&ffn);
    close_model(&geglu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_layers_number_overrides_the_common_list),
        cmocka_unit_test(parameters_start_as_declared),
        cmocka_unit_test(a_graph_built_in_c_trains_saves_and_loads_like_a_config),
        cmocka_unit_test(loading_without_the_node_names_it),
        cmocka_unit_test(only_the_stock_order_is_saved_as_a_stock_model),
        cmocka_unit_test(a_bad_list_is_refused_by_name),
        cmocka_unit_test(another_activation_needs_every_ffn_replaced),
        cmocka_unit_test(a_graph_has_no_gaps_and_one_of_each_end),
        cmocka_unit_test(registries_are_separate_and_refuse_bad_types),
        cmocka_unit_test(a_custom_node_gets_fused_kernels_and_dw_on_the_host),
        cmocka_unit_test(primitive_ops_save_no_more_activations_than_the_built_in_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
