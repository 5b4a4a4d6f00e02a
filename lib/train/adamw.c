/* AdamW. Its state is the running mean of each gradient and of its square. Only matrices decay.
 *
 * The plain rule keeps all that in fp32. The two lean rules keep a weight in the 16 bits that the kernels
 * read, and both moments in another 16. A bf16 weight is too coarse for a fine-tune's steps, so it gets 8
 * more bits. An fp16 weight has 3 more of its own, and its device needs the room for a copy. */
#include "train/optimizer.h"

#include "base/random.h"

#include <math.h>

#define EPSILON 1e-8f

static ag__adamw settings_for(const ag__update *update, const ag__param *param) {
    const ag_trainer_options *options = update->options;
    double                    rate = update->learning_rate, count = (double)update->count;
    return (ag__adamw){
        .gradient_scale  = (float)update->gradient_scale,
        .beta1           = (float)options->beta1,
        .beta2           = (float)options->beta2,
        .epsilon         = EPSILON,
        .decay_factor    = param->is_matrix ? (float)(1 - rate * options->weight_decay) : 1,
        .step_size       = (float)(rate / (1 - pow(options->beta1, count))),
        .bias_correction = (float)(1 / sqrt(1 - pow(options->beta2, count))),
    };
}

/* ---- fp32 ---- */

static ag__adamw_arrays plain_arrays(const ag__update_span *span) {
    return (ag__adamw_arrays){span->weights, span->states[0], span->states[1]};
}

static void update_plain(const ag__isa *isa, const ag__update *update, const ag__update_span *span) {
    ag__adamw settings = settings_for(update, span->param);
    isa->adamw(&settings, plain_arrays(span), span->param->gradient + span->first, span->copy, span->count);
}

static void copy_arrays(ag__adamw_arrays to, ag__adamw_arrays from, size_t count) {
    memcpy(to.weights, from.weights, count * sizeof(float));
    memcpy(to.first, from.first, count * sizeof(float));
    memcpy(to.second, from.second, count * sizeof(float));
}

static void unpack_plain(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays to) {
    (void)isa;
    copy_arrays(to, plain_arrays(span), span->count);
}

static void pack_plain(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays from) {
    (void)isa;
    copy_arrays(plain_arrays(span), from, span->count);
}

/* ---- Lean ---- */

/* A value's rounding depends on its parameter's name, its index and the update's number alone. So no
 * generator has to be saved, and threads, ranks and resumed runs all round alike. */
static ag__lean_arrays lean_arrays(const ag__update_span *span, uint64_t update_count) {
    const char *name = span->param->name;
    return (ag__lean_arrays){
        .dtype      = span->states[1] ? AG__BF16 : AG__F16,
        .weights    = span->weights,
        .moments    = span->states[0],
        .remainders = span->states[1],
        .seed       = (uint32_t)(ag__hash_bytes(update_count, name, strlen(name)) + span->first),
    };
}

static void update_lean(const ag__isa *isa, const ag__update *update, const ag__update_span *span) {
    ag__adamw settings = settings_for(update, span->param);
    isa->lean_adamw(&settings, lean_arrays(span, update->count), span->param->gradient + span->first,
                    span->copy, span->count);
}

static void unpack_lean(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays to) {
    isa->lean_unpack(to, lean_arrays(span, 0), span->count);
}

static void pack_lean(const ag__isa *isa, const ag__update_span *span, ag__adamw_arrays from) {
    isa->lean_pack(lean_arrays(span, 0), from, span->count);
}

/* With remainders of zero, every weight would start in the middle of its bf16's interval. No update would
 * show until it came to half a last bit, which a short fine-tune hardly reaches. From a uniform place in the
 * interval, the bf16 moves by just the update on average. */
static void draw_remainders(const ag__update_span *span) {
    uint64_t seed = ag__hash_bytes(0, span->param->name, strlen(span->param->name));
    for (size_t at = 0; at < span->count; at += sizeof seed) {
        uint64_t bits = ag__random(&seed);
        memcpy((char *)span->states[1] + at, &bits, ag__min(sizeof bits, span->count - at));
    }
}

const ag__optimizer_rule *ag__adamw_rule(ag__dtype weight_dtype) {
    static const ag__optimizer_rule RULES[] = {
        {AG__F32,
         2,
         {{AG__STATE_PREFIX "first.", 4}, {AG__STATE_PREFIX "second.", 4}},
         update_plain,
         unpack_plain,
         pack_plain,
         NULL},
        {AG__BF16,
         2,
         {{AG__STATE_PREFIX "moments.", 2}, {AG__STATE_PREFIX "remainder.", 1}},
         update_lean,
         unpack_lean,
         pack_lean,
         draw_remainders},
        {AG__F16, 1, {{AG__STATE_PREFIX "moments.", 2}}, update_lean, unpack_lean, pack_lean, NULL},
    };
    for (size_t i = 0; i < AG__COUNT(RULES); i++)
        if (RULES[i].weight_dtype == weight_dtype) return &RULES[i];
    return NULL;
}
