/* Random kernels: the fused CPU path and the re-parsed text against the reference, and the gradients that
 * lowering derives against finite differences. The model is an embedding, two random nodes that share
 * their parameters, and a tied head. */
#include "base/random.h"
#include "conformance/compare.h"
#include "conformance/random_kernel.h"
#include "graph/builder.h"
#include "inference/packing.h"
#include "ir/expand.h"
#include "ir/gradient.h"
#include "mil/emit.h"
#include "mil/import.h"

#include <stdio.h>
#include <stdlib.h>

enum { N_SEEDS = 200, VOCAB = 11, BATCH = 2, SEQ = 5, N_TOKENS = BATCH * SEQ, MAX_PARAMS = 32 };

static const float   FREQUENCIES[RANDOM_HEAD_DIM / 2] = {1, 0.25f};
static const int32_t TOKENS[N_TOKENS]                 = {3, 1, 4, 1, 5, 9, 2, 6, 10, 0};
static const int32_t TARGETS[N_TOKENS]                = {1, 4, 1, -1, 9, 2, 6, 10, 0, 7};

typedef struct model {
    char          name[32];
    uint64_t      seed;
    random_kernel kernels[2];
    cJSON        *settings;
    ag__graph    *graph;
} model;

static void forward(ag_builder *b) {
    ag_output(b, "y", random_kernel_build(b, ag_builder_user(b), ag_input(b, "x")));
}

static void draw_param(model *m, ag__param *param) {
    float *values = param->data = calloc(2 * ag__param_size(param), sizeof *values);
    REQUIRE(values);
    param->gradient = values + ag__param_size(param);
    for (size_t i = 0; i < ag__param_size(param); i++)
        values[i] = (float)(param->is_matrix ? ag__random_normal(&m->seed) / sqrt(1 + (double)param->cols)
                                             : 0.3 + ag__random_uniform(&m->seed));
}

static void model_create(model *m, uint64_t seed) {
    static const ag__rope_row   ROWS[]  = {{1, .scale = 1}, {0.25f, .scale = 1}};
    static const ag__rope_table ROPE    = {ROWS, AG__COUNT(ROWS), RANDOM_HEAD_DIM, 16};
    static const ag__node_spec  NODES[] = {{"embedding", "", .layer = AG_EMBEDDING},
                                           {"first", "", 0, &ROPE},
                                           {"second", "", 0, &ROPE},
                                           {"head", "", .layer = AG_HEAD}};
    *m = (model){.seed = seed, .kernels = {{2 * seed, seed % 3 == 0}, {2 * seed + 1, seed % 3 == 0}}};
    snprintf(m->name, sizeof m->name, "seed %u", (unsigned)seed);
    m->settings = cJSON_Parse("{\"vocab_size\":11,\"hidden_size\":8,\"tie_word_embeddings\":true}");
    ag_registry *registry;
    assert_ok(ag_registry_create(&registry));
    for (size_t i = 0; i < 2; i++)
        assert_ok(ag_registry_add(registry, &(ag_node_type){.size    = sizeof(ag_node_type),
                                                            .name    = NODES[i + 1].type,
                                                            .declare = random_kernel_declare,
                                                            .forward = forward,
                                                            .user    = &m->kernels[i]}));
    ag__graph_spec spec = {
        .settings = m->settings, .registry = registry, .nodes = NODES, .n_nodes = AG__COUNT(NODES)};
    assert_ok(ag__graph_create(&spec, &m->graph));
    ag_registry_destroy(registry);
    REQUIRE(m->graph->params.count <= MAX_PARAMS);
    for (size_t i = 0; i < m->graph->params.count; i++)
        draw_param(m, &m->graph->params.items[i]);
}

static void model_destroy(model *m) {
    for (size_t i = 0; i < m->graph->params.count; i++)
        free(m->graph->params.items[i].data);
    ag__graph_destroy(m->graph);
    cJSON_Delete(m->settings);
}

/* ---- The model as one function, with no lowering ---- */

/* Its first inputs are the parameters, then RoPE's tables. */
static ag_builder open_function(const model *m) {
    ag_builder b = {.batch = BATCH, .seq = SEQ};
    assert_ok(ag__func_create(m->name, &b.func));
    for (size_t i = 0; i < m->graph->params.count; i++) {
        const ag__param *param = &m->graph->params.items[i];
        ag__input(b.func, param->name, ag__shape4(1, param->rows, 1, param->cols), AG__F32);
    }
    ag__input(b.func, "cos", ag__shape4(1, AG__COUNT(FREQUENCIES), 1, N_TOKENS), AG__F32);
    ag__input(b.func, "sin", ag__shape4(1, AG__COUNT(FREQUENCIES), 1, N_TOKENS), AG__F32);
    return b;
}

static double input_element(model *m, size_t index, const char *name, size_t i) {
    if (index < m->graph->params.count) return ((const float *)m->graph->params.items[index].data)[i];
    if (strcmp(name, "cos") == 0) return cosf((float)(i % SEQ) * FREQUENCIES[i / N_TOKENS]);
    if (strcmp(name, "sin") == 0) return sinf((float)(i % SEQ) * FREQUENCIES[i / N_TOKENS]);
    if (strcmp(name, "tokens") == 0) return TOKENS[i];
    if (strcmp(name, "targets") == 0) return TARGETS[i];
    return (float)ag__random_normal(&m->seed);
}

static reference evaluate(model *m, const ag__func *func) {
    reference r = reference_create(func);
    for (size_t index = 0; index < func->inputs.count; index++) {
        const ag__port *port = &func->inputs.items[index];
        for (size_t i = 0; i < reference_size(&r, port->value); i++)
            r.values[port->value][i] = input_element(m, index, port->name, i);
    }
    reference_run(&r);
    return r;
}

static ag__func *loss_function(const model *m) {
    ag_builder b      = open_function(m);
    ag__id     tokens = ag__input(b.func, "tokens", ag__shape4(1, 1, 1, N_TOKENS), AG__I32);
    ag_val     x = {ag__binary(b.func, AG__OP_GATHER, ag_param(&b, "model.embed_tokens.weight").id, tokens)};
    for (size_t i = 0; i < 2; i++)
        x = ag_add(&b, x, random_kernel_build(&b, &m->kernels[i], x));
    ag__id logits    = ag_linear(&b, "model.embed_tokens", ag_rms_norm(&b, "model.norm", x, 1e-6)).id;
    ag__op loss      = {.code = AG__OP_LOSS, .n_operands = 3, .operands = {logits}};
    loss.operands[1] = ag__unary(b.func, AG__OP_LOG_SUM_EXP, logits);
    loss.operands[2] = ag__input(b.func, "targets", ag__shape4(1, 1, 1, N_TOKENS), AG__I32);
    ag__output(b.func, "loss", ag__along(b.func, AG__OP_REDUCE_SUM, ag__emit(b.func, loss), 3), AG__F32);
    return b.func;
}

/* The first node's result, and the gradients of its input and its parameters joined in one row. */
static ag__func *kernel_function(const model *m) {
    ag_builder b     = open_function(m);
    ag__shape  shape = ag__shape4(1, RANDOM_HIDDEN, 1, N_TOKENS);
    ag__id     dy = ag__input(b.func, "dy", shape, AG__F32), x = ag__input(b.func, "x", shape, AG__F32);
    ag__id     y         = random_kernel_build(&b, &m->kernels[0], (ag_val){x}).id, parts[MAX_PARAMS + 1];
    ag__id    *gradients = calloc(y + 1, sizeof *gradients);
    size_t     n_parts   = 0;
    REQUIRE(gradients);
    gradients[y] = dy;
    for (ag__id id = y; id > 0; id--) {
        ag__op op = *ag__op_at(b.func, id);
        for (size_t i = 0; gradients[id] && i < (op.code == AG__OP_ROPE ? 1 : op.n_operands); i++) {
            ag__id share = ag__gradient(b.func, &op, id, i, gradients[id]), *sum = &gradients[op.operands[i]];
            *sum = *sum ? ag__add(b.func, *sum, share) : share;
        }
        if (gradients[id] && op.code == AG__OP_INPUT)
            parts[n_parts++] =
                ag__reshape(b.func, gradients[id], ag__shape4(1, 1, 1, ag__shape_size(&op.shape)));
    }
    free(gradients);
    ag__output(b.func, "y", ag__add(b.func, x, y), AG__F32);
    ag__output(b.func, "gradients", ag__concat(b.func, parts, n_parts, 3), AG__F32);
    return b.func;
}

/* ---- One kernel ---- */

static void expect_text_agrees(const model *m, const reference *r) {
    ag__func        *expanded, *imported;
    ag__mil_bundle   bundle;
    ag__mil_program *program;
    assert_ok(ag__expand(r->func, &expanded));
    expect_expansion_agrees(m->name, r, expanded, (tolerance){1e-9, .cancels = true});
    assert_ok(ag__mil_emit((const ag__func *[]){expanded}, 1, NULL, &bundle));
    assert_ok(ag__mil_parse(bundle.text, bundle.length, &program));
    assert_ok(ag__mil_import(program->functions, &bundle.files, &imported));
    /* The text's constants, such as a norm's sqrt(8), are rounded to fp16. */
    expect_expansion_agrees(m->name, r, imported, (tolerance){5e-3, .cancels = true});
    ag__func_destroy(imported);
    ag__mil_program_destroy(program);
    ag__mil_bundle_free(&bundle);
    ag__func_destroy(expanded);
}

static void fused_kernels_and_their_text_agree_with_the_reference(void **state) {
    (void)state;
    for (size_t isa = 0; ag__cpu_isa_at(isa); isa++) {
        cpu_trial trial = {.allowed = {1e-4, true}}; /* some fifty ops, forward and backward, in fp32 */
        assert_ok(ag__cpu_create(ag__cpu_isa_at(isa), 2, &trial.cpu));
        for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
            model m;
            model_create(&m, seed);
            ag__func *func = kernel_function(&m);
            reference r    = evaluate(&m, func);
            trial.mode     = seed % 4 == isa ? AG__CPU_CBLAS : AG__CPU_EXACT;
            expect_cpu_agrees(m.name, &r, &trial);
            if (isa == 0 && !m.kernels[0].cpu_only) expect_text_agrees(&m, &r);
            reference_destroy(&r);
            ag__func_destroy(func);
            model_destroy(&m);
        }
        ag__cpu_destroy(trial.cpu);
    }
}

/* ---- The whole model ---- */

typedef struct slopes {
    double loss, of_param[MAX_PARAMS], typical;
} slopes;

static double direction(size_t param, size_t i) {
    return ag__hash_word(param, i) & 1 ? 1 : -1;
}

static double moved_loss(const reference *r, size_t param, double step) {
    ag__id id = r->func->inputs.items[param].value;
    for (size_t i = 0; i < reference_size(r, id); i++)
        r->values[id][i] += step * direction(param, i);
    reference_run(r);
    return r->values[r->func->outputs.items[0].value][0];
}

static slopes finite_differences(model *m) {
    const double step = 1e-6;
    ag__func    *func = loss_function(m);
    reference    r    = evaluate(m, func);
    slopes       s    = {0};
    for (size_t i = 0; i < m->graph->params.count; i++) {
        double above  = moved_loss(&r, i, step);
        s.of_param[i] = (above - moved_loss(&r, i, -2 * step)) / (2 * step);
        s.loss        = moved_loss(&r, i, step);
        s.typical     = hypot(s.typical, s.of_param[i]);
    }
    reference_destroy(&r);
    ag__func_destroy(func);
    return s;
}

typedef struct lowering {
    const char       *name, *precision;
    ag__device_traits traits;
    double            tolerance; /* of the length of all slopes together */
} lowering;

/* The ANE's forms run in fp32 too, where a small error cannot hide in the rounding. */
static const lowering LOWERINGS[] = {
    {"plain", "fp32", {.precision = AG__F32, .accumulates = true}, 1e-4},
    {"queued", "fp32", {.host_norm = true, .host_dw = true}, 1e-4},
    {"the ANE's limits", "fp32", {AG__ANE_LIMITS, .host_norm = true, .host_dw = true}, 1e-4},
    {"the same, baked", "fp32", {AG__ANE_LIMITS, .bake = true}, 1e-4},
    {"bf16", "bf16", {.precision = AG__BF16, .accumulates = true}, 0.25},
    {"fp16", "fp16", {AG__F16, AG__ANE_LIMITS, .host_norm = true, .host_dw = true}, 0.03},
};

/* The second run adds to the gradients of the first. Returns the sum of its losses. */
static double run_twice(const model *m, ag_device *device, bool recompute) {
    ag__runtime    *runtime;
    ag__executable *exe;
    ag__plan_spec   spec = {.purpose = AG__TRAIN, .batch = BATCH, .seq = SEQ, .recompute = recompute};
    m->graph->nodes[1].range_shift = 2;
    assert_ok(ag__runtime_create(m->graph, device, &runtime));
    assert_ok(ag__executable_create(runtime, NULL, &exe));
    ag__examples examples = {0};
    ag__packer   packer   = {0};
    assert_ok(ag__examples_add_rows(&examples, m->graph, BATCH, SEQ, TOKENS, TARGETS, NULL));
    ag__executable_begin(exe);
    double loss = 0;
    for (size_t run = 0; run < 2; run++) {
        assert_ok(ag__packer_start(&packer, runtime, &examples, 0, &spec));
        assert_int_equal(packer.n_passes, 1);
        assert_ok(ag__packer_feed_next(&packer, exe, 0.5));
        assert_ok(ag__executable_run(exe, &(ag__launch){.adds = run > 0}));
    }
    assert_ok(ag__executable_finish(exe));
    for (size_t i = 0; i < exe->bound.plan->feed_size[AG__LOSSES]; i++)
        loss += ((const float *)exe->bound.feeds[AG__LOSSES])[i];
    ag__packer_free(&packer);
    ag__examples_free(&examples);
    ag__executable_destroy(exe);
    ag__runtime_destroy(runtime);
    return loss;
}

static void expect_slopes(const model *m, const lowering *l, bool recompute, const slopes *expected) {
    ag_device        *device;
    ag_device_options options = {
        .size = sizeof options, .name = "cpu", .precision = l->precision, .threads = 1};
    assert_ok(ag_device_create(&options, &device));
    device->traits = l->traits;
    double loss    = run_twice(m, device, recompute);
    ag_device_destroy(device);
    if (!(fabs(loss - expected->loss) <= l->tolerance / 10 * expected->loss))
        FAIL("%s, %s: the loss is %g, not %g", m->name, l->name, loss, expected->loss);
    for (size_t index = 0; index < m->graph->params.count; index++) {
        const ag__param *param = &m->graph->params.items[index];
        double           slope = 0;
        for (size_t i = 0; i < ag__param_size(param); i++)
            slope += param->gradient[i] * direction(index, i);
        if (!(fabs(slope - expected->of_param[index]) <= l->tolerance * expected->typical))
            FAIL("%s, %s: the slope along %s is %g, and by finite differences %g (all together: %g)", m->name,
                 l->name, param->name, slope, expected->of_param[index], expected->typical);
    }
}

static void derived_gradients_agree_with_finite_differences(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        model m;
        model_create(&m, seed);
        slopes expected = finite_differences(&m);
        for (const lowering *l = LOWERINGS; l < LOWERINGS + AG__COUNT(LOWERINGS); l++) {
            bool is_emulated = l->traits.precision == AG__F16; /* which is slow */
            if (!is_emulated || seed < N_SEEDS / 4) expect_slopes(&m, l, seed % 2, &expected);
        }
        model_destroy(&m);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_kernels_and_their_text_agree_with_the_reference),
        cmocka_unit_test(derived_gradients_agree_with_finite_differences),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
