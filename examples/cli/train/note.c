/* A checkpoint's note: one JSON object with the run's state and the flags that it was made under. Its
 * keys are a part of the checkpoint format. */
#include "run.h"
#include "units.h"

#include <cjson/cJSON.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct field {
    const char *key;
    size_t      offset;
    bool        is_count; /* a size_t; otherwise a double */
} field;

#define FIELD(name) \
    { #name, offsetof(train_state, name), _Generic((train_state){0}.name, size_t : true, double : false) }

static const field fields[] = {
    FIELD(step),
    FIELD(steps),
    FIELD(seconds),
    FIELD(loss),
    FIELD(metrics_bytes),
    FIELD(validated_step),
    FIELD(next_validation),
    FIELD(best_step),
    FIELD(best_loss),
    FIELD(smooth_loss),
    FIELD(lowest_smooth_loss),
    FIELD(trouble),
    FIELD(calm_step),
};

/* Flags are compared as text, which is also how a message shows them. */
typedef struct setting {
    const char *flag;
    bool        orders_data;
    char        value[32];
} setting;

enum { N_SETTINGS = 12 };

typedef struct settings {
    setting items[N_SETTINGS];
} settings;

static setting whole_setting(const char *flag, bool orders_data, uint64_t value) {
    setting made = {flag, orders_data, ""};
    snprintf(made.value, sizeof made.value, "%" PRIu64, value);
    return made;
}

/* Of a value in the library's convention: 0 is the default and AG_ZERO is zero. */
static setting recipe_setting(const char *flag, double value) {
    setting made = {flag, false, "the default"};
    if (value != 0) snprintf(made.value, sizeof made.value, "%.15g", fmax(value, 0));
    return made;
}

static settings current_settings(const train_run *run) {
    const train_options      *options  = &run->options;
    const ag_trainer_options *trainer  = &options->trainer;
    setting                   held_out = {"--val-fraction", true, ""}, budget = {"--time", false, "not set"};
    setting                   steps = {"--steps", false, "not set"};
    snprintf(held_out.value, sizeof held_out.value, "%.15g", options->val_fraction);
    if (options->budget_seconds > 0)
        snprintf(budget.value, sizeof budget.value, "%.15gs", options->budget_seconds);
    if (trainer->steps < TRAIN_MAX_STEPS) steps = whole_setting("--steps", false, trainer->steps);
    return (settings){{
        whole_setting("--seq", true, trainer->seq),
        whole_setting("--batch x --accum", true, train_step_windows(run)),
        whole_setting("--seed", true, options->model.seed),
        held_out,
        steps,
        budget,
        recipe_setting("--lr", trainer->learning_rate),
        recipe_setting("--warmup", (double)trainer->warmup),
        recipe_setting("--clip", trainer->clip),
        recipe_setting("--weight-decay", trainer->weight_decay),
        recipe_setting("--beta1", trainer->beta1),
        recipe_setting("--beta2", trainer->beta2),
    }};
}

static train_words fingerprint(const train_run *run) {
    train_words words;
    snprintf(words.text, sizeof words.text, "%016" PRIx64, run->data.fingerprint);
    return words;
}

char *train_write_note(const train_run *run) {
    char  *note = NULL;
    size_t length;
    FILE  *stream = open_memstream(&note, &length);
    if (!stream) return NULL;
    cli_json json = cli_json_begin(stream);
    for (size_t i = 0; i < CLI_COUNT(fields); i++) {
        const void *value = (const char *)&run->state + fields[i].offset;
        if (fields[i].is_count)
            cli_json_size(&json, fields[i].key, *(const size_t *)value);
        else
            cli_json_number(&json, fields[i].key, *(const double *)value);
    }
    cli_json_size(&json, "data_tokens", run->data.n_tokens);
    cli_json_string(&json, "data_fingerprint", fingerprint(run).text);
    settings current = current_settings(run);
    for (size_t i = 0; i < N_SETTINGS; i++)
        cli_json_string(&json, current.items[i].flag, current.items[i].value);
    cli_json_end(&json);
    bool failed = ferror(stream);
    if (fclose(stream) == 0 && !failed) return note;
    free(note);
    return NULL;
}

static bool read_field(const cJSON *json, const field *wanted, train_state *state) {
    const cJSON *item   = cJSON_GetObjectItemCaseSensitive(json, wanted->key);
    double       number = cJSON_GetNumberValue(item);
    void        *value  = (char *)state + wanted->offset;
    if (!wanted->is_count) {
        *(double *)value = number;
        return cJSON_IsNumber(item) || cJSON_IsNull(item);
    }
    if (!(number >= 0 && number < 0x1p53)) return false;
    *(size_t *)value = (size_t)number;
    return true;
}

bool train_read_note(const char *note, train_state *state) {
    cJSON *json     = cJSON_Parse(note);
    bool   is_whole = true;
    for (size_t i = 0; i < CLI_COUNT(fields); i++)
        is_whole &= read_field(json, &fields[i], state);
    cJSON_Delete(json);
    return is_whole && state->seconds >= 0;
}

static const char *saved_text(const cJSON *json, const char *key) {
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(json, key));
    return text ? text : "not set";
}

static int compare_data(const train_run *run, const cJSON *json) {
    if (strcmp(saved_text(json, "data_fingerprint"), fingerprint(run).text) == 0) return CLI_DONE;
    const cli_list *data     = &run->options.data;
    double          before   = cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(json, "data_tokens"));
    char            how[128] = "as many tokens as before, but not the same ones";
    if (before != (double)run->data.n_tokens)
        snprintf(how, sizeof how, "%s tokens, not the %s of before",
                 train_count((double)run->data.n_tokens).text, train_count(before).text);
    return cli_fail("cannot resume %s: the data or its tokenizer has changed: %s%s gives %s", run->out,
                    data->items[0], data->count > 1 ? ", with the rest of --data," : "", how);
}

static int compare_settings(const train_run *run, const cJSON *json, bool orders_data) {
    settings current = current_settings(run);
    for (size_t i = 0; i < N_SETTINGS; i++) {
        const setting *now    = &current.items[i];
        const char    *before = saved_text(json, now->flag);
        if (now->orders_data != orders_data || strcmp(before, now->value) == 0) continue;
        if (orders_data)
            return cli_fail(
                "cannot resume %s: %s was %s and is now %s, which would change the order of the data",
                run->out, now->flag, before, now->value);
        train_say(run, "%s was %s and is now %s", now->flag, before, now->value);
    }
    return CLI_DONE;
}

int train_compare_note(const train_run *run, const char *note) {
    cJSON *json   = cJSON_Parse(note);
    int    status = compare_settings(run, json, true);
    if (status == CLI_DONE) status = compare_data(run, json);
    if (status == CLI_DONE) status = compare_settings(run, json, false);
    cJSON_Delete(json);
    return status;
}

int train_compare_ranks(const train_run *run) {
    settings  current = current_settings(run);
    ag_status status  = AG_OK;
    for (size_t i = 0; i < N_SETTINGS && status == AG_OK; i++)
        status = ag_exchange_compare(run->exchange, current.items[i].flag, current.items[i].value);
    char data[128];
    snprintf(data, sizeof data, "%s tokens with the hash %s", train_count((double)run->data.n_tokens).text,
             fingerprint(run).text);
    return cli_exit_status(status == AG_OK ? ag_exchange_compare(run->exchange, "the data", data) : status);
}
