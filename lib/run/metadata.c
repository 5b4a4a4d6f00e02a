/* The note of a run's checkpoint: one JSON object with the run's state and the settings that it was made
 * under. Its keys are a part of the checkpoint format. */
#include "run/run.h"

#include "base/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOT_SET "not set"

/* ---- The state ---- */

typedef struct field {
    const char *key;
    size_t      offset;
    bool        is_count;    /* a size_t; otherwise a double */
    bool        is_optional; /* anegrad 0.1.0 did not write it */
} field;

#define FIELD(key, member, is_optional)                \
    {                                                  \
        key, offsetof(ag__run_state, member),          \
            _Generic((ag__run_state){0}.member, size_t \
                     : true, double                    \
                     : false),                         \
            is_optional                                \
    }

static const field fields[] = {
    FIELD("step", step, false),
    FIELD("steps", steps, false),
    FIELD("seconds", seconds, false),
    FIELD("loss", loss, false),
    FIELD("metrics_bytes", metrics_bytes, false),
    FIELD("validated_step", validated_step, false),
    FIELD("next_validation", next_validation, false),
    FIELD("best_step", best_step, false),
    FIELD("best_loss", best_loss, false),
    FIELD("smooth_loss", smooth_loss, false),
    FIELD("lowest_smooth_loss", lowest_smooth_loss, false),
    FIELD("trouble", bad_steps, false),
    FIELD("calm_step", last_good_step, false),
    FIELD("warmup", warmup, true),
    FIELD("interim_model", has_interim_model, true),
};

/* ---- The settings. They are compared as text, which is also how a message shows them. ---- */

typedef struct setting {
    const char    *flag;
    bool           orders_data;
    ag__short_text value;
} setting;

enum { N_SETTINGS = 13 };

typedef struct setting_list {
    setting items[N_SETTINGS];
} setting_list;

static ag__short_text whole(uint64_t value) {
    ag__short_text digits;
    snprintf(digits.text, sizeof digits.text, "%" PRIu64, value);
    return digits;
}

/* In the convention of the options: 0 is the default, and AG_ZERO is zero. */
static ag__short_text recipe(double value) {
    return value == 0 ? (ag__short_text){"the default"} : ag__number_text(fmax(value, 0));
}

static setting_list list_settings(const ag__run_settings *settings) {
    const ag_trainer_options *trainer = &settings->trainer;
    ag__short_text            not_set = {NOT_SET}, budget = not_set;
    if (settings->budget_seconds > 0)
        snprintf(budget.text, sizeof budget.text, "%.30ss", ag__number_text(settings->budget_seconds).text);
    return (setting_list){{
        {"--seq", true, whole(trainer->seq)},
        {"--batch x --accum", true, whole(settings->step_windows)},
        {"--seed", true, whole(settings->seed)},
        {"--val-fraction", true,
         isnan(settings->val_fraction) ? not_set : ag__number_text(settings->val_fraction)},
        {"--steps", false, trainer->steps < AG__RUN_MAX_STEPS ? whole(trainer->steps) : not_set},
        {"--time", false, budget},
        {"--lr", false, recipe(trainer->learning_rate)},
        {"--warmup", false, recipe((double)trainer->warmup)},
        {"--clip", false, recipe(trainer->clip)},
        {"--weight-decay", false, recipe(trainer->weight_decay)},
        {"--beta1", false, recipe(trainer->beta1)},
        {"--beta2", false, recipe(trainer->beta2)},
        {"--dpo-beta", false, settings->dpo_beta > 0 ? ag__number_text(settings->dpo_beta) : not_set},
    }};
}

static ag__short_text fingerprint(const ag_run *run) {
    ag__short_text digits;
    snprintf(digits.text, sizeof digits.text, "%016" PRIx64, run->data.fingerprint);
    return digits;
}

/* Those that --train-only has frozen. What an adapter freezes is part of the checkpoint's model. */
static size_t count_frozen(const ag_run *run) {
    return run->plan.estimate.n_params - run->plan.estimate.n_trainable;
}

/* ---- Writing ---- */

static void append_number(ag__string *json, const char *key, double value) {
    ag__string_printf(json, "%s\"%s\": ", json->length ? ", " : "{", key);
    ag__json_append_number(json, value);
}

/* Neither string needs an escape. */
static void append_text(ag__string *json, const char *key, const char *value) {
    ag__string_printf(json, ", \"%s\": \"%s\"", key, value);
}

ag_status ag__run_write_metadata(const ag_run *run, char **text) {
    ag__string json = {0};
    for (size_t i = 0; i < AG__COUNT(fields); i++) {
        const void *value = (const char *)&run->state + fields[i].offset;
        append_number(&json, fields[i].key,
                      fields[i].is_count ? (double)*(const size_t *)value : *(const double *)value);
    }
    append_number(&json, "data_tokens", (double)run->data.n_tokens);
    append_number(&json, "train_windows", (double)run->data.n_train_windows);
    append_number(&json, "reader_version", (double)run->data.reader_version);
    if (!run->model->graph->lora.rank) append_number(&json, "frozen_values", (double)count_frozen(run));
    append_text(&json, "data_fingerprint", fingerprint(run).text);
    if (run->data.prompt_format) append_text(&json, "prompt_format", run->data.prompt_format);
    if (run->settings.prompt_choice) append_text(&json, "prompt_choice", run->settings.prompt_choice);
    setting_list current = list_settings(&run->settings);
    for (size_t i = 0; i < N_SETTINGS; i++)
        append_text(&json, current.items[i].flag, current.items[i].value.text);
    ag__string_printf(&json, "}\n");
    return ag__string_finish(&json, text);
}

/* ---- Reading ---- */

static bool read_field(const cJSON *json, const field *wanted, ag__run_state *state) {
    const cJSON *item  = cJSON_GetObjectItemCaseSensitive(json, wanted->key);
    void        *value = (char *)state + wanted->offset;
    if (!item) return wanted->is_optional;
    if (wanted->is_count) return ag__json_as_size(item, value);
    *(double *)value = cJSON_GetNumberValue(item);
    return cJSON_IsNumber(item) || cJSON_IsNull(item);
}

static const char *saved_text(const cJSON *json, const char *key, const char *fallback) {
    const char *text = cJSON_GetStringValue(ag__json_get(json, key));
    return text ? text : fallback;
}

ag_status ag__run_read_metadata(const char *text, cJSON **json, ag__run_origin *origin) {
    ag_status status = ag__json_parse(&(ag__json_source){.name = "note"}, text, strlen(text), json);
    if (status != AG_OK) return status == AG_ERR_MEMORY ? status : AG_ERR_INVALID;
    ag__run_origin read     = {.state.warmup = AG__RUN_DEFAULT_WARMUP, .reader_version = 1};
    bool           is_whole = cJSON_IsObject(*json);
    for (size_t i = 0; is_whole && i < AG__COUNT(fields); i++)
        is_whole = read_field(*json, &fields[i], &read.state);
    if (!is_whole || !(read.state.seconds >= 0) || !read.state.step) return AG_ERR_INVALID;
    if (ag__json_size(*json, "reader_version", &read.reader_version) != AG_OK) return AG_ERR_INVALID;
    snprintf(read.prompt_choice, sizeof read.prompt_choice, "%s", saved_text(*json, "prompt_choice", ""));
    *origin = read;
    return AG_OK;
}

/* ---- Comparing ---- */

static ag_status refuse_other_data(const ag_run *run, const cJSON *json) {
    const char *format = saved_text(json, "prompt_format", NULL), *name = run->settings.data_name;
    double      n_tokens = cJSON_GetNumberValue(ag__json_get(json, "data_tokens"));
    if (format && run->data.prompt_format && strcmp(format, run->data.prompt_format) != 0)
        return AG__FAIL(AG_ERR_INVALID, "--prompt-format was %s and is now %s, which would change the data",
                        format, run->data.prompt_format);
    if (n_tokens == (double)run->data.n_tokens)
        return AG__FAIL(
            AG_ERR_INVALID,
            "the data or its tokenizer has changed: %s gives as many tokens as before, but not the "
            "same ones",
            name);
    return AG__FAIL(AG_ERR_INVALID,
                    "the data or its tokenizer has changed: %s gives %s tokens, not the %s of before", name,
                    ag__count_text((double)run->data.n_tokens).text, ag__count_text(n_tokens).text);
}

/* A data set that the caller opened has no --val-fraction, so the size of the training part is compared too.
 */
ag_status ag__run_refuse_changes(const ag_run *run, const cJSON *json) {
    setting_list current = list_settings(&run->settings);
    for (const setting *now = current.items; now < current.items + N_SETTINGS; now++) {
        const char *before   = saved_text(json, now->flag, NOT_SET);
        bool        is_known = strcmp(before, NOT_SET) != 0 && strcmp(now->value.text, NOT_SET) != 0;
        if (now->orders_data && is_known && strcmp(before, now->value.text) != 0)
            return AG__FAIL(AG_ERR_INVALID,
                            "%s was %s and is now %s, which would change the order of the data", now->flag,
                            before, now->value.text);
    }
    if (strcmp(saved_text(json, "data_fingerprint", ""), fingerprint(run).text) != 0)
        return refuse_other_data(run, json);
    bool was_dpo = strcmp(saved_text(json, "--dpo-beta", NOT_SET), NOT_SET) != 0;
    if (was_dpo != (run->settings.dpo_beta > 0))
        return AG__FAIL(AG_ERR_INVALID,
                        "--objective was %s and is now %s; a new run can start from this one's --adapter",
                        was_dpo ? "dpo" : "sft", was_dpo ? "sft" : "dpo");
    size_t n_frozen, n_windows;
    if (!run->model->graph->lora.rank && ag__json_as_size(ag__json_get(json, "frozen_values"), &n_frozen) &&
        n_frozen != count_frozen(run))
        return AG__FAIL(
            AG_ERR_INVALID, "--train-only or the model has changed: %s values were frozen, and now %s are",
            ag__count_text((double)n_frozen).text, ag__count_text((double)count_frozen(run)).text);
    if (!ag__json_as_size(ag__json_get(json, "train_windows"), &n_windows) ||
        n_windows == run->data.n_train_windows)
        return AG_OK;
    return AG__FAIL(AG_ERR_INVALID,
                    "the held-out part has changed: an epoch had %zu windows, and now has %zu", n_windows,
                    run->data.n_train_windows);
}

void ag__run_log_recipe_changes(const ag_run *run, const cJSON *json) {
    setting_list current = list_settings(&run->settings);
    for (const setting *now = current.items; now < current.items + N_SETTINGS; now++) {
        const char *before = saved_text(json, now->flag, NOT_SET);
        if (!now->orders_data && strcmp(before, now->value.text) != 0)
            ag__notice(&run->log, "%s was %s and is now %s", now->flag, before, now->value.text);
    }
}

ag_status ag__run_compare_ranks(const ag_run *run) {
    setting_list current = list_settings(&run->settings);
    for (size_t i = 0; i < N_SETTINGS; i++)
        AG__TRY(ag_exchange_compare(run->exchange, current.items[i].flag, current.items[i].value.text));
    char data[128];
    snprintf(data, sizeof data, "%s tokens with the hash %s", ag__count_text((double)run->data.n_tokens).text,
             fingerprint(run).text);
    return ag_exchange_compare(run->exchange, "the data", data);
}
