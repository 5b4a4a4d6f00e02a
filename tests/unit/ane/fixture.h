/* A device on the stand-in, and a small plan to run on it.
 *
 *   kFirst   h = W x and s = sigmoid(h), with an inner size of 72; W, named "z", comes before x, "a"
 *   kLayer   y = B A x, with A and B constants; once for each layer
 *   kLast    out = y * s - h
 *
 * The two start-up checks count as the stand-in's first kernel, so these are its second, third and fourth. */
#ifndef TEST_ANE_FIXTURE_H
#define TEST_ANE_FIXTURE_H

#include "ane/device.h"
#include "cpu/kernel.h"
#include "device/device.h"
#include "standin/standin.h"
#include "support/support.h"

enum { INNER = 72, PITCH = 128, CHANNELS = 96, HIDDEN = 600, TOKENS = 64, MOST_LAYERS = 40 };

typedef struct fixture {
    ag_device device;
    char      notices[16384]; /* all of them, a line each */

    size_t      n_layers, n_kernels;
    float      *constants[MOST_LAYERS];
    ag__func   *funcs[MOST_LAYERS + 2];
    ag__kernel *kernels[MOST_LAYERS + 2];
    ag__call   *calls[MOST_LAYERS + 2];
    ag__buffer  w, x, s, out, stream[MOST_LAYERS + 1]; /* stream[0] is h */
    uint64_t    seed;
} fixture;

/* Configures the stand-in and opens the device. */
ag_status fixture_open(fixture *self, const char *settings, bool may_fall_back);
/* Replaces the plan. The constants follow from `seed`. */
ag_status fixture_compile(fixture *self, size_t n_layers, uint64_t seed);
/* Runs the plan on new inputs. If that succeeds, the result must match a reference in doubles. */
ag_status fixture_step(fixture *self);
void      fixture_check_result(fixture *self);
/* Also requires that the stand-in has nothing left, but for `n_abandoned` surfaces. */
void fixture_close(fixture *self, long n_abandoned);

/* Runs a function of one input and one output, of at most 128 x 128 elements each, on an input of equal
 * values. Gives the first result, and destroys the function. */
float fixture_run_alone(fixture *self, ag__func *func, float value);

void fixture_write(fixture *self, const ag__buffer *buffer, const float *values, size_t count);
void fixture_read(fixture *self, const ag__buffer *buffer, float *values, size_t count);

#define assert_noticed(self, text)           \
    (strstr((self)->notices, text) ? (void)0 \
                                   : FAIL("\"%s\" is not in the notices: %s", text, (self)->notices))

#endif
