#include "metrics.h"

#include <cjson/cJSON.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The summary. ---- */

static train_point merged(train_point a, train_point b) {
    double share = (double)b.weight / (double)(a.weight + b.weight);
    return (train_point){a.step + share * (b.step - a.step), a.value + share * (b.value - a.value),
                         a.weight + b.weight};
}

static void curve_add(train_curve *curve, size_t step, double value) {
    if (!isfinite(value)) return;
    train_point point = {(double)step, value, 1};
    if (curve->count && curve->points[curve->count - 1].weight < (size_t)1 << curve->n_halvings) {
        curve->points[curve->count - 1] = merged(curve->points[curve->count - 1], point);
        return;
    }
    if (curve->count == TRAIN_CURVE_POINTS) {
        curve->count /= 2;
        curve->n_halvings++;
        for (size_t i = 0; i < curve->count; i++)
            curve->points[i] = merged(curve->points[2 * i], curve->points[2 * i + 1]);
    }
    curve->points[curve->count++] = point;
}

void train_curve_range(const train_curve *curve, double *low, double *high) {
    for (size_t i = 0; i < curve->count; i++) {
        *low  = fmin(*low, curve->points[i].value);
        *high = fmax(*high, curve->points[i].value);
    }
}

static void keep_step(train_metrics *metrics, size_t step, double loss, double learning_rate, bool skipped) {
    curve_add(&metrics->loss, step, loss);
    curve_add(&metrics->learning_rate, step, learning_rate);
    metrics->n_skipped += skipped;
}

static void free_sample(train_sample_text *sample) {
    free(sample->prompt);
    free(sample->text);
}

static void keep_sample(train_metrics *metrics, size_t step, const char *prompt, const char *text) {
    train_sample_text sample = {step, strdup(prompt), strdup(text)};
    if (!sample.prompt || !sample.text) {
        free_sample(&sample);
        return;
    }
    if (metrics->n_samples == TRAIN_KEPT_SAMPLES) {
        free_sample(&metrics->samples[1]);
        memmove(&metrics->samples[1], &metrics->samples[2], (TRAIN_KEPT_SAMPLES - 2) * sizeof sample);
        metrics->n_samples--;
    }
    metrics->samples[metrics->n_samples++] = sample;
}

static void keep_timing(train_metrics *metrics, const char *name, const char *lane, double calls,
                        double milliseconds) {
    if (metrics->n_timings == TRAIN_KEPT_TIMINGS) return;
    size_t at = metrics->n_timings++;
    for (; at > 0 && metrics->timings[at - 1].milliseconds < milliseconds; at--)
        metrics->timings[at] = metrics->timings[at - 1];
    train_timing *timing = &metrics->timings[at];
    *timing              = (train_timing){.calls = calls, .milliseconds = milliseconds};
    snprintf(timing->name, sizeof timing->name, "%s", name);
    snprintf(timing->lane, sizeof timing->lane, "%s", lane);
}

/* ---- Reading the file back. ---- */

static const cJSON *member(const cJSON *line, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(line, key);
}

static double number(const cJSON *line, const char *key) {
    return cJSON_GetNumberValue(member(line, key));
}

static const char *string(const cJSON *line, const char *key) {
    const char *text = cJSON_GetStringValue(member(line, key));
    return text ? text : "";
}

static void keep_line(train_metrics *metrics, const cJSON *line) {
    double place = number(line, "step");
    if (!(place >= 0 && place < 0x1p53)) return;
    size_t step = (size_t)place;
    if (member(line, "loss"))
        keep_step(metrics, step, number(line, "loss"), number(line, "lr"), member(line, "skipped"));
    if (!member(line, "final")) curve_add(&metrics->val_loss, step, number(line, "val_loss"));
    if (member(line, "sample")) keep_sample(metrics, step, string(line, "prompt"), string(line, "sample"));

    const cJSON *timings = member(line, "timings"), *timing;
    if (timings) metrics->n_timings = 0;
    cJSON_ArrayForEach (timing, timings) {
        keep_timing(metrics, string(timing, "name"), string(timing, "lane"), number(timing, "calls"),
                    number(timing, "ms"));
    }
}

/* The step decides, so an edited file loses nothing. Only for what follows that step's own line, such as a
 * validation, does it take the size to tell whether it came before the save or after. */
static bool is_after_save(const cJSON *line, size_t end_bytes, size_t saved_step, size_t saved_bytes) {
    double step = number(line, "step");
    return step > (double)saved_step ||
           (step == (double)saved_step && !member(line, "loss") && end_bytes > saved_bytes);
}

/* Returns the size of the whole lines from before the save. */
static size_t read_lines(train_metrics *metrics, size_t saved_step, size_t saved_bytes) {
    char  *text     = NULL;
    size_t capacity = 0, size_bytes = 0;
    rewind(metrics->file);
    for (bool is_kept = true; is_kept;) {
        ssize_t length = getline(&text, &capacity, metrics->file);
        if (length <= 0 || text[length - 1] != '\n') break;
        cJSON *line = cJSON_Parse(text);
        is_kept     = !is_after_save(line, size_bytes + (size_t)length, saved_step, saved_bytes);
        if (is_kept) {
            keep_line(metrics, line);
            size_bytes += (size_t)length;
        }
        cJSON_Delete(line);
    }
    free(text);
    return size_bytes;
}

int train_metrics_open(train_metrics *metrics, const char *path, size_t saved_step, size_t saved_bytes) {
    metrics->file = fopen(path, "a+e");
    if (metrics->file &&
        ftruncate(fileno(metrics->file), (off_t)read_lines(metrics, saved_step, saved_bytes)) == 0 &&
        fseeko(metrics->file, 0, SEEK_END) == 0)
        return CLI_DONE;
    return cli_fail("%s: cannot write: %s", path, strerror(errno));
}

void train_metrics_close(train_metrics *metrics) {
    if (metrics->file) fclose(metrics->file);
    metrics->file = NULL;
    for (; metrics->n_samples; metrics->n_samples--)
        free_sample(&metrics->samples[metrics->n_samples - 1]);
}

size_t train_metrics_sync(train_metrics *metrics) {
    if (!metrics->file) return 0;
    fsync(fileno(metrics->file));
    off_t size_bytes = lseek(fileno(metrics->file), 0, SEEK_END);
    return size_bytes < 0 ? 0 : (size_t)size_bytes;
}

/* ---- Writing. A line that cannot be written is no reason to stop: the stream keeps its error flag. ---- */

static cli_json begin_line(train_metrics *metrics, size_t step) {
    cli_json json = cli_json_begin(metrics->file);
    cli_json_size(&json, "step", step);
    return json;
}

static void end_line(cli_json *json) {
    cli_json_end(json);
    fflush(json->stream);
}

static double thousandths(double value) {
    return round(1e3 * value) / 1e3;
}

void train_metrics_step(train_metrics *metrics, const ag_step_result *result, double elapsed_seconds) {
    keep_step(metrics, result->step, result->loss, result->learning_rate, result->skipped);
    if (!metrics->file) return;
    cli_json json = begin_line(metrics, result->step);
    cli_json_number(&json, "loss", result->loss);
    cli_json_number(&json, "lr", result->learning_rate);
    cli_json_number(&json, "grad_norm", result->gradient_norm);
    if (result->loss_scale != 1) cli_json_number(&json, "loss_scale", result->loss_scale);
    if (result->skipped) cli_json_bool(&json, "skipped", true);
    cli_json_number(&json, "ms", thousandths(1e3 * result->seconds));
    cli_json_number(&json, "seconds", thousandths(elapsed_seconds));
    end_line(&json);
}

/* The final one scores more windows than the others, so it is not a point of their curve. */
void train_metrics_validation(train_metrics *metrics, size_t step, double loss, size_t n_tokens,
                              bool is_final) {
    if (!is_final) curve_add(&metrics->val_loss, step, loss);
    if (!metrics->file) return;
    cli_json json = begin_line(metrics, step);
    cli_json_number(&json, "val_loss", loss);
    cli_json_size(&json, "val_tokens", n_tokens);
    if (is_final) cli_json_bool(&json, "final", true);
    end_line(&json);
}

void train_metrics_sample(train_metrics *metrics, size_t step, const char *prompt, const char *text) {
    keep_sample(metrics, step, prompt, text);
    if (!metrics->file) return;
    cli_json json = begin_line(metrics, step);
    cli_json_string(&json, "prompt", prompt);
    cli_json_string(&json, "sample", text);
    end_line(&json);
}

void train_metrics_timings(train_metrics *metrics, size_t step, const ag_trainer *trainer,
                           size_t n_timed_steps) {
    ag_timing timing   = AG_INIT(ag_timing);
    metrics->n_timings = 0;
    for (size_t i = 0; ag_trainer_timing(trainer, i, &timing); i++)
        keep_timing(metrics, timing.name, timing.lane, (double)timing.calls / (double)n_timed_steps,
                    1e3 * timing.seconds / (double)n_timed_steps);
    if (!metrics->file) return;
    cli_json json = begin_line(metrics, step);
    cli_json_open(&json, "timings", '[');
    for (size_t i = 0; i < metrics->n_timings; i++) {
        cli_json_open(&json, NULL, '{');
        cli_json_string(&json, "name", metrics->timings[i].name);
        cli_json_string(&json, "lane", metrics->timings[i].lane);
        cli_json_number(&json, "calls", thousandths(metrics->timings[i].calls));
        cli_json_number(&json, "ms", thousandths(metrics->timings[i].milliseconds));
        cli_json_close(&json, '}');
    }
    cli_json_close(&json, ']');
    end_line(&json);
}
