/* Whatever the GGUF reader accepts lies inside the input. A model that loads from it can run, and a tokenizer
 * that loads gives only ids that it has. */
#include "fuzz.h"

#include "base/gguf.h"
#include "support/support.h"

#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

static bool check_container(const uint8_t *data, size_t size) {
    ag__gguf file;
    if (ag__gguf_parse("input", data, size, &file) != AG_OK) return false;
    for (size_t i = 0; i < file.n_values; i++)
        if ((size_t)(file.values[i].bytes - data) > size) abort();
    for (size_t i = 0; i < file.n_tensors; i++) {
        const ag__gguf_tensor *tensor = &file.tensors[i];
        if (ag__gguf_find_tensor(&file, tensor->name) != tensor) abort();
        if (!tensor->type) continue;
        size_t offset = (size_t)((const uint8_t *)tensor->data - data);
        if (offset > size || ag__gguf_tensor_bytes(tensor) > size - offset) abort();
    }
    ag__gguf_close(&file);
    return true;
}

static void check_model(const char *path) {
    static ag_device *device;
    ag_device_options on_cpu = {sizeof on_cpu, "cpu", "fp32", .threads = 1};
    ag_model         *model;
    ag_decoder       *decoder = NULL;
    const float      *logits;
    if (!device && ag_device_create(&on_cpu, &device) != AG_OK) abort();
    if (ag_model_load(device, path, NULL, &model) != AG_OK) return;
    ag_status status = ag_decoder_create(model, 1, &decoder);
    if (status == AG_OK) status = ag_decoder_feed(decoder, &(int32_t){0}, 1, &logits);
    if (status == AG_ERR_MEMORY) abort(); /* its weights are no larger than the input */
    ag_decoder_destroy(decoder);
    ag_model_destroy(model);
}

static void check_tokenizer(const char *path) {
    static const char text[] = "ab  a<s>b <|end|> \xC3\xA9\n12";
    ag_tokenizer     *tokenizer;
    int32_t          *ids     = NULL;
    char             *decoded = NULL;
    size_t            n_ids   = 0;
    if (ag_tokenizer_load(path, &tokenizer) != AG_OK) return;
    if (ag_tokenizer_encode(tokenizer, text, sizeof text - 1, 0, &ids, &n_ids) == AG_OK) {
        for (size_t i = 0; i < n_ids; i++)
            if ((size_t)ids[i] >= ag_tokenizer_vocab_size(tokenizer)) abort();
        if (ag_tokenizer_decode(tokenizer, ids, n_ids, &decoded, NULL) != AG_OK) abort();
    }
    ag_free(decoded);
    ag_free(ids);
    ag_tokenizer_destroy(tokenizer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *path;
    if (!check_container(data, size)) return 0;
    if (!path) path = scratch_path("input.gguf");
    remove(path);
    FILE *file = fopen(path, "w");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0) abort();
    check_model(path);
    check_tokenizer(path);
    return 0;
}
