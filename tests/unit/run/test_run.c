/* ag_run as a program uses it: its events, stopping and resuming, and what it refuses. */
#include "base/file.h"
#include "run/run.h"
#include "support/small_model.h"

#include <anegrad/checkpoint.h>

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct job {
    small_model        m;
    const char        *data;
    ag_trainer_options recipe;
    ag_run_options     options;
    ag_run            *run;

    char        history[512]; /* every event but steps and polls */
    size_t      n_steps, stop_step;
    const char *stop_activity;
} job;

static int on_event(void *user, const ag_run_event *event) {
    job   *j      = user;
    size_t length = strlen(j->history);
    if (event->kind == AG_RUN_WORKING)
        return j->stop_activity && event->step >= j->stop_step && strcmp(event->name, j->stop_activity) == 0;
    if (event->kind == AG_RUN_STEPPED) {
        assert_int_equal(event->result->step, event->step);
        j->n_steps++;
        return 0;
    }
    const char *name = event->kind == AG_RUN_BEGAN     ? "began"
                       : event->kind == AG_RUN_SAMPLED ? "sample"
                                                       : event->name;
    snprintf(j->history + length, sizeof j->history - length, "%s@%zu ", name, event->step);
    if (event->kind == AG_RUN_SAVED) assert_true(ag__is_file(event->path) || ag__is_folder(event->path));
    return 0;
}

static void open_job(job *j, const char *out) {
    char text[2000];
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = (char)('a' + i * i % 23);
    *j         = (job){small_model_open(&(small_setup){.vocab_size = 256, .n_layers = 1}),
                       .data = scratch_file("text.txt", text, sizeof text)};
    j->recipe  = (ag_trainer_options){sizeof j->recipe, .seq = SMALL_SEQ, .steps = 120, .warmup = 5};
    j->options = (ag_run_options){sizeof j->options, .out = scratch_path(out), .resume = 1, .data = &j->data,
                                  .n_data = 1};
    j->options.trainer       = &j->recipe;
    j->options.sample_tokens = 3;
    j->options.on_event      = on_event;
    j->options.on_event_user = j;
}

static ag_status train(job *j) {
    ag_status status = ag_run_create(j->m.model, &j->options, &j->run);
    return status == AG_OK ? ag_run_train(j->run) : status;
}

static ag_run_info describe(const job *j) {
    ag_run_info info = AG_INIT(ag_run_info);
    ag_run_describe(j->run, &info);
    return info;
}

static void close_job(job *j) {
    ag_run_destroy(j->run);
    small_model_close(&j->m);
}

static char *contents(const char *name, size_t *size_bytes) {
    char *data;
    assert_ok(ag__file_read(scratch_path(name), SIZE_MAX, &data, size_bytes));
    return data;
}

static void expect_same_file(const char *name, const char *other_name) {
    size_t size_bytes, other_bytes;
    char  *data = contents(name, &size_bytes), *other = contents(other_name, &other_bytes);
    assert_int_equal(size_bytes, other_bytes);
    assert_memory_equal(data, other, size_bytes);
    free(data);
    free(other);
}

static int train_unbroken(void **state) {
    (void)state;
    job j;
    open_job(&j, "unbroken");
    ag_status status = train(&j);
    close_job(&j);
    return status != AG_OK;
}

static void events_tell_the_whole_run_and_the_model_comes_before_the_last_validation(void **state) {
    (void)state;
    job j;
    open_job(&j, "events");
    j.options.save_every = 70;
    assert_ok(train(&j));
    assert_string_equal(j.history,
                        "began@0 checkpoint@70 val_loss@100 best@100 sample@100 val_loss@120 best@120 "
                        "checkpoint@120 model@120 final_val_loss@120 sample@120 ");
    ag_run_info info = describe(&j);
    assert_true(j.n_steps == 120 && info.step == 120 && info.model_step == 120 && info.val_tokens == 199);
    assert_string_equal(info.checkpoint, scratch_path("events/checkpoints/step-000000120.safetensors"));

    double steps[120], losses[120];
    assert_int_equal(ag_run_read_curve(j.run, "val_loss", steps, losses, 1), 2);
    assert_true(steps[0] == 100 && losses[0] > info.best_val_loss);
    assert_int_equal(ag_run_read_curve(j.run, "loss", steps, losses, 120), 120);
    assert_true(steps[119] == 120 && losses[119] == info.loss);
    assert_int_equal(ag_run_read_curve(j.run, "no such curve", steps, losses, 120), 0);
    assert_fails(ag_run_train(j.run), AG_ERR_INVALID, "only once");
    close_job(&j);
}

static void a_run_stops_in_any_activity_and_resumes_to_the_same_bytes(void **state) {
    (void)state;
    static const struct {
        const char *activity;
        size_t      step;
    } stops[] = {{"training", 37}, {"validating", 100}, {"sampling", 100}, {"saving a checkpoint", 120}};
    for (size_t i = 0; i < AG__COUNT(stops); i++) {
        job j;
        open_job(&j, "stopped");
        j.stop_activity = stops[i].activity;
        j.stop_step     = stops[i].step;
        assert_fails(train(&j), AG_ERR_CANCELLED, "interrupted");
        ag_run_info info = describe(&j);
        assert_true(info.checkpoint_step == stops[i].step && info.model_step == stops[i].step &&
                    !info.val_tokens);
        close_job(&j);
    }
    expect_same_file("stopped/model.safetensors", "unbroken/model.safetensors");
    expect_same_file("stopped/best/model.safetensors", "unbroken/best/model.safetensors");
}

static void a_data_set_of_the_callers_resumes_a_run_from_files_unless_it_holds_out_more(void **state) {
    (void)state;
    job j;
    open_job(&j, "own");
    j.stop_activity = "training";
    j.stop_step     = 20;
    assert_int_equal(train(&j), AG_ERR_CANCELLED);
    close_job(&j);

    for (int tenths = 2; tenths > 0; tenths--) {
        open_job(&j, "own");
        ag_dataset        *dataset;
        ag_dataset_options reading = {sizeof reading, .seq = SMALL_SEQ, .val_fraction = tenths / 10.0};
        assert_ok(ag_dataset_open(&j.data, 1, &reading, &dataset));
        j.options.dataset = dataset;
        j.options.n_data = j.recipe.seq = 0;
        if (tenths == 2) {
            assert_fails(train(&j), AG_ERR_INVALID, "the held-out part has changed");
            assert_string_equal(j.history, "");
        } else {
            assert_ok(train(&j));
        }
        close_job(&j);
        ag_dataset_destroy(dataset);
    }
    expect_same_file("own/model.safetensors", "unbroken/model.safetensors");
}

static int age_the_checkpoint(void *user, const ag_run_event *event) {
    job *j = user;
    if (event->kind == AG_RUN_STEPPED && event->step == 2)
        j->run->saves.checkpoint_at -= AG__RUN_SAVE_SECONDS;
    return on_event(user, event);
}

static void a_checkpoint_that_is_due_by_the_clock_is_saved(void **state) {
    (void)state;
    job j;
    open_job(&j, "clock");
    j.recipe.steps     = 3;
    j.options.on_event = age_the_checkpoint;
    assert_ok(train(&j));
    assert_string_equal(j.history, "began@0 checkpoint@2 checkpoint@3 model@3 final_val_loss@3 ");
    close_job(&j);
}

static void a_decimal_comma_reaches_no_file(void **state) {
    (void)state;
    use_decimal_comma();
    job j;
    open_job(&j, "comma");
    j.recipe.steps         = 4;
    j.recipe.learning_rate = 0.0025;
    assert_ok(train(&j));
    setlocale(LC_ALL, "C");
    close_job(&j);

    size_t size_bytes;
    char  *metrics = contents("comma/metrics.jsonl", &size_bytes),
         *report   = contents("comma/report.html", &size_bytes);
    char *note;
    assert_ok(ag_checkpoint_read_note(scratch_path("comma/checkpoints/step-000000004.safetensors"), &note));
    assert_non_null(strstr(metrics, "\"lr\": 0.0005"));
    assert_non_null(strstr(report, "points='268.0,"));
    assert_non_null(strstr(note, "\"--val-fraction\": \"0.1\""));
    assert_non_null(strstr(note, "\"--lr\": \"0.0025\""));
    ag_free(note);
    free(report);
    free(metrics);
}

static void wrong_options_are_refused_and_a_dry_run_writes_nothing(void **state) {
    (void)state;
    job j;
    open_job(&j, "never");
    ag_run_options wrong = j.options;
    wrong.epochs         = 1;
    assert_fails(ag_run_create(j.m.model, &wrong, &j.run), AG_ERR_INVALID, "--steps or --epochs");
    wrong              = j.options;
    wrong.val_fraction = NAN;
    assert_fails(ag_run_create(j.m.model, &wrong, &j.run), AG_ERR_INVALID, "--val-fraction");
    assert_fails(ag_run_create(j.m.model, NULL, &j.run), AG_ERR_INVALID, "no data");
    assert_null(j.run);

    j.options.dry_run = 1;
    j.options.epochs  = 2.5;
    j.options.accum   = 7;
    j.recipe.steps    = 0;
    assert_fails(train(&j), AG_ERR_INVALID, "dry run");
    ag_run_info info = describe(&j);
    assert_true(info.fits && info.data->n_train_windows == 199 &&
                info.steps == 72); /* 497.5 windows, in sevens */
    assert_false(ag__is_folder(j.options.out));
    close_job(&j);
}

static void a_folder_is_locked_against_a_second_run_in_the_same_process(void **state) {
    (void)state;
    job first, second;
    open_job(&first, "unbroken");
    open_job(&second, "unbroken");
    assert_ok(ag_run_create(first.m.model, &first.options, &first.run));
    assert_fails(train(&second), AG_ERR_UNAVAILABLE, "locked");
    close_job(&first);
    assert_ok(train(&second));
    assert_int_equal(second.n_steps, 0);
    close_job(&second);
}

static void figures_read_as_in_the_report(void **state) {
    (void)state;
    char text[40];
    assert_string_equal(ag_format_figure(1234567, "count", text, sizeof text), "1,234,567");
    assert_string_equal(ag_format_figure(3.5 * 1024 * 1024, "bytes", text, sizeof text), "3.5 MB");
    assert_string_equal(ag_format_figure(185, "seconds", text, sizeof text), "3m 05s");
    assert_string_equal(ag_format_figure(NAN, "loss", text, sizeof text), "-");
    assert_string_equal(ag_format_figure(1.65432, "loss", text, 4), "1.6");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(events_tell_the_whole_run_and_the_model_comes_before_the_last_validation),
        cmocka_unit_test(a_run_stops_in_any_activity_and_resumes_to_the_same_bytes),
        cmocka_unit_test(a_data_set_of_the_callers_resumes_a_run_from_files_unless_it_holds_out_more),
        cmocka_unit_test(a_checkpoint_that_is_due_by_the_clock_is_saved),
        cmocka_unit_test(a_decimal_comma_reaches_no_file),
        cmocka_unit_test(wrong_options_are_refused_and_a_dry_run_writes_nothing),
        cmocka_unit_test(a_folder_is_locked_against_a_second_run_in_the_same_process),
        cmocka_unit_test(figures_read_as_in_the_report),
    };
    return cmocka_run_group_tests(tests, train_unbroken, NULL);
}
