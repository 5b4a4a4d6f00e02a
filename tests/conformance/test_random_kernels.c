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

static uint64_t n_seeds = N_SEEDS;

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
        cpu_trial trial = {.allowed = {1e-4, true, 0}}; /* some fifty ops, forward and backward, in fp32 */
        assert_ok(ag__cpu_create(ag__cpu_isa_at(isa), 2, &trial.cpu));
        for (uint64_t seed = 0; seed < n_seeds; seed++) {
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

static slopes finite_differences(model *m, double noise, uint64_t noise_seed) {
    const double step = 1e-6;
    ag__func    *func = loss_function(m);
    reference    r    = evaluate(m, func);
    slopes       s    = {0};
    r.noise           = noise;
    r.noise_seed      = noise_seed;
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
    {"bf16", "bf16", {.precision = AG__BF16, .accumulates = true}, 0.03},
    {"fp16", "fp16", {AG__F16, AG__ANE_LIMITS, .host_norm = true, .host_dw = true}, 0.03},
};

/* Where the kernels have summed a gradient's squares as they wrote it. */
static void expect_squares(const model *m, const ag__runtime *runtime) {
    for (size_t index = 0; index < m->graph->params.count; index++) {
        const ag__param *param = &m->graph->params.items[index];
        double           exact = 0, found = runtime->params[index].gradient_squares;
        if (runtime->params[index].n_squared != ag__param_size(param)) continue;
        for (size_t i = 0; i < ag__param_size(param); i++)
            exact += (double)param->gradient[i] * param->gradient[i];
        if (!(fabs(found - exact) <= 1e-5 * exact + 1e-37))
            FAIL("%s: the squares of %s sum to %g, not %g", m->name, param->name, exact, found);
    }
}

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
    expect_squares(m, runtime);
    for (size_t i = 0; i < exe->bound.plan->feed_size[AG__LOSSES]; i++)
        loss += ((const float *)exe->bound.feeds[AG__LOSSES])[i];
    ag__packer_free(&packer);
    ag__examples_free(&examples);
    ag__executable_destroy(exe);
    ag__runtime_destroy(runtime);
    return loss;
}

static double run_lowered(const model *m, const lowering *l, bool recompute) {
    ag_device        *device;
    ag_device_options options = {
        .size = sizeof options, .name = "cpu", .precision = l->precision, .threads = 1};
    assert_ok(ag_device_create(&options, &device));
    device->traits = l->traits;
    double loss    = run_twice(m, device, recompute);
    ag_device_destroy(device);
    return loss;
}

/* How far rounding to bf16 moves the slopes of the model itself, whatever computes it: the root mean square,
 * over trials in double precision with noise of that size, of the largest move as a share of `typical`. */
static double bf16_sensitivity(model *m, const slopes *exact) {
    enum { N_TRIALS = 32 };
    double total = 0;
    for (uint64_t trial = 0; trial < N_TRIALS; trial++) {
        slopes noisy   = finite_differences(m, 0x1p-8, trial);
        double largest = 0;
        for (size_t i = 0; i < m->graph->params.count; i++)
            largest = fmax(largest, fabs(noisy.of_param[i] - exact->of_param[i]));
        total = hypot(total, largest);
    }
    return total / sqrt(N_TRIALS) / exact->typical;
}

/* The largest error of a parameter's slope, as a share of `typical`. A loss's relative error counts tenfold.
 */
static double error_of(const model *m, double loss, const slopes *expected, const char **place) {
    double worst = 10 * fabs(loss / expected->loss - 1);
    *place       = "the loss";
    for (size_t index = 0; index < m->graph->params.count && !isnan(worst); index++) {
        const ag__param *param = &m->graph->params.items[index];
        double           slope = 0;
        for (size_t i = 0; i < ag__param_size(param); i++)
            slope += param->gradient[i] * direction(index, i);
        double error = fabs(slope - expected->of_param[index]) / expected->typical;
        if (!(error <= worst)) worst = error, *place = param->name;
    }
    return worst;
}

/* No one bound suits bf16. About one model in a hundred is so steep that rounding alone moves it by more than
 * the tolerance. Such a model may be off by three times what its own sensitivity is measured to be. */
static void expect_slopes(model *m, const lowering *l, bool recompute, const slopes *expected) {
    const char *place;
    double      error = error_of(m, run_lowered(m, l, recompute), expected, &place), bound = l->tolerance;
    if (error > bound && l->traits.precision == AG__BF16) bound = 3 * bf16_sensitivity(m, expected);
    if (!(error <= bound))
        FAIL("%s, %s: %s is off by %g against finite differences, and the bound is %g", m->name, l->name,
             place, error, bound);
}

static void check_derived_gradients(uint64_t seed, bool tries_fp16) {
    model m;
    model_create(&m, seed);
    slopes expected = finite_differences(&m, 0, 0);
    for (const lowering *l = LOWERINGS; l < LOWERINGS + AG__COUNT(LOWERINGS); l++)
        if (tries_fp16 || l->traits.precision != AG__F16) expect_slopes(&m, l, seed % 2, &expected);
    model_destroy(&m);
}

static void derived_gradients_agree_with_finite_differences(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < n_seeds; seed++)
        check_derived_gradients(seed, seed < N_SEEDS / 4); /* the emulator is slow */
}

/* These are the two steepest of the first 3,000. The first squares its stream, and gives the result to
 * attention with no norm. Its scores are in the hundreds, where bf16's last bit is worth more than 1. */
static void steep_models_are_off_by_what_rounding_explains(void **state) {
    (void)state;
    static const uint64_t STEEP_SEEDS[] = {2058, 1403};
    for (size_t i = 0; i < AG__COUNT(STEEP_SEEDS); i++)
        check_derived_gradients(STEEP_SEEDS[i], false);
}

static uint64_t hash_gradients(const model *m) {
    uint64_t hash = 0;
    for (size_t i = 0; i < m->graph->params.count; i++) {
        const ag__param *param = &m->graph->params.items[i];
        hash                   = ag__hash_bytes(hash, param->gradient, ag__param_size(param) * sizeof(float));
    }
    return hash;
}

/* In bf16 a saved value is rounded where a fused one is not, and recomputing changes which are saved. */
static void recomputing_changes_no_bit(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < N_SEEDS / 10; seed++) {
        model m;
        model_create(&m, seed);
        for (const lowering *l = LOWERINGS; l < LOWERINGS + AG__COUNT(LOWERINGS); l++) {
            if (l->traits.precision == AG__BF16) continue;
            run_lowered(&m, l, false);
            uint64_t kept = hash_gradients(&m);
            run_lowered(&m, l, true);
            if (hash_gradients(&m) != kept) FAIL("%s, %s: the gradients have moved", m.name, l->name);
        }
        model_destroy(&m);
    }
}

/* usage: test_random_kernels [N_SEEDS] */
int main(int argc, char **argv) {
    if (argc > 1) n_seeds = strtoull(argv[1], NULL, 10);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_kernels_and_their_text_agree_with_the_reference),
        cmocka_unit_test(derived_gradients_agree_with_finite_differences),
        cmocka_unit_test(steep_models_are_off_by_what_rounding_explains),
        cmocka_unit_test(recomputing_changes_no_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
