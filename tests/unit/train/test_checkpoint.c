/* Checkpoints: exact resumption, and what happens to files that are damaged, foreign or unwritable. */
#include "support/support.h"

#include "base/random.h"
#include "base/string.h"
#include "train/checkpoint.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { VOCAB = 19, SEQ = 7, BATCH = 2, WINDOWS = 3 * BATCH, POISON = VOCAB - 1 };

typedef struct recipe {
    const char *precision; /* "fp32" */
    const char *settings;  /* the config's last members */
    size_t      lora_rank;
    const char *lora_targets;
    uint64_t    seed;
} recipe;

typedef struct session {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
} session;

static session start(recipe r) {
    session           s      = {0};
    ag_device_options device = {sizeof device, "cpu", r.precision ? r.precision : "fp32", .threads = 1};
    assert_ok(ag_device_create(&device, &s.device));
    char *config =
        ag__format("{\"model_type\": \"qwen2\", \"vocab_size\": %d, \"hidden_size\": 12, "
                   "\"intermediate_size\": 10, \"num_hidden_layers\": 1, \"num_key_value_heads\": 1, %s}",
                   VOCAB, r.settings ? r.settings : "\"num_attention_heads\": 2");
    ag_model_options model = {sizeof model, r.seed, .lora_rank = r.lora_rank, .lora_targets = r.lora_targets};
    assert_ok(ag_model_create_from_json(s.device, config, &model, &s.model));
    free(config);
    ag_trainer_options trainer = {sizeof trainer, SEQ,          BATCH,
                                  .steps = 40,    .warmup = 10, .learning_rate = 0.01};
    assert_ok(ag_trainer_create(s.model, &trainer, &s.trainer));
    return s;
}

static void stop(session *s) {
    ag_trainer_destroy(s->trainer);
    ag_model_destroy(s->model);
    ag_device_destroy(s->device);
}

/* The data depends on the step alone, and has no POISON unless that is asked for. */
static ag_step_result step(session *s, bool is_poisoned) {
    int32_t  tokens[WINDOWS * SEQ], targets[WINDOWS * SEQ];
    uint64_t state = s->trainer->progress.steps;
    for (size_t i = 0; i < AG__COUNT(tokens); i++) {
        tokens[i]  = (int32_t)(ag__random(&state) % POISON);
        targets[i] = (tokens[i] * 5 + 1) % POISON;
    }
    if (is_poisoned) tokens[3] = POISON;
    ag_step_result result = AG_INIT(ag_step_result);
    assert_ok(ag_trainer_step(s->trainer, WINDOWS, tokens, targets, &result));
    return result;
}

static void train(session *s, size_t n_steps) {
    while (n_steps--)
        step(s, false);
}

/* Of the trainable weights and their moments. */
static uint64_t fingerprint(const session *s) {
    const ag__graph *graph = s->model->graph;
    uint64_t         hash  = 0;
    for (size_t i = 0; i < graph->params.count; i++) {
        const ag__param *param      = &graph->params.items[i];
        size_t           size_bytes = ag__param_size(param) * sizeof(float);
        if (!param->trainable) continue;
        hash = ag__hash_bytes(hash, param->data, size_bytes);
        hash = ag__hash_bytes(hash, ((float *)ag__optimizer_state(s->trainer->optimizer, i, 0)), size_bytes);
        hash = ag__hash_bytes(hash, ((float *)ag__optimizer_state(s->trainer->optimizer, i, 1)), size_bytes);
    }
    return hash;
}

static const char *saved_after(recipe r, size_t n_steps, const char *name) {
    session s = start(r);
    train(&s, n_steps);
    const char *path = scratch_path(name);
    assert_ok(ag_checkpoint_save(s.trainer, path, "a note"));
    stop(&s);
    return path;
}

static void resuming_gives_the_bytes_of_an_unbroken_run(void **state) {
    (void)state;
    const recipe recipes[] = {{"fp32", .seed = 1},
                              {"bf16", .seed = 1},
                              {"fp16", .seed = 1},
                              {"fp32", .lora_rank = 3},
                              {"fp16", .lora_rank = 3}};
    for (size_t i = 0; i < AG__COUNT(recipes); i++) {
        session unbroken = start(recipes[i]), resumed = start(recipes[i]);
        train(&unbroken, 40);
        train(&resumed, 2); /* so that the device has copies of other weights */
        assert_ok(ag_checkpoint_load(resumed.trainer, saved_after(recipes[i], 17, "resume")));
        train(&resumed, 23);
        assert_int_equal(fingerprint(&resumed), fingerprint(&unbroken));
        assert_memory_equal(&resumed.trainer->progress, &unbroken.trainer->progress, sizeof(ag__progress));
        stop(&resumed);
        stop(&unbroken);
    }
}

static void the_state_moves_between_precisions(void **state) {
    (void)state;
    session half = start((recipe){.precision = "fp16"}), wide = start((recipe){.seed = 9});
    train(&half, 5);
    half.model->graph->nodes[2].range_shift = 3;
    half.trainer->progress.loss_scale       = 32;
    assert_ok(ag_checkpoint_save(half.trainer, scratch_path("moved"), NULL));
    assert_ok(ag_checkpoint_load(wide.trainer, scratch_path("moved")));
    assert_int_equal(fingerprint(&wide), fingerprint(&half));
    assert_int_equal(wide.model->graph->nodes[2].range_shift, 3);
    assert_memory_equal(&wide.trainer->progress, &half.trainer->progress, sizeof(ag__progress));
    assert_float_equal(step(&wide, false).loss, step(&half, false).loss, 0.01);
    stop(&wide);
    stop(&half);
}

static void the_note_comes_back_as_it_was(void **state) {
    (void)state;
    const char *path = scratch_path("note"), *text = "{\"a\": \"\\\"\"}\n\t\x01 \xc3\xb1";
    session     s = start((recipe){0});
    char       *note;
    assert_ok(ag_checkpoint_save(s.trainer, path, text));
    assert_fails(ag_checkpoint_save(s.trainer, path, "\xff"), AG_ERR_INVALID, "UTF-8");
    assert_ok(ag_checkpoint_read_note(path, &note));
    assert_string_equal(note, text);
    ag_free(note);
    stop(&s);
}

static const char *rewritten(const char *bytes, size_t size_bytes) {
    static const char *path;
    if (!path) path = scratch_path("rewritten");
    remove(path); /* some file systems sync a file that is truncated */
    FILE *file = fopen(path, "w");
    REQUIRE(file && fwrite(bytes, 1, size_bytes, file) == size_bytes && fclose(file) == 0);
    return path;
}

static void damage_anywhere_is_found_and_changes_nothing(void **state) {
    (void)state;
    const recipe small = {.lora_rank = 1, .lora_targets = "k_proj"};
    char        *bytes;
    size_t       size_bytes;
    assert_ok(ag__file_read(saved_after(small, 3, "whole"), SIZE_MAX, &bytes, &size_bytes));
    session  s      = start(small);
    uint64_t before = fingerprint(&s);
    for (size_t i = 0; i < size_bytes; i++) {
        char flip = (char)(1 << i % 8);
        bytes[i]  = (char)(bytes[i] ^ flip);
        assert_fails(ag_checkpoint_load(s.trainer, rewritten(bytes, size_bytes)), AG_ERR_FILE, "rewritten");
        bytes[i] = (char)(bytes[i] ^ flip);
    }
    const size_t lengths[] = {0, 7, 8, size_bytes / 2, size_bytes - 1, size_bytes + 1};
    for (size_t i = 0; i < AG__COUNT(lengths); i++)
        assert_fails(ag_checkpoint_load(s.trainer, rewritten(bytes, lengths[i])), AG_ERR_FILE, "rewritten");
    assert_int_equal(fingerprint(&s), before);
    assert_int_equal(s.trainer->progress.steps, 0);
    assert_ok(ag_checkpoint_load(s.trainer, rewritten(bytes, size_bytes)));
    free(bytes);
    stop(&s);
}

static void another_model_is_refused_by_name(void **state) {
    (void)state;
    const recipe full = {0}, lora = {.lora_rank = 2, .lora_targets = "q_proj,v_proj"};
    const struct {
        recipe      saved, loading;
        const char *words;
    } cases[] = {
        {full,
         {.settings = "\"num_attention_heads\": 3"},
         "num_attention_heads is 2 in the checkpoint but 3 now"},
        {full, {.settings = "\"num_attention_heads\": 2, \"rope_theta\": 500"}, "rope_theta"},
        {full, lora, "lora_rank"},
        {lora, {.lora_rank = 3, .lora_targets = "q_proj,v_proj"}, "lora_rank is 2"},
        {lora, {.lora_rank = 2, .lora_targets = "q_proj"}, "v_proj"},
        {lora, {.lora_rank = 2}, "k_proj"},
        {lora, {.lora_rank = 2, .lora_targets = "q_proj,v_proj", .seed = 5}, "frozen_weights"},
    };
    for (size_t i = 0; i < AG__COUNT(cases); i++) {
        session s = start(cases[i].loading);
        assert_fails(ag_checkpoint_load(s.trainer, saved_after(cases[i].saved, 0, "other")), AG_ERR_INVALID,
                     "the model has changed", cases[i].words);
        stop(&s);
    }
    session s = start((recipe){.settings = "\"num_attention_heads\": 2, \"transformers_version\": \"5\""});
    assert_ok(ag_checkpoint_load(s.trainer, saved_after(full, 0, "other")));
    stop(&s);
}

static void other_files_and_later_versions_are_refused(void **state) {
    (void)state;
    const char       *path = scratch_path("foreign");
    char             *note;
    ag__checksum_text sum =
        ag__checkpoint_checksum_text(ag__checkpoint_hash_entry("format", AG__CHECKPOINT_FORMAT) +
                                     ag__checkpoint_hash_entry("version", "3"));
    const char *later[] = {"format", AG__CHECKPOINT_FORMAT, "version", "3", "header_checksum", sum.digits,
                           NULL};
    assert_ok(ag__safetensors_write(path, NULL, 0, later));
    assert_fails(ag_checkpoint_read_note(path, &note), AG_ERR_UNSUPPORTED, "foreign", "version \"3\"");
    assert_ok(ag__safetensors_write(path, NULL, 0, NULL));
    assert_fails(ag_checkpoint_read_note(path, &note), AG_ERR_FILE, "foreign", "not an anegrad checkpoint");
    assert_fails(ag_checkpoint_read_note(scratch_path("absent"), &note), AG_ERR_FILE, "absent");
    assert_null(note);
}

static void a_failed_save_leaves_the_one_before(void **state) {
    (void)state;
    const char *path = saved_after((recipe){0}, 2, "kept");
    session     s    = start((recipe){0});
    train(&s, 4);

    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){9000, before.rlim_max});
    ag_status status = ag_checkpoint_save(s.trainer, path, NULL);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_fails(status, AG_ERR_FILE, "kept", "cannot write");
    assert_false(ag__is_file(scratch_path("kept.partial")));

    ((float *)ag__optimizer_state(s.trainer->optimizer, 1, 1))[0] = INFINITY;
    assert_fails(ag_checkpoint_save(s.trainer, path, NULL), AG_ERR_DIVERGED, "adamw.second.", "not finite");
    assert_ok(ag_checkpoint_load(s.trainer, path));
    assert_int_equal(s.trainer->progress.steps, 2);
    stop(&s);
}

static void an_infinite_gradient_on_a_save_step_reaches_no_checkpoint(void **state) {
    (void)state;
    session s = start((recipe){.lora_rank = 2});
    float   embedding[VOCAB][12];
    assert_ok(ag_model_read_param(s.model, "model.embed_tokens.weight", embedding[0], VOCAB * 12));
    embedding[POISON][0] = INFINITY;
    assert_ok(ag_model_write_param(s.model, "model.embed_tokens.weight", embedding[0], VOCAB * 12));
    train(&s, 4);
    uint64_t before = fingerprint(&s);
    assert_true(step(&s, true).skipped);
    assert_ok(ag_checkpoint_save(s.trainer, scratch_path("skipped"), NULL));
    train(&s, 1);
    assert_ok(ag_checkpoint_load(s.trainer, scratch_path("skipped")));
    assert_int_equal(fingerprint(&s), before);
    assert_int_equal(s.trainer->progress.steps, 5);
    assert_int_equal(s.trainer->progress.updates, 4);
    stop(&s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resuming_gives_the_bytes_of_an_unbroken_run),
        cmocka_unit_test(the_state_moves_between_precisions),
        cmocka_unit_test(the_note_comes_back_as_it_was),
        cmocka_unit_test(damage_anywhere_is_found_and_changes_nothing),
        cmocka_unit_test(another_model_is_refused_by_name),
        cmocka_unit_test(other_files_and_later_versions_are_refused),
        cmocka_unit_test(a_failed_save_leaves_the_one_before),
        cmocka_unit_test(an_infinite_gradient_on_a_save_step_reaches_no_checkpoint),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
