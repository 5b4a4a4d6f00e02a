/* Loading, saving and exporting survive the failure of any one allocation. */
#include "fixture.h"

#include "support/failing_malloc.h"

#include <anegrad/tokenizer.h>

typedef struct folders {
    const char *model, *adapter, *out;
} folders;

static ag_status load_and_write(void *user) {
    const folders         *paths   = user;
    const ag_model_options options = {sizeof options, .adapter = paths->adapter};
    ag_model              *model;
    ag_status              status = ag_model_load(device, paths->model, &options, &model);
    if (status == AG_OK) status = ag__model_make_trainable(model, AG__F32);
    if (status == AG_OK) status = ag_model_export(model, paths->out, NULL);
    if (status == AG_OK) status = ag_model_save(model, paths->out);
    ag_model_destroy(model);
    return status;
}

static void a_folder_with_an_adapter(void **state) {
    (void)state;
    folders   paths = {small_folder("model", true), scratch_path("adapter"), scratch_path("out")};
    ag_model *model = small_model(true, (ag_model_options){.lora_rank = 2, .lora_targets = QUERY});
    assert_ok(ag_model_save(model, paths.adapter));
    ag_model_destroy(model);
    fail_each_allocation(load_and_write, &paths);
}

static ag_status load_gguf(void *path) {
    ag_model     *model     = NULL;
    ag_tokenizer *tokenizer = NULL;
    ag_status     status    = ag_model_load(device, path, NULL, &model);
    if (status == AG_OK) status = ag_tokenizer_load(path, &tokenizer);
    ag_tokenizer_destroy(tokenizer);
    ag_model_destroy(model);
    return status;
}

static void gguf_files_with_their_tokenizers(void **state) {
    (void)state;
    fail_each_allocation(load_gguf, TEST_SOURCE_DIR "/tests/fuzz/seeds/gguf/llama_q4_0.gguf");
    fail_each_allocation(load_gguf, TEST_SOURCE_DIR "/tests/fuzz/seeds/gguf/gemma3.gguf");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_folder_with_an_adapter),
                                       cmocka_unit_test(gguf_files_with_their_tokenizers)};
    return cmocka_run_group_tests(tests, open_device, close_device);
}
