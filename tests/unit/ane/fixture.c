#include "fixture.h"

#include "base/random.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

enum { MATRIX = CHANNELS * HIDDEN, ACTIVATION = CHANNELS * TOKENS };

static const char *const levels[] = {"programs", "objects", "surfaces", "retains", "pools", "locks"};
static long              levels_at_open[AG__COUNT(levels)];

static void keep_notice(void *user, const char *message) {
    fixture *self   = user;
    size_t   length = strlen(self->notices);
    snprintf(self->notices + length, sizeof self->notices - length, "%s\n", message);
}

ag_status fixture_open(fixture *self, const char *settings, bool may_fall_back) {
    standin_configure(settings);
    for (size_t i = 0; i < AG__COUNT(levels); i++)
        levels_at_open[i] = standin_count(levels[i]);
    *self =
        (fixture){.device = {.traits = {.precision = AG__F16, AG__ANE_LIMITS}, .log = {keep_notice, self}}};
    assert_ok(ag__cpu_create(NULL, 1, &self->device.host));
    return ag__ane_device_open(&self->device, may_fall_back);
}

void fixture_write(fixture *self, const ag__buffer *buffer, const float *values, size_t count) {
    assert_ok(self->device.ops->buffer_lock(&self->device, buffer, true));
    ag__dtype_convert(buffer->data, AG__F16, values, AG__F32, count);
    self->device.ops->buffer_unlock(&self->device, buffer, true);
}

void fixture_read(fixture *self, const ag__buffer *buffer, float *values, size_t count) {
    assert_ok(self->device.ops->buffer_lock(&self->device, buffer, false));
    ag__dtype_convert(values, AG__F32, buffer->data, AG__F16, count);
    self->device.ops->buffer_unlock(&self->device, buffer, false);
}

static void randomize(float *values, size_t count, double deviation, uint64_t *seed) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(deviation * sqrt(12) * (ag__random_uniform(seed) - 0.5));
}

static ag__id activation(ag__func *f, const char *name, size_t channels) {
    return ag__input(f, name, ag__shape4(1, channels, 1, TOKENS), AG__F16);
}

static void build_first(ag__func *f) {
    ag__id w                 = ag__input(f, "z", ag__shape4(1, CHANNELS, 1, INNER), AG__F16);
    f->inputs.items[0].pitch = PITCH;
    ag__id h                 = ag__binary(f, AG__OP_LINEAR, w, activation(f, "a", INNER));
    ag__output(f, "h", h, AG__F16);
    ag__output(f, "s", ag__unary(f, AG__OP_SIGMOID, h), AG__F16);
}

static void build_layer(ag__func *f, const float *constants) {
    ag__id x = activation(f, "x", CHANNELS);
    x = ag__binary(f, AG__OP_LINEAR, ag__constant(f, ag__shape4(1, HIDDEN, 1, CHANNELS), constants, AG__F32),
                   x);
    x = ag__binary(f, AG__OP_LINEAR,
                   ag__constant(f, ag__shape4(1, CHANNELS, 1, HIDDEN), constants + MATRIX, AG__F32), x);
    ag__output(f, "y", x, AG__F16);
}

/* Its inputs differ in size, since `large` is only there to be sliced. */
static void build_last(ag__func *f) {
    ag__id y = activation(f, "y", CHANNELS), s = activation(f, "s", CHANNELS);
    ag__id h = ag__slice(f, activation(f, "large", HIDDEN), 1, 0, CHANNELS);
    ag__output(f, "out", ag__sub(f, ag__mul(f, y, s), h), AG__F16);
}

static void build_funcs(fixture *self, uint64_t seed) {
    for (size_t i = 0; i < self->n_kernels; i++) {
        bool is_last = i == self->n_kernels - 1;
        assert_ok(ag__func_create(i == 0 ? "kFirst" : is_last ? "kLast" : "kLayer", &self->funcs[i]));
        self->funcs[i]->family = i == 0 ? 1 : is_last ? 3 : 2;
        if (i == 0) {
            build_first(self->funcs[i]);
        } else if (is_last) {
            build_last(self->funcs[i]);
        } else {
            float *constants = self->constants[i - 1] = malloc(2 * sizeof(float[MATRIX]));
            REQUIRE(constants);
            randomize(constants, MATRIX, 1 / sqrt(CHANNELS), &seed);
            randomize(constants + MATRIX, MATRIX, 1 / sqrt(HIDDEN), &seed);
            build_layer(self->funcs[i], constants);
        }
        assert_ok(ag__func_status(self->funcs[i]));
    }
}

static void drop_plan(fixture *self) {
    const ag__device_ops *ops = self->device.ops;
    for (size_t i = 0; i < self->n_kernels; i++)
        if (self->calls[i]) ops->call_destroy(&self->device, self->calls[i]);
    for (size_t i = 0; i < self->n_kernels; i++)
        if (self->kernels[i]) ops->kernel_destroy(&self->device, self->kernels[i]);
    for (size_t i = 0; i < self->n_kernels; i++)
        ag__func_destroy(self->funcs[i]);
    for (size_t i = 0; i < self->n_layers; i++)
        free(self->constants[i]);
    ag__buffer *buffers[] = {&self->w, &self->x, &self->s, &self->out};
    for (size_t i = 0; ops && i < AG__COUNT(buffers); i++)
        ops->buffer_destroy(&self->device, buffers[i]);
    for (size_t i = 0; ops && i <= self->n_layers; i++)
        ops->buffer_destroy(&self->device, &self->stream[i]);
    memset(self->calls, 0, sizeof self->calls);
    memset(self->kernels, 0, sizeof self->kernels);
}

ag_status fixture_compile(fixture *self, size_t n_layers, uint64_t seed) {
    ag_device            *device = &self->device;
    const ag__device_ops *ops    = device->ops;
    drop_plan(self);
    self->n_layers  = n_layers;
    self->n_kernels = n_layers + 2;
    build_funcs(self, seed);
    AG__TRY(ops->compile(device, (const ag__func *const *)self->funcs, self->n_kernels, self->kernels));
    AG__TRY(ops->buffer_create(device, 2 * CHANNELS * PITCH, &self->w));
    AG__TRY(ops->buffer_create(device, 2 * INNER * TOKENS, &self->x));
    AG__TRY(ops->buffer_create(device, 2 * ACTIVATION, &self->s));
    AG__TRY(ops->buffer_create(device, 2 * ACTIVATION, &self->out));
    for (size_t i = 0; i <= n_layers; i++)
        AG__TRY(ops->buffer_create(device, i == 0 ? 2 * HIDDEN * TOKENS : 2 * ACTIVATION, &self->stream[i]));
    ag__buffer first[] = {self->w, self->x, self->stream[0], self->s};
    ag__buffer last[]  = {self->stream[n_layers], self->s, self->stream[0], self->out};
    for (size_t i = 0; i < self->n_kernels; i++)
        AG__TRY(ops->call_create(device, self->kernels[i],
                                 i == 0         ? first
                                 : i > n_layers ? last
                                                : &self->stream[i - 1],
                                 &self->calls[i]));
    return AG_OK;
}

/* Only some tokens are compared, which keeps the reference quick. */
static void multiply(const float *w, size_t rows, size_t inner, size_t pitch, const double *x, double *y) {
    for (size_t row = 0; row < rows; row++) {
        y[row] = 0;
        for (size_t k = 0; k < inner; k++)
            y[row] += w[row * pitch + k] * x[k];
    }
}

void fixture_check_result(fixture *self) {
    static float w[CHANNELS * PITCH], x[INNER * TOKENS], out[ACTIVATION];
    fixture_read(self, &self->w, w, AG__COUNT(w));
    fixture_read(self, &self->x, x, AG__COUNT(x));
    fixture_read(self, &self->out, out, AG__COUNT(out));
    for (size_t token = 0; token < TOKENS; token += 21) {
        double column[INNER], h[CHANNELS], y[CHANNELS], hidden[HIDDEN];
        float  actual[CHANNELS], expected[CHANNELS];
        for (size_t i = 0; i < INNER; i++)
            column[i] = x[i * TOKENS + token];
        multiply(w, CHANNELS, INNER, PITCH, column, h);
        memcpy(y, h, sizeof y);
        for (size_t layer = 0; layer < self->n_layers; layer++) {
            multiply(self->constants[layer], HIDDEN, CHANNELS, CHANNELS, y, hidden);
            multiply(self->constants[layer] + MATRIX, CHANNELS, HIDDEN, HIDDEN, hidden, y);
        }
        for (size_t i = 0; i < CHANNELS; i++) {
            actual[i]   = out[i * TOKENS + token];
            expected[i] = (float)(y[i] / (1 + exp(-h[i])) - h[i]);
        }
        /* A few roundings to fp16 for each layer, and the sigmoid table's 0.0034. */
        double error = relative_error(actual, expected, CHANNELS);
        if (error > 0.01) FAIL("token %zu is off by %g", token, error);
    }
}

ag_status fixture_step(fixture *self) {
    static float values[CHANNELS * PITCH];
    randomize(values, AG__COUNT(values), 1 / sqrt(INNER),
              &self->seed); /* the padding too, which must not count */
    fixture_write(self, &self->w, values, AG__COUNT(values));
    randomize(values, INNER * TOKENS, 1, &self->seed);
    fixture_write(self, &self->x, values, INNER * TOKENS);
    double spans[MOST_LAYERS + 2][2] = {{0}};
    for (size_t i = 0; i < self->n_kernels; i++)
        AG__TRY(self->device.ops->submit(&self->device, self->calls[i], spans[i]));
    AG__TRY(self->device.ops->wait(&self->device, self->calls[self->n_kernels - 1]));
    for (size_t i = 0; i < self->n_kernels; i++)
        REQUIRE(spans[i][0] > 0 && spans[i][1] >= spans[i][0] && (i == 0 || spans[i][0] >= spans[i - 1][1]));
    fixture_check_result(self);
    return AG_OK;
}

float fixture_run_alone(fixture *self, ag__func *func, float value) {
    static float          values[128 * 128];
    const ag__device_ops *ops = self->device.ops;
    ag__kernel           *kernel;
    ag__call             *call;
    ag__buffer            buffers[2];
    double                times[2];
    assert_ok(ops->compile(&self->device, (const ag__func *[]){func}, 1, &kernel));
    for (int i = 0; i < 2; i++)
        assert_ok(ops->buffer_create(&self->device, sizeof values / 2, &buffers[i]));
    for (size_t i = 0; i < AG__COUNT(values); i++)
        values[i] = value;
    fixture_write(self, &buffers[0], values, AG__COUNT(values));
    assert_ok(ops->call_create(&self->device, kernel, buffers, &call));
    assert_ok(ops->submit(&self->device, call, times));
    assert_ok(ops->wait(&self->device, call));
    fixture_read(self, &buffers[1], values, 1);
    ops->call_destroy(&self->device, call);
    ops->kernel_destroy(&self->device, kernel);
    for (int i = 0; i < 2; i++)
        ops->buffer_destroy(&self->device, &buffers[i]);
    ag__func_destroy(func);
    return values[0];
}

/* The lock and the empty parent of the programs' folders may stay. */
static void require_no_program_folder(const char *parent) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", standin_folder(), parent);
    DIR *folder = opendir(path);
    if (!folder) return;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (strlen(entry->d_name) >= 32) FAIL("%s/%s is left", path, entry->d_name);
    closedir(folder);
}

void fixture_close(fixture *self, long n_abandoned) {
    drop_plan(self);
    if (self->device.ops) self->device.ops->destroy(&self->device);
    ag__cpu_destroy(self->device.host);
    for (size_t i = 0; i < AG__COUNT(levels); i++) {
        bool kept =
            !strcmp(levels[i], "objects") || !strcmp(levels[i], "surfaces") || !strcmp(levels[i], "retains");
        long left = standin_count(levels[i]) - levels_at_open[i];
        if (left != (kept ? n_abandoned : 0)) FAIL("%ld %s are left", left, levels[i]);
    }
    require_no_program_folder("");
    require_no_program_folder("anegrad/programs");
}
