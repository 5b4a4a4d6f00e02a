/* Each allocation of a graph, a plan's listing and a check fails in turn. */
#include "samples.h"
#include "support/failing_malloc.h"

static const char CONFIG[] = "{\"model_type\": \"llama\", \"vocab_size\": 8, \"hidden_size\": 4,"
                             " \"intermediate_size\": 4, \"num_attention_heads\": 1}";

static ag_status open_cpu(ag_device **device) {
    ag_device_options options = {.size = sizeof options, .name = "cpu", .precision = "fp32", .threads = 1};
    return ag_device_create(&options, device);
}

static void count_task(void *user, const ag_task *task) {
    *(size_t *)user = task->index + 1;
}

static ag_status build_list_and_save(void *user) {
    ag_device   *device   = NULL;
    ag_registry *registry = NULL;
    ag_graph    *graph    = NULL;
    ag_model    *model    = NULL;
    size_t       n_tasks  = 0;
    ag_status    status   = open_cpu(&device);
    if (status == AG_OK) status = ag_registry_create(&registry);
    if (status == AG_OK) status = ag_registry_add(registry, &written_node);
    if (status == AG_OK) status = ag_graph_create(&graph);
    if (status == AG_OK) status = ag_graph_add(graph, 0, "written");
    if (status == AG_OK) status = ag_graph_add(graph, 0, "ffn");
    if (status == AG_OK) status = ag_graph_add(graph, AG_HEAD, "head");
    ag_model_options options = {.size = sizeof options, .registry = registry, .graph = graph};
    if (status == AG_OK) status = ag_model_create_from_json(device, CONFIG, &options, &model);
    if (status == AG_OK) status = ag_trainer_plan(model, NULL, count_task, &n_tasks);
    assert_int_equal(n_tasks > 0, status == AG_OK);
    if (status == AG_OK) status = ag_model_save(model, user);
    ag_model_destroy(model);
    ag_graph_destroy(graph);
    ag_registry_destroy(registry);
    ag_device_destroy(device);
    return status;
}

static void a_graph_survives(void **state) {
    (void)state;
    fail_each_allocation(build_list_and_save, (void *)scratch_path("model"));
}

static void double_it(ag_builder *b) {
    ag_output(b, "y", ag_scale(b, ag_input(b, "x"), 2));
}

static ag_status check_a_node(void *user) {
    (void)user;
    ag_device       *device  = NULL;
    ag_check_options options = {sizeof options, CONFIG,          .batch = 1,
                                .seq = 2,       .seconds = 1e-9, .skip_fp16 = 1};
    ag_status        status  = open_cpu(&device);
    if (status == AG_OK)
        status = ag_node_check(device, &(ag_node_type){sizeof(ag_node_type), "twice", .forward = double_it},
                               &options);
    ag_device_destroy(device);
    return status;
}

static void a_check_survives(void **state) {
    (void)state;
    fail_each_allocation(check_a_node, NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_graph_survives),
                                       cmocka_unit_test(a_check_survives)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
