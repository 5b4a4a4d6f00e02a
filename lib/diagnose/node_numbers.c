/* The sections of a node's check that compare numbers. Errors are relative, in the L2 norm. */
#include "diagnose/node_check.h"

#include "base/random.h"

#include <stdlib.h>

enum { N_DIRECTIONS = 8 };

/* A step of this share of a parameter's size balances fp32's rounding against the curvature. */
#define STEP 4e-3
#define DIFFERENCES_BOUND 1e-2
/* A step takes about 0.3% of the values across each corner, such as relu's, which costs about 2.3%. */
#define CORNER_DIFFERENCES_BOUND 5e-2
/* What rounding does to one token's loss in fp32, with room to spare. */
#define LOSS_NOISE 4e-6
/* fp32 differs only in the order of its sums. bf16 has 8 bits, and real ANEs are a few percent off. */
#define FP32_BOUND 1e-3
#define SHORT_FLOAT_BOUND 5e-2
/* Rounding moves a fraction f of the values across a corner, such as relu's, and the gradient's error is then
 * near sqrt(2 f). In bf16, f is about 0.3%. */
#define CORNER_BOUND 15e-2

static void judge(ag__node_check *check, const char *name, double error, double bound, ag_status status,
                  const char *complaint) {
    if (error <= bound) {
        ag__report_number(&check->report, name, 100 * error, "% error", NULL);
        return;
    }
    ag__set_error("%s: %s by %.3g%%, and %.3g%% is allowed", name, complaint, 100 * error, 100 * bound);
    if (status == AG_ERR_DEVICE) ag__check_name_op(check, check->tested.model->device);
    ag__check_fault(check, status, name, 100 * error, "% error");
}

/* What the node calls a parameter, or NULL if it is not the node's. The embedding stands for the input. */
static const char *name_in_node(const ag__node_check *check, size_t index) {
    const ag__graph *graph = check->exact.model->graph;
    const ag__param *param = &graph->params.items[index];
    if (param->node == check->node) return param->name + strlen(graph->nodes[check->node].prefix);
    return index == 0 ? "dx" : NULL;
}

static double norm_of(const float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares);
}

/* ---- Finite differences ---- */

static ag_status score(const ag__node_check *check, double *loss_sum) {
    AG__TRY(ag_model_score(check->exact.model, check->options.batch, check->options.seq, check->tokens,
                           check->tokens + 1, check->losses));
    *loss_sum = 0;
    for (size_t i = 0; i < check->n_tokens; i++)
        *loss_sum += check->losses[i];
    return AG_OK;
}

/* The values to be moved: a parameter's, and for dx those of the bypass as well, which go the other way. */
typedef struct perturbed {
    const ag__param *params[2];
    size_t           n_params, count;
    float           *origin; /* [n_params][count] */
} perturbed;

/* Moves each value by +-step, and gives the change in the summed loss that the gradient predicts. */
static double perturb(const ag__node_check *check, const perturbed *self, uint64_t seed, double step) {
    double predicted = 0;
    for (size_t i = 0; i < self->count; i++) {
        double move = ag__random(&seed) & 1 ? step : -step;
        for (size_t j = 0; j < self->n_params; j++) {
            float *value = (float *)self->params[j]->data + i, origin = self->origin[j * self->count + i];
            *value = (float)(origin + (j ? -move : move));
            predicted += ((double)*value - origin) * self->params[j]->gradient[i];
        }
    }
    ag__runtime_weights_changed(check->exact.model->runtime);
    return predicted;
}

/* The change in the summed loss from -step to +step along a direction, as measured and as predicted. */
static ag_status difference(const ag__node_check *check, const perturbed *self, uint64_t direction,
                            double step, double *measured, double *predicted) {
    double ahead, behind;
    *predicted = perturb(check, self, direction, step);
    AG__TRY(score(check, &ahead));
    *predicted -= perturb(check, self, direction, -step);
    AG__TRY(score(check, &behind));
    *measured = ahead - behind;
    return AG_OK;
}

/* Along random signs, the mean square of a slope is the gradient's squared norm. So a few directions
 * estimate the error of the whole tensor. */
static ag_status measure_gradient(const ag__node_check *check, const perturbed *self, double *error) {
    double step = STEP * norm_of(self->origin, self->count) / sqrt((double)self->count), missed = 0, seen = 0;
    double measured[N_DIRECTIONS], predicted, longer, doubt = 0;
    for (uint64_t direction = 0; direction < N_DIRECTIONS; direction++) {
        AG__TRY(difference(check, self, direction, step, &measured[direction], &predicted));
        missed += pow(measured[direction] - predicted, 2) / N_DIRECTIONS;
        seen += pow(measured[direction], 2) / N_DIRECTIONS;
    }
    double noise = LOSS_NOISE * sqrt((double)check->n_tokens),
           size  = fmax(sqrt(seen), noise / DIFFERENCES_BOUND);
    /* A step that crosses a corner, such as relu's, makes the differences themselves wrong. A longer step
     * shows by how much, and twice that is not held against the gradient. */
    bool has_doubt = sqrt(missed) > DIFFERENCES_BOUND * size;
    for (uint64_t direction = 0; has_doubt && direction < N_DIRECTIONS; direction++) {
        AG__TRY(difference(check, self, direction, 4 * step, &longer, &predicted));
        doubt += pow(measured[direction] - longer / 4, 2) / N_DIRECTIONS;
    }
    perturb(check, self, 0, 0);
    *error = sqrt(missed) / size;
    if (has_doubt) *error = fmax(*error - 2 * sqrt(doubt) / size, 0);
    return AG_OK;
}

/* NULL unless the node is a residual one. */
static const ag__param *bypass_table(const ag__node_check *check) {
    const ag__graph *graph = check->exact.model->graph;
    for (size_t i = 0; check->options.layer == 0 && i < graph->params.count; i++)
        if (graph->params.items[i].node == check->node + 1) return &graph->params.items[i];
    return NULL;
}

static ag_status check_gradient(ag__node_check *check, const ag__param *param, const char *name) {
    perturbed self = {{param, bypass_table(check)}, .count = ag__param_size(param)};
    self.n_params  = param->node != check->node && self.params[1] ? 2 : 1;
    self.origin    = calloc(self.n_params * self.count, sizeof(float));
    if (!self.origin) return AG__NO_MEMORY();
    for (size_t i = 0; i < self.n_params; i++)
        memcpy(self.origin + i * self.count, self.params[i]->data, self.count * sizeof(float));
    double    error;
    ag_status status = measure_gradient(check, &self, &error);
    free(self.origin);
    if (status == AG_OK)
        judge(check, name, error, ag__check_has_corners(check) ? CORNER_DIFFERENCES_BOUND : DIFFERENCES_BOUND,
              AG_ERR_INVALID, "the gradient differs from finite differences");
    return status;
}

ag_status ag__check_differences(ag__node_check *check) {
    const ag__graph *graph = check->exact.model->graph;
    check->report.section  = "finite differences";
    for (size_t i = 0; i < graph->params.count; i++)
        if (name_in_node(check, i))
            AG__TRY(check_gradient(check, &graph->params.items[i], name_in_node(check, i)));
    return AG_OK;
}

/* ---- Decoding ---- */

static double loss_of(const float *logits, size_t count, int32_t target) {
    double peak = logits[0], sum = 0;
    for (size_t i = 1; i < count; i++)
        peak = fmax(peak, logits[i]);
    for (size_t i = 0; i < count; i++)
        sum += exp(logits[i] - peak);
    return peak + log(sum) - logits[target];
}

/* The last sequence, one token at a time. The two agree only if no token sees a later one or another
 * sequence. */
static ag_status measure_decoding(const ag__node_check *check, ag_decoder *decoder, double *error) {
    size_t first  = check->n_tokens - check->options.seq;
    double missed = 0;
    for (size_t i = first; i < check->n_tokens; i++) {
        const float *logits;
        AG__TRY(ag_decoder_feed(decoder, check->tokens + i, 1, &logits));
        double loss = loss_of(logits, ag_model_vocab_size(check->exact.model), check->tokens[i + 1]);
        missed += pow(loss - check->losses[i], 2);
    }
    *error = missed == 0 ? 0 : sqrt(missed) / norm_of(check->losses + first, check->options.seq);
    return AG_OK;
}

ag_status ag__check_decoding(ag__node_check *check) {
    ag_decoder *decoder;
    double      unused, error = 0;
    check->report.section = "decoding";
    AG__TRY(score(check, &unused));
    ag_status status = ag_decoder_create(check->exact.model, check->options.seq, &decoder);
    if (status == AG_OK) status = measure_decoding(check, decoder, &error);
    ag_decoder_destroy(decoder);
    if (status == AG_ERR_MEMORY) return status;
    if (status != AG_OK)
        ag__check_fault(check, status, "loss", NAN, NULL);
    else
        judge(check, "loss", error, FP32_BOUND / 10, AG_ERR_INVALID,
              "tokens are mixed outside ag_attention, so decoding differs from a whole sequence");
    return AG_OK;
}

/* ---- The device ---- */

/* A gradient that is zero in exact arithmetic is all rounding, so no size counts as less than `floor`. */
static double gradient_error(const ag__node_check *check, size_t index, double floor) {
    const ag__param *exact  = &check->exact.model->graph->params.items[index];
    const float     *tested = check->tested.model->graph->params.items[index].gradient;
    double           scale  = check->tested.trainer->gradient_scale / check->exact.trainer->gradient_scale;
    double           missed = 0;
    for (size_t i = 0; i < ag__param_size(exact); i++)
        missed += pow(tested[i] * scale - exact->gradient[i], 2);
    return missed == 0 ? 0 : sqrt(missed) / fmax(norm_of(exact->gradient, ag__param_size(exact)), floor);
}

ag_status ag__check_device(ag__node_check *check) {
    const ag__graph *graph = check->exact.model->graph;
    double bound = check->tested.model->device->traits.precision == AG__F32 ? FP32_BOUND : SHORT_FLOAT_BOUND,
           largest = 0;
    double missed  = fabs(check->tested.loss - check->exact.loss);
    judge(check, "loss", missed == 0 ? 0 : missed / check->exact.loss, bound, AG_ERR_DEVICE,
          "the device differs from the CPU in fp32");
    if (bound == SHORT_FLOAT_BOUND && ag__check_has_corners(check)) bound = CORNER_BOUND;
    for (size_t i = 0; i < graph->params.count; i++)
        largest =
            fmax(largest, norm_of(graph->params.items[i].gradient, ag__param_size(&graph->params.items[i])));
    for (size_t i = 0; i < graph->params.count; i++)
        if (name_in_node(check, i))
            judge(check, name_in_node(check, i), gradient_error(check, i, largest / 100), bound,
                  AG_ERR_DEVICE, "the device's gradient differs from the CPU's in fp32");
    return AG_OK;
}
