/* The process belongs to the host program: its locale, its signals, its streams and its threads. */
#include "support/support.h"

#include <anegrad/anegrad.h>
#include <anegrad/raw.h>

#include <dirent.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SEQ = 8, STEPS = 6, N_SIGNALS = 32 };

#define CONFIG(vocab_size, hidden_size)                                                           \
    "{\"model_type\": \"llama\", \"vocab_size\": " #vocab_size ", \"hidden_size\": " #hidden_size \
    ", \"intermediate_size\": 40, \"num_hidden_layers\": 1, \"num_attention_heads\": 2,"          \
    " \"rms_norm_eps\": 0.25, \"initializer_range\": 0.125}"

typedef struct job {
    const char *config, *precision;
    size_t      threads;
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
    ag_status   status;
    double      loss;
} job;

static void *run_job(void *argument) {
    static const int32_t tokens[SEQ + 1] = {3, 1, 4, 1, 5, 9, 2, 6, 5};
    job                 *j               = argument;
    ag_device_options    device          = {sizeof device, "cpu", j->precision, .threads = j->threads};
    ag_trainer_options   trainer         = {sizeof trainer, .seq = SEQ, .warmup = AG_ZERO};
    ag_step_result       result          = AG_INIT(ag_step_result);
    j->status                            = ag_device_create(&device, &j->device);
    if (j->status == AG_OK) j->status = ag_model_create_from_json(j->device, j->config, NULL, &j->model);
    if (j->status == AG_OK) j->status = ag_trainer_create(j->model, &trainer, &j->trainer);
    for (int step = 0; step < STEPS && j->status == AG_OK; step++)
        j->status = ag_trainer_step(j->trainer, 1, tokens, tokens + 1, &result);
    j->loss = result.loss;
    return NULL;
}

static void end_job(const job *j) {
    ag_trainer_destroy(j->trainer);
    ag_model_destroy(j->model);
    ag_device_destroy(j->device);
}

static job finished(job j) {
    run_job(&j);
    end_job(&j);
    return j;
}

static void halve(ag_builder *b) {
    ag_output(b, "y", ag_scale(b, ag_input(b, "x"), 0.5));
}

/* In fp16 the kernel is printed as MIL and parsed again. */
static void check_halving(ag_device *device) {
    ag_kernel_input   input   = {"x", {1, 2, 1, 1}};
    ag_kernel_options options = {sizeof options, .inputs = &input, .n_inputs = 1, .build = halve};
    ag_kernel        *kernel;
    float             y[2];
    assert_ok(ag_kernel_create(device, &options, &kernel));
    assert_ok(ag_kernel_bind_input(kernel, "x", (const float[]){3, -5}, 2));
    assert_ok(ag_kernel_bind_output(kernel, "y", y, 2));
    assert_ok(ag_kernel_run(kernel));
    assert_true(y[0] == 1.5f && y[1] == -2.5f);
    ag_kernel_destroy(kernel);
}

static void assert_file_has(const char *name, const char *words) {
    char  text[4096] = "";
    FILE *file       = fopen(scratch_path(name), "r");
    REQUIRE(file);
    size_t length = fread(text, 1, sizeof text - 1, file);
    fclose(file);
    if (!length || !strstr(text, words)) FAIL("%s lacks %s: %s", name, words, text);
}

static void a_comma_locale_and_an_impossible_model_do_no_harm(void **state) {
    (void)state;
    job good = {CONFIG(11, 24), .precision = "fp16", .threads = 1}, in_c = finished(good);
    use_decimal_comma();

    job impossible = finished((job){CONFIG(4000000000000, 4000000000000), .precision = "fp16", .threads = 1});
    assert_int_not_equal(impossible.status, AG_OK);
    assert_true(*ag_last_error());

    run_job(&good);
    assert_ok(good.status);
    assert_true(good.loss == in_c.loss);
    check_halving(good.device);

    ag_model *loaded;
    assert_ok(ag_model_save(good.model, scratch_path("model")));
    assert_file_has("model/config.json", "0.25");
    assert_ok(ag_model_load(good.device, scratch_path("model"), NULL, &loaded));
    ag_model_destroy(loaded);
    end_job(&good);
    assert_string_equal(localeconv()->decimal_point, ",");
    setlocale(LC_ALL, "C");
}

static void signals_and_streams_are_left_alone(void **state) {
    (void)state;
    struct sigaction before[N_SIGNALS] = {0};
    for (int number = 1; number < N_SIGNALS; number++)
        sigaction(number, NULL, &before[number]);
    FILE *printed = tmpfile();
    REQUIRE(printed);
    fflush(NULL);
    int streams[] = {dup(STDOUT_FILENO), dup(STDERR_FILENO)};
    dup2(fileno(printed), STDOUT_FILENO);
    dup2(fileno(printed), STDERR_FILENO);

    job bad  = finished((job){"{\"model_type\": 1", .threads = 2}),
        good = {CONFIG(11, 24), .precision = "fp16", .threads = 2};
    run_job(&good);

    fflush(NULL);
    for (int i = 0; i < 2; i++) {
        dup2(streams[i], STDOUT_FILENO + i);
        close(streams[i]);
    }
    assert_int_equal(lseek(fileno(printed), 0, SEEK_END), 0);
    fclose(printed);
    assert_int_equal(bad.status, AG_ERR_FILE);
    assert_ok(good.status);
    for (int number = 1; number < N_SIGNALS; number++) {
        struct sigaction now = {0};
        sigaction(number, NULL, &now);
        assert_true(now.sa_handler == before[number].sa_handler);
    }
    end_job(&good);
}

static void two_threads_train_two_models_as_if_each_were_alone(void **state) {
    (void)state;
    job       jobs[]  = {{CONFIG(11, 24), .precision = "fp32", .threads = 2},
                         {CONFIG(13, 36), .precision = "fp16", .threads = 1}};
    job       alone[] = {finished(jobs[0]), finished(jobs[1])};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_job, &jobs[i]), 0);
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].status, AG_OK);
        assert_true(jobs[i].loss > 0 && jobs[i].loss == alone[i].loss);
        end_job(&jobs[i]);
    }
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int  count = 0;
    if (!tasks) return 0;
    while (readdir(tasks))
        count++;
    closedir(tasks);
    return count;
}

static void the_cap_on_threads_holds(void **state) {
    (void)state;
    if (!count_threads()) skip();
    job jobs[] = {{CONFIG(11, 24), .precision = "fp32", .threads = 1},
                  {CONFIG(11, 24), .precision = "fp32", .threads = 3}};
    for (int i = 0; i < 2; i++) {
        int before = count_threads();
        run_job(&jobs[i]);
        assert_ok(jobs[i].status);
        assert_true(count_threads() - before < (int)jobs[i].threads); /* the caller's is one of them */
    }
    end_job(&jobs[0]);
    end_job(&jobs[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_comma_locale_and_an_impossible_model_do_no_harm),
        cmocka_unit_test(signals_and_streams_are_left_alone),
        cmocka_unit_test(two_threads_train_two_models_as_if_each_were_alone),
        cmocka_unit_test(the_cap_on_threads_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
