/* A model whose weights are in blocks computes what a dense model of the same values does. */
#include <anegrad/graph.h>
#include <anegrad/kernel.h>

#include "base/random.h"
#include "mil/rewrite.h"
#include "model/quantize.h"
#include "model/weights.h"
#include "support/small_model.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQ = 19 };

#define EMBEDDING "model.embed_tokens.weight"
#define QUERY "model.layers.1.self_attn.q_proj"

/* Decoding rounds the input of a quantized layer to 8 bits, which is an error of 0.5% each time. */
#define ROUNDED 0.03

/* Rows of 256 take every format, those of 96 the 32-value ones, and those of 35 none. */
static const char CONFIG[] =
    "{\"model_type\":\"qwen3\",\"hidden_size\":256,\"intermediate_size\":35,\"num_attention_heads\":3,"
    "\"num_key_value_heads\":1,\"head_dim\":32,\"num_hidden_layers\":2,\"vocab_size\":37,"
    "\"initializer_range\":0.05,\"tie_word_embeddings\":true}";

static small_model open_model(const small_setup *setup, ag_model_options options) {
    ag_device_options wanted = {sizeof wanted,      "cpu",
                                setup->precision,   .threads = ag__max(setup->threads, 1),
                                .dw = setup->dw,    .weights = setup->weights,
                                .norm = setup->norm};
    small_model       m      = {0};
    options.size             = sizeof options;
    assert_ok(ag_device_create(&wanted, &m.device));
    /* int8 is other values than the blocks', and has tests of its own. */
    m.device->traits.int8_inputs = false;
    m.device->traits.rewrites &= ~(unsigned)AG__INT8_REWRITES;
    assert_ok(ag_model_create_from_json(m.device, CONFIG, &options, &m.model));
    return m;
}

/* Random bits, with scales that make the values about 0.05. At an odd address, as a file may have them. */
static char *give_blocks(ag__param *param, ag__block_format format, bool is_misaligned) {
    static const float scales[AG__N_BLOCK_FORMATS]  = {0,     6e-4f, 0.01f, 0.01f, 5e-3f,
                                                       5e-3f, 2e-4f, 1e-4f, 4e-5f, 6e-4f};
    static const float offsets[AG__N_BLOCK_FORMATS] = {[AG__Q4_1]    = -7.5f,
                                                       [AG__Q5_1]    = -15.5f,
                                                       [AG__Q4_K]    = 7.5f,
                                                       [AG__Q5_K]    = 15.5f,
                                                       [AG__AFFINE8] = -127.5f};
    uint64_t           seed       = ag__hash_bytes(format, param->name, strlen(param->name));
    size_t             size_bytes = ag__stored_bytes(format, AG__F32, ag__param_size(param));
    char              *memory = ag__pages_alloc(size_bytes + 1), *blocks = memory + is_misaligned;
    for (size_t i = 0; i < size_bytes; i++)
        blocks[i] = (char)ag__random(&seed);
    for (char *block = blocks; block < blocks + size_bytes; block += ag__block_bytes(format)) {
        float scale = scales[format] * (float)(0.5 + ag__random_uniform(&seed));
        ag__dtype_set(block + (format == AG__Q6_K ? offsetof(ag__q6_k, scale) : 0), AG__F16, 0, scale);
        if (offsets[format] != 0) ag__dtype_set(block, AG__F16, 1, scale * offsets[format]);
    }
    param->data   = blocks;
    param->format = format;
    return memory;
}

/* Makes `dense` a copy of `model`. Neither has a zero factor in its adapter. */
static void copy_values(const small_model *model, const small_model *dense) {
    for (size_t i = 0; i < model->model->graph->params.count; i++) {
        const ag__param *param  = &model->model->graph->params.items[i];
        float           *values = small_model_values(model, param->name);
        uint64_t         seed   = i;
        for (size_t j = 0; param->is_adapter && j < ag__param_size(param); j++)
            values[j] = (float)(0.03 * ag__random_normal(&seed));
        if (param->is_adapter)
            assert_ok(ag_model_write_param(model->model, param->name, values, ag__param_size(param)));
        assert_ok(ag_model_write_param(dense->model, param->name, values, ag__param_size(param)));
        free(values);
    }
}

static void expect_same_logits(const small_model *actual, const small_model *expected, double tolerance) {
    ag_decoder  *decoders[2];
    const float *logits[2];
    for (size_t i = 0; i < 2; i++) {
        assert_ok(ag_decoder_create((i ? expected : actual)->model, SEQ, &decoders[i]));
        assert_ok(ag_decoder_feed(decoders[i], small_tokens(), SEQ, &logits[i]));
    }
    double error = relative_error(logits[0], logits[1], SMALL_VOCAB);
    if (!(error <= tolerance)) FAIL("the logits are off by %g", error);
    ag_decoder_destroy(decoders[0]);
    ag_decoder_destroy(decoders[1]);
}

static void expect_same_step(small_model *actual, small_model *expected, bool recompute) {
    small_model_train(actual, (ag_trainer_options){.seq = SEQ, .recompute = recompute});
    small_model_train(expected, (ag_trainer_options){.seq = SEQ});
    double loss = small_model_step(actual, 0, 1).loss;
    assert_true(fabs(loss / small_model_step(expected, 0, 1).loss - 1) < 0.005);
    expect_same_gradients(actual, expected, actual->model->device->traits.precision == AG__F32 ? 1e-4 : 0.03);
}

static void every_format_runs_and_trains_an_adapter(void **state) {
    (void)state;
    ag_model_options options = {.lora_rank = 3, .lora_targets = "all-linear,embed_tokens"};
    for (size_t turn = 0; turn < 2 * (size_t)(AG__N_BLOCK_FORMATS - 1); turn++) {
        ag__block_format   format = (ag__block_format)(1 + turn / 2);
        const small_setup *setup  = &SMALL_SETUPS[turn % 2 ? 1 + turn / 2 % 5 : 0];
        small_model        m = open_model(setup, options), dense = open_model(SMALL_SETUPS, options);
        ag__graph         *graph = m.model->graph;
        for (ag__param *p = graph->params.items; p < graph->params.items + graph->params.count; p++)
            if (p->is_matrix && !p->is_adapter && p->cols % ag__block_values(format) == 0)
                give_blocks(p, format, false);
        copy_values(&m, &dense);
        expect_same_logits(&m, &dense, ROUNDED);
        expect_same_step(&m, &dense, turn % 3 == 0);
        assert_int_equal(ag__graph_param(graph, EMBEDDING)->format, format);
        for (size_t i = 0; i < graph->params.count; i++) /* the device keeps no dense copy */
            assert_true(!graph->params.items[i].format || !m.model->runtime->params[i].weights);
        small_model_close(&m);
        small_model_close(&dense);
    }
}

static void misaligned_blocks_are_copied(void **state) {
    (void)state;
    small_model m     = open_model(SMALL_SETUPS, (ag_model_options){0}),
                dense = open_model(SMALL_SETUPS, (ag_model_options){0});
    ag__param *param  = ag__graph_param(m.model->graph, EMBEDDING);
    char      *memory = give_blocks(param, AG__Q5_K, true);
    copy_values(&m, &dense);
    const char *path = scratch_file("blocks", memory, ag__param_final_bytes(param) + 1);
    ag__mapping file;
    assert_ok(ag__file_map(path, &file));
    param->data      = (void *)(file.data + 1);
    param->is_mapped = true;
    expect_same_logits(&m, &dense, ROUNDED);
    assert_true(param->format == AG__Q5_K && !param->is_mapped);
    ag__file_unmap(&file);
    ag__pages_free(memory);
    small_model_close(&m);
    small_model_close(&dense);
}

/* ---- A node that reads a weight with ops of its own ---- */

static void declare_gate(ag_builder *b) {
    ag_declare_linear(b, "gate", 256, 256, 0);
}

static void gate(ag_builder *b) {
    ag_val x = ag_input(b, "x"), sums = ag_sum(b, ag_param(b, "gate.weight"), 3);
    ag_output(b, "y", ag_mul(b, ag_linear(b, "gate", x), sums));
}

static void a_custom_node_gets_the_values(void **state) {
    (void)state;
    ag_registry *registry;
    ag_graph    *graph;
    assert_ok(ag_registry_create(&registry));
    assert_ok(ag_registry_add(
        registry, &(ag_node_type){sizeof(ag_node_type), "gate", .declare = declare_gate, .forward = gate}));
    assert_ok(ag_graph_create(&graph));
    assert_ok(ag_graph_add(graph, 0, "attention"));
    assert_ok(ag_graph_add(graph, 0, "gate"));
    for (size_t i = 0; i < AG__COUNT(SMALL_SETUPS); i++) {
        ag_model_options options = {.registry = registry, .graph = graph, .lora_rank = 2};
        small_model      dense   = open_model(SMALL_SETUPS, options);
        options.quantize         = "q4_0";
        small_model m            = open_model(&SMALL_SETUPS[i], options);
        copy_values(&m, &dense);
        expect_same_logits(&m, &dense, ROUNDED);
        expect_same_step(&m, &dense, false);
        assert_int_equal(ag__graph_param(m.model->graph, "model.layers.0.gate.weight")->format, AG__Q4_0);
        small_model_close(&m);
        small_model_close(&dense);
    }
    ag_graph_destroy(graph);
    ag_registry_destroy(registry);
}

/* ---- Quantizing on loading ---- */

static ag_device *device;
static char       notices[1024]; /* the latest */

static void keep_notice(void *user, const char *message) {
    (void)user;
    snprintf(notices, sizeof notices, "%s", message);
}

static int open_device(void **state) {
    (void)state;
    const ag_device_options options = {sizeof options, "cpu", "fp32", .threads = 3, .log = keep_notice};
    return ag_device_create(&options, &device) != AG_OK;
}

static int close_device(void **state) {
    (void)state;
    ag_device_destroy(device);
    return 0;
}

static ag_model *load(const char *folder, ag_model_options options) {
    ag_model *model;
    options.size = sizeof options;
    assert_ok(ag_model_load(device, folder, &options, &model));
    return model;
}

static const char *saved_folder(void) {
    small_model m = open_model(SMALL_SETUPS, (ag_model_options){0});
    assert_ok(ag_model_save(m.model, scratch_path("dense")));
    small_model_close(&m);
    return scratch_path("dense");
}

static void loading_marks_and_preparing_converts(void **state) {
    (void)state;
    small_model m = {.model = load(saved_folder(), (ag_model_options){.quantize = "q4_0", .lora_rank = 2})};
    ag__graph  *graph = m.model->graph;
    assert_non_null(strstr(notices, "2 matrices are not quantized"));
    assert_non_null(strstr(notices, "down_proj.weight has 35"));

    float      *before   = small_model_values(&m, QUERY ".weight");
    ag_estimate estimate = AG_INIT(ag_estimate), again = estimate;
    assert_ok(ag_trainer_estimate(m.model, NULL, &estimate));
    assert_true(ag__graph_param(graph, QUERY ".weight")->is_mapped);
    assert_ok(ag__model_prepare(m.model));
    assert_ok(ag_trainer_estimate(m.model, NULL, &again));
    assert_int_equal(estimate.memory_bytes, again.memory_bytes);
    float *after = small_model_values(&m, QUERY ".weight");
    assert_memory_equal(before, after, sizeof(float) * 96 * 256);

    assert_int_equal(ag__graph_param(graph, QUERY ".weight")->format, AG__Q4_0);
    assert_int_equal(ag__graph_param(graph, EMBEDDING)->format, AG__Q8_0);
    assert_int_equal(ag__graph_param(graph, QUERY ".lora_A.weight")->format, AG__DENSE);
    assert_int_equal(ag__graph_param(graph, "model.layers.0.mlp.down_proj.weight")->format, AG__DENSE);

    small_model dense = {.model = load(scratch_path("dense"), (ag_model_options){.lora_rank = 2})};
    ag_estimate full  = AG_INIT(ag_estimate);
    assert_ok(ag_trainer_estimate(dense.model, NULL, &full));
    size_t saving =
        (full.memory_bytes - full.activation_bytes) - (again.memory_bytes - again.activation_bytes);
    assert_int_equal(saving,
                     2 * 256 * (2 * 96 + 2 * 32 + 2 * 35) * (128 - 18) / 32 + 37 * 256 * (128 - 34) / 32);
    float *exact = small_model_values(&dense, QUERY ".weight");
    double error = relative_error(after, exact, (size_t)96 * 256);
    assert_true(error > 0.05 && error < 0.12); /* 4 bits of a normal distribution */
    free(before);
    free(after);
    free(exact);
    small_model_close(&m);
    small_model_close(&dense);
}

static void trained_matrices_are_dense(void **state) {
    (void)state;
    ag_model_options options = {.train_only = "layers.1"};
    small_model      dense   = {.model = load(saved_folder(), options)};
    options.quantize         = "q8_0";
    small_model m            = {.model = load(scratch_path("dense"), options)};
    small_model_train(&m, (ag_trainer_options){0});
    assert_non_null(strstr(notices, "6 matrices are trained, so --quantize leaves them"));
    float *ours   = small_model_values(&m, QUERY ".weight"),
          *stored = small_model_values(&dense, QUERY ".weight");
    assert_memory_equal(ours, stored, sizeof(float) * 96 * 256);
    assert_int_equal(ag__graph_param(m.model->graph, EMBEDDING)->format, AG__Q8_0);
    free(ours);
    free(stored);

    /* What is in blocks by now starts from the values that they hold, though a plan has read the blocks. */
    ag_trainer_destroy(m.trainer);
    m.trainer = NULL;
    copy_values(&m, &dense);
    expect_same_logits(&m, &dense, ROUNDED);
    assert_ok(ag_model_train_only(m.model, "model"));
    assert_ok(ag_model_train_only(dense.model, "model"));
    small_model_train(&m, (ag_trainer_options){0});
    assert_non_null(strstr(notices, "7 quantized matrices are trained, so they are dequantized"));
    expect_same_logits(&m, &dense, 0);
    expect_same_step(&m, &dense, false);
    small_model_close(&m);
    small_model_close(&dense);
}

static void bad_values_and_names_are_refused(void **state) {
    (void)state;
    static const float bad[] = {NAN, 1e7f};
    ag_model          *model;
    ag_model_options   options = {sizeof options, .quantize = "q4_k"};
    assert_fails(ag_model_load(device, saved_folder(), &options, &model), AG_ERR_INVALID, "q4_k",
                 "q8_0, q4_0");
    for (size_t i = 0; i < AG__COUNT(bad); i++) {
        small_model m       = open_model(SMALL_SETUPS, (ag_model_options){0});
        float      *values  = small_model_values(&m, QUERY ".weight");
        values[5 * 256 + 7] = bad[i];
        assert_ok(ag_model_write_param(m.model, QUERY ".weight", values, (size_t)96 * 256));
        assert_ok(ag_model_save(m.model, scratch_path("bad")));
        model = load(scratch_path("bad"), (ag_model_options){.quantize = "q4_0"});
        for (size_t attempt = 0; attempt < 2; attempt++)
            assert_fails(ag__model_prepare(model), i ? AG_ERR_UNSUPPORTED : AG_ERR_FILE, QUERY,
                         i ? "too large for q4_0" : "a NaN in row 5");
        free(values);
        ag_model_destroy(model);
        small_model_close(&m);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_runs_and_trains_an_adapter),
        cmocka_unit_test(misaligned_blocks_are_copied),
        cmocka_unit_test(a_custom_node_gets_the_values),
        cmocka_unit_test(loading_marks_and_preparing_converts),
        cmocka_unit_test(trained_matrices_are_dense),
        cmocka_unit_test(bad_values_and_names_are_refused),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
