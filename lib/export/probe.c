#include "export/probe.h"

#include <anegrad/batch.h>

#include <math.h>
#include <stdlib.h>

/* Blocks do damage that is worth a steadier figure. */
enum { PROBE_TOKENS = 16, BLOCK_PROBE_TOKENS = 64 };

static ag_status choose_tokens(ag__export_probe *probe, const ag__saving *saving) {
    static const char   text[] = "The quick brown fox jumps over the lazy dog, and 12 of its friends follow. "
                                 "They cross the river at the old bridge, where the water is low in summer. By "
                                 "the time the sun goes down, "
                                 "they have walked for more than three hours. The youngest asks how far it is "
                                 "to the next village, but "
                                 "nobody knows the answer.";
    const ag_tokenizer *tokenizer = saving->options.tokenizer;
    ag_tokenizer       *bytes     = NULL;
    if (!tokenizer) AG__TRY(ag_tokenizer_load(NULL, &bytes));
    ag_status status = ag_tokenizer_encode(tokenizer ? tokenizer : bytes, text, strlen(text), true,
                                           &probe->ids, &probe->n_ids);
    ag_tokenizer_destroy(bytes);
    AG__TRY(status);
    size_t most       = saving->model->graph->max_positions;
    size_t wanted     = saving->blocks ? BLOCK_PROBE_TOKENS : PROBE_TOKENS;
    probe->vocab_size = ag_model_vocab_size(saving->model);
    probe->n_ids      = ag__min(probe->n_ids, most ? ag__min(most, wanted) : wanted);
    for (size_t i = 0; i < probe->n_ids; i++)
        probe->ids[i] %= (int32_t)probe->vocab_size;
    return AG_OK;
}

/* By scoring, since decoding would add errors of its own to a quantized model's. */
static ag_status record(const ag__export_probe *probe, const ag__saving *saving, ag_model *model,
                        float **out) {
    float *all = *out = malloc(probe->n_ids * probe->vocab_size * sizeof *all);
    if (!all) return AG__NO_MEMORY();
    AG__TRY(ag__saving_go_on(saving));
    const ag_batch           batch   = {sizeof batch, 1, &probe->n_ids, .tokens = probe->ids};
    const ag_forward_options options = {sizeof options, .logits = all, .max_tokens = probe->n_ids};
    ag_status                status  = ag_model_forward(model, &batch, &options);
    for (size_t i = 0; i < probe->n_ids * probe->vocab_size && status == AG_OK; i++)
        if (!isfinite(all[i])) status = AG__FAIL(AG_ERR_DIVERGED, "the model's logits are not finite");
    return status;
}

/* Running a model fills its caches of compiled kernels, but changes none of its values. */
ag_status ag__export_probe_model(ag__export_probe *probe, const ag__saving *saving) {
    ag_model *model = (ag_model *)saving->model;
    ag__lora *lora  = &model->graph->lora;
    AG__TRY(choose_tokens(probe, saving));
    bool was_off     = lora->is_off;
    lora->is_off     = false;
    ag_status status = record(probe, saving, model, &probe->exact);
    lora->is_off     = true;
    if (status == AG_OK && lora->rank && saving->dtype != AG__F32)
        status = record(probe, saving, model, &probe->base);
    lora->is_off = was_off;
    return status;
}

ag_status ag__export_probe_reloaded(ag__export_probe *probe, const ag__saving *saving, ag_model *reloaded) {
    return record(probe, saving, reloaded, &probe->reloaded);
}

/* The sum of (a - b)^2, without each token's mean, which the softmax ignores. */
static double squared_distance(const ag__export_probe *probe, const float *a, const float *b) {
    double total = 0;
    for (size_t token = 0; token < probe->n_ids; token++) {
        double sum = 0, squares = 0;
        for (size_t i = token * probe->vocab_size; i < (token + 1) * probe->vocab_size; i++) {
            double difference = (double)a[i] - b[i];
            sum += difference;
            squares += difference * difference;
        }
        total += fmax(squares - sum * sum / (double)probe->vocab_size, 0);
    }
    return total;
}

static size_t likeliest(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (logits[i] > logits[best]) best = i;
    return best;
}

static double log_sum_exp(const float *logits, size_t count) {
    double most = logits[likeliest(logits, count)], sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += exp(logits[i] - most);
    return most + log(sum);
}

/* The sum of p log(p / q), for the softmaxes of two rows of logits. */
static double kl_divergence(const float *p, const float *q, size_t count) {
    double p_norm = log_sum_exp(p, count), q_norm = log_sum_exp(q, count), sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += exp(p[i] - p_norm) * ((p[i] - p_norm) - (q[i] - q_norm));
    return fmax(sum, 0);
}

/* The projection of (reloaded - base) on (exact - base), by the law of cosines. */
double ag__export_probe_effect_kept(const ag__export_probe *probe) {
    double effect = probe->base ? squared_distance(probe, probe->exact, probe->base) : 0;
    if (effect == 0) return 1;
    return (effect + squared_distance(probe, probe->reloaded, probe->base) -
            squared_distance(probe, probe->reloaded, probe->exact)) /
           (2 * effect);
}

void ag__export_probe_compare(const ag__export_probe *probe, ag_export_result *result) {
    for (size_t token = 0, count = probe->vocab_size; token < probe->n_ids; token++) {
        const float *exact = probe->exact + token * count, *reloaded = probe->reloaded + token * count;
        result->kl_divergence += kl_divergence(exact, reloaded, count) / (double)probe->n_ids;
        result->n_same_top_tokens += likeliest(exact, count) == likeliest(reloaded, count);
    }
    result->n_tokens = probe->n_ids;
    for (size_t i = 0; i < probe->n_ids * probe->vocab_size; i++) {
        result->max_logit_difference =
            fmax(result->max_logit_difference, fabs((double)probe->reloaded[i] - probe->exact[i]));
        result->max_logit = fmax(result->max_logit, fabsf(probe->exact[i]));
    }
    double effect = probe->base ? squared_distance(probe, probe->exact, probe->base) : 0;
    if (effect > 0)
        result->rounding_error = sqrt(squared_distance(probe, probe->reloaded, probe->exact) / effect);
}

void ag__export_probe_free(ag__export_probe *probe) {
    ag_free(probe->ids);
    free(probe->exact);
    free(probe->base);
    free(probe->reloaded);
}
