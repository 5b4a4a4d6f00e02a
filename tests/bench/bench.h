/* What the benchmark programs share. */
#ifndef BENCH_H
#define BENCH_H

#include <anegrad/anegrad.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/random.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void bench_check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "%s\n", ag_last_error());
    exit(1);
}

static inline size_t bench_number(const char *text) {
    return strtoul(text, NULL, 10);
}

static inline ag_model *bench_model(ag_device *device, const char *path, const ag_model_options *options) {
    ag_model   *model;
    const char *dot       = strrchr(path, '.');
    bool        is_config = !ag__is_folder(path) && dot && strcmp(dot, ".json") == 0;
    bench_check((is_config ? ag_model_create : ag_model_load)(device, path, options, &model));
    return model;
}

static inline int32_t *bench_tokens(const ag_model *model, size_t count) {
    int32_t *tokens = calloc(count, sizeof *tokens);
    uint64_t state  = 1;
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(ag__random(&state) % ag_model_vocab_size(model));
    return tokens;
}

static inline int bench_compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the values. */
static inline double bench_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, bench_compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

#endif
