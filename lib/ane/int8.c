/* Which of the reported int8 forms work on this engine. Each gets a small program, which goes the way of any
 * kernel, but has no fallback. A model with no weight in blocks never pays for this. */
#include "ane/inspect.h"

#include "ane/ane.h"
#include "base/random.h"

enum { ROWS = 192, COLUMNS = 128, TOKENS = 64 };

static ag__id activation(ag__func *f, size_t channels) {
    return ag__input(f, "x", ag__shape4(1, channels, 1, TOKENS), AG__F16);
}

static ag__id weight_as_input(ag__func *f) {
    ag__id values = ag__input(f, "w", ag__shape4(1, ROWS, 1, COLUMNS), AG__I8);
    ag__id scales = ag__input(f, "s", ag__shape4(1, 1, 1, ROWS), AG__F16);
    return ag__mul(f, values, ag__reshape(f, scales, ag__shape4(1, ROWS, 1, 1)));
}

/* The rows differ in size, so that a scale in the wrong place shows. */
static ag__id baked_weight(ag__func *f) {
    ag__q8_0 *blocks = ag__arena_alloc(&f->arena, ROWS * COLUMNS / AG__BLOCK_VALUES, sizeof *blocks);
    if (!blocks) return ag__func_fail(f, AG_ERR_MEMORY, "out of memory");
    uint64_t seed = 1;
    for (size_t row = 0; row < ROWS; row++) {
        float values[COLUMNS];
        for (size_t i = 0; i < COLUMNS; i++)
            values[i] = (float)((ag__random_uniform(&seed) - 0.5) * (double)(1 + row % 5) / 8);
        ag__quantize(blocks + row * COLUMNS / AG__BLOCK_VALUES, AG__Q8_0, values, COLUMNS);
    }
    return ag__emit(f, (ag__op){.code        = AG__OP_CONST,
                                .shape       = ag__shape4(1, ROWS, 1, COLUMNS),
                                .data        = blocks,
                                .data_format = AG__Q8_0});
}

static ag__id forward(ag__func *f, ag__id weight) {
    return ag__binary(f, AG__OP_LINEAR, weight, activation(f, COLUMNS));
}

static ag__id backward(ag__func *f, ag__id weight) {
    return ag__binary(f, AG__OP_LINEAR_DX, weight, activation(f, ROWS));
}

static ag__id through_int8(ag__func *f, ag__id weight) {
    ag__id hidden = ag__unary(f, AG__OP_ROUND_TO_INT8, ag__scale(f, forward(f, weight), 0.25));
    return ag__binary(f, AG__OP_LINEAR_DX, weight, hidden);
}

typedef struct form {
    const char *name;
    ag__id (*weight)(ag__func *f);
    ag__id (*use)(ag__func *f, ag__id weight);
    unsigned rewrites;
} form;

enum { AS_INPUT, FIRST_BAKED, END_OF_BAKED = FIRST_BAKED + 3 };

static const form FORMS[] = {
    {"int8 weights as an input", weight_as_input, forward, 0},
    {"int8 by constexpr_blockwise_shift_scale", baked_weight, forward, AG__INT8_BY_BLOCKWISE},
    {"int8 by constexpr_affine_dequantize", baked_weight, forward, AG__INT8_BY_AFFINE},
    {"int8 with one scale", baked_weight, forward, AG__INT8_BY_ONE_SCALE},
    {"int8 weights as an input, transposed", weight_as_input, backward, 0},
    {"int8 activations", baked_weight, through_int8, AG__INT8_BY_ONE_SCALE},
};

static ag_status try_form(ag__ane *ane, const form *which, double *error) {
    const ag__ane_machine *machine = &ane->runtime.machine;
    bool                   is_new  = which->weight == weight_as_input || which->use == through_int8 ||
                  which->rewrites == AG__INT8_BY_BLOCKWISE;
    if (is_new && machine->macos_major > 0 && machine->macos_major < 15)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "the form needs macOS 15");
    ag__func *func;
    AG__TRY(ag__func_create("the int8 check", &func));
    ag__output(func, "y", which->use(func, which->weight(func)), AG__F16);
    ag__ane_program *program = NULL;
    ag_status        status  = ag__ane_program_create(ane, (const ag__func *[]){func}, 1, &program);
    if (status == AG_OK) status = ag__ane_program_rewrite(program, which->rewrites);
    /* Where a file may hold only one tensor, the data and the scales must part. */
    for (ag__ane_variant variant = AG__VARIANT_PLAIN; status == AG_OK; variant++) {
        program->variant  = variant;
        ag_status outcome = ag__ane_program_load(program);
        bool      is_last = variant == AG__VARIANT_UNIFORM ||
                       (outcome != AG_OK && (variant > AG__VARIANT_PLAIN || !which->rewrites));
        if (outcome == AG_OK) outcome = ag__ane_self_check(program);
        if (outcome == AG_OK) break;
        if (is_last || !ag__ane_may_try_again(ane, outcome)) status = outcome;
    }
    if (status == AG_OK) *error = program->procedures[0].error;
    ag__ane_program_destroy(program);
    ag__func_destroy(func);
    return status;
}

void ag__ane_give_up_int8_inputs(ag__ane *ane) {
    if (ane->device->traits.int8_inputs)
        ag__notice(&ane->device->log,
                   "the host unpacks quantized weights to fp16 for each use, since int8 fails: %s",
                   ag_last_error());
    ane->device->traits.int8_inputs = false;
}

ag_status ag__ane_try_int8(ag__ane *ane) {
    ag__device_traits *traits = &ane->device->traits;
    ag_status          status = AG_OK;
    double             error;
    if (ane->failure[0]) return AG_OK;
    if (traits->int8_inputs && !traits->bake) status = try_form(ane, &FORMS[AS_INPUT], &error);
    for (size_t i = FIRST_BAKED; traits->bake && i < END_OF_BAKED; i++) {
        status = try_form(ane, &FORMS[i], &error);
        if (status == AG_OK) traits->rewrites |= FORMS[i].rewrites;
        if (status == AG_OK || !ag__ane_may_try_again(ane, status)) break;
    }
    if (status == AG_ERR_MEMORY) return status;
    ane->has_tried_int8 = true;
    if (ane->worker.hung) return ag__ane_give_up(ane, "the int8 check", status);
    if (status != AG_OK && traits->bake)
        ag__notice(&ane->device->log, "quantized weights are baked as fp16, since int8 fails: %s",
                   ag_last_error());
    else if (status != AG_OK)
        ag__ane_give_up_int8_inputs(ane);
    return AG_OK;
}

void ag__ane_probe_int8(ag_device *device, ag__report report) {
    ag__ane *ane = ag__ane_of(device);
    for (size_t i = 0; ane && !ane->worker.hung && i < AG__COUNT(FORMS); i++) {
        double error = 0;
        if (try_form(ane, &FORMS[i], &error) == AG_OK)
            ag__report_number(&report, FORMS[i].name, 100 * error, "% error", NULL);
        else
            ag__report_text(&report, FORMS[i].name, ag_last_error(), true);
    }
}
