#include "run/metrics.h"

#include "base/file.h"
#include "base/json.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- The summary ---- */

static ag__curve_point merged(ag__curve_point a, ag__curve_point b) {
    double share = (double)b.weight / (double)(a.weight + b.weight);
    return (ag__curve_point){a.step + share * (b.step - a.step), a.value + share * (b.value - a.value),
                             a.weight + b.weight};
}

static void curve_add(ag__curve *curve, size_t step, double value) {
    if (!isfinite(value)) return;
    ag__curve_point point = {(double)step, value, 1};
    curve->latest         = value;
    if (curve->count && curve->points[curve->count - 1].weight < (size_t)1 << curve->n_halvings) {
        curve->points[curve->count - 1] = merged(curve->points[curve->count - 1], point);
        return;
    }
    if (curve->count == AG__CURVE_POINTS) {
        curve->count /= 2;
        curve->n_halvings++;
        for (size_t i = 0; i < curve->count; i++)
            curve->points[i] = merged(curve->points[2 * i], curve->points[2 * i + 1]);
    }
    curve->points[curve->count++] = point;
}

void ag__curve_range(const ag__curve *curve, double *low, double *high) {
    for (size_t i = 0; i < curve->count; i++) {
        *low  = fmin(*low, curve->points[i].value);
        *high = fmax(*high, curve->points[i].value);
    }
}

static void keep_step(ag__metrics *metrics, size_t step, double loss, double learning_rate, bool skipped) {
    curve_add(&metrics->loss, step, loss);
    curve_add(&metrics->learning_rate, step, learning_rate);
    metrics->n_skipped += skipped;
}

static void free_sample(ag__sample_text *sample) {
    free(sample->prompt);
    free(sample->text);
}

static void keep_sample(ag__metrics *metrics, size_t step, const char *prompt, const char *text) {
    ag__sample_text sample = {step, ag__format("%s", prompt), ag__format("%s", text)};
    if (!sample.prompt || !sample.text) {
        free_sample(&sample);
        return;
    }
    if (metrics->n_samples == AG__KEPT_SAMPLES) {
        free_sample(&metrics->samples[1]);
        memmove(&metrics->samples[1], &metrics->samples[2], (AG__KEPT_SAMPLES - 2) * sizeof sample);
        metrics->n_samples--;
    }
    metrics->samples[metrics->n_samples++] = sample;
}

static void replace_text(char **kept, const char *text) {
    free(*kept);
    *kept = text ? ag__format("%s", text) : NULL;
}

static void keep_answer(ag__metrics *metrics, size_t step, size_t index, const char *prompt,
                        const char *expected, const char *text) {
    if (index >= AG__KEPT_ANSWERS) return;
    ag__answer *answer = &metrics->answers[index];
    replace_text(&answer->expected, expected);
    replace_text(&answer->prompt, answer->expected ? prompt : NULL);
    replace_text(step ? &answer->after : &answer->before, text);
}

/* The first and the last validation score more windows than the others, so they are no points of their curve.
 */
static void keep_validation(ag__metrics *metrics, size_t step, double loss, ag__validation_kind kind) {
    if (kind == AG__VALIDATION || kind == AG__BEST_VALIDATION) curve_add(&metrics->val_loss, step, loss);
    if (kind != AG__INITIAL_VALIDATION) return;
    metrics->has_initial_loss = true;
    metrics->initial_loss     = loss;
}

static void keep_timing(ag__metrics *metrics, const char *name, const char *lane, double calls,
                        double milliseconds) {
    if (metrics->n_timings == AG__KEPT_TIMINGS) return;
    size_t at = metrics->n_timings++;
    for (; at > 0 && metrics->timings[at - 1].milliseconds < milliseconds; at--)
        metrics->timings[at] = metrics->timings[at - 1];
    ag__task_timing *timing = &metrics->timings[at];
    *timing                 = (ag__task_timing){.calls = calls, .milliseconds = milliseconds};
    snprintf(timing->name, sizeof timing->name, "%s", name);
    snprintf(timing->lane, sizeof timing->lane, "%s", lane);
}

/* ---- Reading the file back ---- */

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

static void keep_line(ag__metrics *metrics, const cJSON *line) {
    double place = number(line, "step");
    if (!(place >= 0 && place < 0x1p53)) return;
    size_t step = (size_t)place;
    if (member(line, "loss"))
        keep_step(metrics, step, number(line, "loss"), number(line, "lr"), member(line, "skipped"));
    if (!member(line, "final"))
        keep_validation(metrics, step, number(line, "val_loss"),
                        member(line, "initial") ? AG__INITIAL_VALIDATION : AG__VALIDATION);
    size_t index;
    if (ag__json_as_size(member(line, "example"), &index))
        keep_answer(metrics, step, index, string(line, "prompt"), string(line, "expected"),
                    string(line, "answer"));
    if (member(line, "sample")) keep_sample(metrics, step, string(line, "prompt"), string(line, "sample"));

    const cJSON *timings = member(line, "timings"), *timing;
    if (timings) metrics->n_timings = 0;
    cJSON_ArrayForEach (timing, timings) {
        keep_timing(metrics, string(timing, "name"), string(timing, "lane"), number(timing, "calls"),
                    number(timing, "ms"));
    }
}

/* The step decides, so an edited file loses nothing. Only for what follows that step's own line, such as a
 * validation, does it take the size to tell whether it came before the checkpoint or after. */
static bool is_after(const cJSON *line, size_t end_bytes, ag__metrics_mark mark) {
    double step = number(line, "step");
    return step > (double)mark.step ||
           (step == (double)mark.step && !member(line, "loss") && end_bytes > mark.size_bytes);
}

/* anegrad 0.1.0 did not mark its best validations, so the loss is compared too. */
static bool is_best(const cJSON *line, double best_loss) {
    return member(line, "best") || (!member(line, "final") && number(line, "val_loss") < best_loss);
}

static ag_status read_lines(ag__metrics *metrics, const ag__mapping *file, ag__metrics_mark mark,
                            bool *has_later_best) {
    const char *text    = (const char *)file->data;
    bool        is_kept = true;
    for (size_t start = 0, end; start < file->size_bytes; start = end) {
        const char *newline = memchr(text + start, '\n', file->size_bytes - start);
        if (!newline) break;
        end = (size_t)(newline - text) + 1;
        cJSON *line;
        if (ag__json_parse(&(ag__json_source){.name = "metrics"}, text + start, end - start, &line) ==
            AG_ERR_MEMORY)
            return AG_ERR_MEMORY;
        is_kept = is_kept && !is_after(line, end, mark);
        if (is_kept) {
            keep_line(metrics, line);
            metrics->kept_bytes = end;
        }
        *has_later_best |= !is_kept && is_best(line, mark.best_loss);
        cJSON_Delete(line);
        if (start >> 20 != end >> 20) ag__mapped_pages_release(text, end); /* a long run's file is large */
    }
    return AG_OK;
}

ag_status ag__metrics_open(ag__metrics *metrics, const char *path, ag__metrics_mark mark,
                           bool *has_later_best) {
    *has_later_best = false;
    snprintf(metrics->path.text, sizeof metrics->path.text, "%s", path);
    metrics->descriptor = ag__run_open_file(path, O_RDWR | O_CREAT | O_APPEND);
    if (metrics->descriptor < 0) return AG__FILE_ERROR(path, "write", errno);
    if (mark.step == 0) return AG_OK;
    ag__mapping file;
    AG__TRY(ag__file_map(path, &file));
    ag_status status = read_lines(metrics, &file, mark, has_later_best);
    ag__file_unmap(&file);
    return status;
}

ag_status ag__metrics_cut(ag__metrics *metrics) {
    if (ftruncate(metrics->descriptor, (off_t)metrics->kept_bytes) == 0) return AG_OK;
    return AG__FILE_ERROR(metrics->path.text, "write", errno);
}

void ag__metrics_close(ag__metrics *metrics) {
    if (metrics->descriptor >= 0) close(metrics->descriptor);
    metrics->descriptor = -1;
    for (; metrics->n_samples; metrics->n_samples--)
        free_sample(&metrics->samples[metrics->n_samples - 1]);
    for (size_t i = 0; i < AG__KEPT_ANSWERS; i++) {
        keep_answer(metrics, 0, i, NULL, NULL, NULL);
        replace_text(&metrics->answers[i].after, NULL);
    }
}

/* ---- Writing ---- */

/* The file was deleted, or an editor has put a copy in its place. The open one still has every line. */
static void restore_file(ag__metrics *metrics) {
    ag__writer writer;
    if (ag__writer_open(&writer, metrics->path.text) != AG_OK) return;
    char    piece[16384];
    ssize_t length;
    for (off_t at = 0; (length = pread(metrics->descriptor, piece, sizeof piece, at)) > 0; at += length)
        ag__writer_write(&writer, piece, (size_t)length);
    if (ag__writer_commit(&writer) != AG_OK) return;
    int descriptor = ag__run_open_file(metrics->path.text, O_RDWR | O_APPEND);
    if (descriptor < 0) return;
    close(metrics->descriptor);
    metrics->descriptor = descriptor;
}

size_t ag__metrics_sync(ag__metrics *metrics) {
    if (metrics->descriptor < 0) return 0;
    if (!ag__run_file_is_at(metrics->descriptor, metrics->path.text)) restore_file(metrics);
    fsync(metrics->descriptor);
    off_t size_bytes = lseek(metrics->descriptor, 0, SEEK_END);
    return size_bytes < 0 ? 0 : (size_t)size_bytes;
}

static ag__string begin_line(size_t step) {
    ag__string line = {0};
    ag__string_printf(&line, "{\"step\": %zu", step);
    return line;
}

static void put_number(ag__string *line, const char *key, double value) {
    ag__string_printf(line, ", \"%s\": ", key);
    ag__json_append_number(line, value);
}

static void put_text(ag__string *line, const char *key, const char *text) {
    ag__string_printf(line, ", \"%s\": ", key);
    ag__json_append_string(line, text, strlen(text));
}

static void put_flag(ag__string *line, const char *key, bool is_set) {
    if (is_set) ag__string_printf(line, ", \"%s\": true", key);
}

/* Returns 0 or an errno. What a full disk has taken of a line is removed again, so the file stays JSON. */
static int append(int descriptor, const ag__string *line) {
    for (size_t done = 0; done < line->length;) {
        ssize_t written = write(descriptor, line->data + done, line->length - done);
        int     number  = errno;
        if (written >= 0) done += (size_t)written;
        if (written >= 0 || number == EINTR) continue;
        return ftruncate(descriptor, lseek(descriptor, 0, SEEK_END) - (off_t)done) == 0 ? number : errno;
    }
    return 0;
}

static ag_status end_line(ag__metrics *metrics, ag__string *line) {
    ag__string_printf(line, "}\n");
    int number = metrics->descriptor < 0 ? 0 : line->failed ? ENOMEM : append(metrics->descriptor, line);
    free(line->data);
    metrics->has_failed |= number != 0;
    if (number == ENOMEM) return AG__NO_MEMORY();
    return number ? AG__FILE_ERROR(metrics->path.text, "write", number) : AG_OK;
}

static double thousandths(double value) {
    return round(1e3 * value) / 1e3;
}

void ag__metrics_add_step(ag__metrics *metrics, const ag_step_result *result, double elapsed_seconds) {
    keep_step(metrics, result->step, result->loss, result->learning_rate, result->skipped);
    ag__string line = begin_line(result->step);
    put_number(&line, "loss", result->loss);
    put_number(&line, "lr", result->learning_rate);
    put_number(&line, "grad_norm", result->gradient_norm);
    if (result->loss_scale != 1) put_number(&line, "loss_scale", result->loss_scale);
    put_flag(&line, "skipped", result->skipped);
    put_number(&line, "ms", thousandths(1e3 * result->seconds));
    put_number(&line, "seconds", thousandths(elapsed_seconds));
    end_line(metrics, &line);
}

ag_status ag__metrics_add_validation(ag__metrics *metrics, size_t step, const ag__run_score *score,
                                     ag__validation_kind kind) {
    keep_validation(metrics, step, score->loss, kind);
    ag__string line = begin_line(step);
    put_number(&line, "val_loss", score->loss);
    put_number(&line, "val_tokens", (double)score->n_tokens);
    if (!isnan(score->preference_accuracy))
        put_number(&line, "preference_accuracy", score->preference_accuracy);
    put_flag(&line, "best", kind == AG__BEST_VALIDATION);
    put_flag(&line, "initial", kind == AG__INITIAL_VALIDATION);
    put_flag(&line, "final", kind == AG__FINAL_VALIDATION);
    return end_line(metrics, &line);
}

void ag__metrics_add_sample(ag__metrics *metrics, size_t step, const char *prompt, const char *text) {
    keep_sample(metrics, step, prompt, text);
    ag__string line = begin_line(step);
    put_text(&line, "prompt", prompt);
    put_text(&line, "sample", text);
    end_line(metrics, &line);
}

void ag__metrics_add_answer(ag__metrics *metrics, size_t step, size_t index, const char *prompt,
                            const char *expected, const char *answer) {
    keep_answer(metrics, step, index, prompt, expected, answer);
    ag__string line = begin_line(step);
    put_number(&line, "example", (double)index);
    put_text(&line, "prompt", prompt);
    put_text(&line, "expected", expected);
    put_text(&line, "answer", answer);
    end_line(metrics, &line);
}

void ag__metrics_add_timings(ag__metrics *metrics, size_t step, const ag_trainer *trainer,
                             size_t n_timed_steps) {
    ag_timing timing   = AG_INIT(ag_timing);
    metrics->n_timings = 0;
    for (size_t i = 0; ag_trainer_timing(trainer, i, &timing); i++)
        keep_timing(metrics, timing.name, timing.lane, (double)timing.calls / (double)n_timed_steps,
                    1e3 * timing.seconds / (double)n_timed_steps);
    ag__string line = begin_line(step);
    ag__string_printf(&line, ", \"timings\": [");
    for (size_t i = 0; i < metrics->n_timings; i++) {
        const ag__task_timing *kept = &metrics->timings[i];
        ag__string_printf(&line, "%s{\"name\": ", i ? ", " : "");
        ag__json_append_string(&line, kept->name, strlen(kept->name));
        put_text(&line, "lane", kept->lane);
        put_number(&line, "calls", thousandths(kept->calls));
        put_number(&line, "ms", thousandths(kept->milliseconds));
        ag__string_printf(&line, "}");
    }
    ag__string_printf(&line, "]");
    end_line(metrics, &line);
}
