/* A checkpoint either loads, with a progress that makes sense, or is refused and changes nothing. The input's
 * checksums are put right first: otherwise no mutation would get past them. */
#include "fuzz.h"

#include "support/support.h"
#include "train/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

static ag_trainer *make_trainer(void) {
    static ag_device  *device;
    static ag_model   *model;
    ag_trainer        *trainer;
    ag_device_options  on_cpu  = {sizeof on_cpu, "cpu", "fp32", .threads = 1};
    ag_trainer_options options = {sizeof options, .seq = 4};
    if (ag_device_create(&on_cpu, &device) != AG_OK ||
        ag_model_create(device, TEST_SOURCE_DIR "/tests/fixtures/checkpoint-v1/config.json", NULL, &model) !=
            AG_OK ||
        ag_trainer_create(model, &options, &trainer) != AG_OK)
        abort();
    return trainer;
}

/* Overwrites the 16 digits after `"<key>":"`, if the file has them. */
static void put_checksum(FILE *file, const uint8_t *data, size_t size, const char *key, uint64_t checksum) {
    const uint8_t *found = memmem(data, size, key, strlen(key));
    if (!found) return;
    size_t            offset = (size_t)(found - data) + strlen(key) + 3;
    ag__checksum_text text   = ag__checkpoint_checksum_text(checksum);
    if (offset + 16 > size) return;
    fseek(file, (long)offset, SEEK_SET);
    fputs(text.digits, file);
    fflush(file);
}

static void write_sealed(const char *path, const uint8_t *data, size_t size) {
    remove(path);
    FILE *file = fopen(path, "w");
    if (!file || fwrite(data, 1, size, file) != size || fflush(file) != 0) abort();
    ag__safetensors parsed;
    uint64_t        checksum;
    if (ag__safetensors_open(path, &parsed) == AG_OK &&
        ag__checkpoint_data_checksum(&parsed, &checksum) == AG_OK)
        put_checksum(file, data, size, "data_checksum", checksum);
    ag__safetensors_close(&parsed);
    if (ag__safetensors_open(path, &parsed) == AG_OK)
        put_checksum(file, data, size, "header_checksum", ag__checkpoint_header_checksum(&parsed));
    ag__safetensors_close(&parsed);
    fclose(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static ag_trainer *trainer;
    static const char *path;
    if (!trainer) {
        trainer = make_trainer();
        path    = scratch_path("checkpoint");
    }
    write_sealed(path, data, size);

    char     *note;
    ag_status of_header = ag_checkpoint_read_note(path, &note);
    ag_free(note);
    float *moment           = ((float *)ag__optimizer_state(trainer->optimizer, 0, 0));
    *moment                 = 12345;
    trainer->progress.steps = UINT64_MAX;
    bool is_loaded          = ag_checkpoint_load(trainer, path) == AG_OK;
    if (is_loaded && (of_header != AG_OK || trainer->progress.updates > trainer->progress.steps)) abort();
    if (!is_loaded && (*moment != 12345 || trainer->progress.steps != UINT64_MAX)) abort();
    return 0;
}
