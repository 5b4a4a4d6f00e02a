/* What the programs that show numbers to the Python oracles share. */
#ifndef TEST_DUMP_H
#define TEST_DUMP_H

#include <anegrad/anegrad.h>

#include <stdio.h>
#include <stdlib.h>

static inline void dump_floats(const char *folder, const char *name, const char *kind, const float *values,
                               size_t count) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, kind);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(values, sizeof *values, count, file) != count) abort();
    fclose(file);
}

/* Writes FOLDER/<name>.gradient with a trainer, and otherwise FOLDER/<name>.weights, as fp32. */
static inline void dump_params(const char *folder, const ag_model *model, const ag_trainer *trainer) {
    const char *name;
    for (size_t i = 0; (name = ag_model_param_name(model, i)); i++) {
        size_t    count  = ag_model_param_size(model, name);
        float    *values = malloc(count * sizeof *values);
        ag_status status = trainer ? ag_trainer_read_gradient(trainer, name, values, count)
                                   : ag_model_read_param(model, name, values, count);
        if (status == AG_OK) /* a frozen parameter has no gradient */
            dump_floats(folder, name, trainer ? "gradient" : "weights", values, count);
        free(values);
    }
}

#endif
