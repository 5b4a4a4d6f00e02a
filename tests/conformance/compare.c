#include "conformance/compare.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { GUARD_BYTES = 68, MAX_PORTS = 64, UNTOUCHED = 0xff /* NaN in every type */ };

static double root_mean_square(const double *x, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += isfinite(x[i]) ? x[i] * x[i] : 0;
    return sqrt(sum / (double)count);
}

void expect_close(const char *what, const double *actual, const double *expected, size_t count,
                  ag__dtype dtype, tolerance allowed) {
    /* Half a unit in the last place. Devices may flush what is near the bottom of fp32's range. */
    double rounding = dtype == AG__BF16 ? 0x1p-8 : dtype == AG__F16 ? 0x1p-11 : 0;
    double slack    = dtype == AG__F16 ? 0x1p-25 : 0x1p-120;
    slack += allowed.absolute;
    if (allowed.cancels) slack += allowed.relative * root_mean_square(expected, count);
    for (size_t i = 0; i < count; i++) {
        double bound = (allowed.relative + rounding) * fabs(expected[i]) + slack;
        if (isfinite(expected[i]) && fabs(actual[i] - expected[i]) <= bound) continue;
        if (isnan(expected[i]) ? isnan(actual[i]) : actual[i] == rounded_to(dtype, expected[i])) continue;
        FAIL("%s: element %zu of %zu is %.9g, not %.9g within %.3g", what, i, count, actual[i], expected[i],
             bound);
    }
}

/* ---- The CPU ---- */

/* A port's memory. An input ends with its last element, so that a sanitizer sees a read beyond. */
typedef struct memory {
    const ag__port *port;
    size_t          rows, width, size_bytes;
    unsigned char  *block, *data;
} memory;

static memory memory_create(const reference *r, const ag__port *port, const double *values,
                            size_t guard_bytes) {
    ag__shape shape = ag__shape_of(r->func, port->value);
    memory    m     = {.port = port, .rows = ag__shape_rows(&shape), .width = ag__shape_width(&shape)};
    m.size_bytes    = ((m.rows - 1) * port->pitch + m.width) * ag__dtype_bytes(port->dtype) + 2 * guard_bytes;
    m.block         = malloc(m.size_bytes);
    REQUIRE(m.block);
    m.data = (unsigned char *)memset(m.block, UNTOUCHED, m.size_bytes) + guard_bytes;
    for (size_t row = 0; values && row < m.rows; row++)
        for (size_t col = 0; col < m.width; col++)
            ag__dtype_set(m.data, port->dtype, row * port->pitch + col, (float)*values++);
    return m;
}

/* Reads the elements and wipes them, after which all the memory must be as it began. */
static double *take_output(const char *what, const memory *m) {
    size_t  element_bytes = ag__dtype_bytes(m->port->dtype);
    double *values        = calloc(m->rows * m->width, sizeof *values);
    REQUIRE(values);
    for (size_t row = 0; row < m->rows; row++) {
        unsigned char *first = m->data + row * m->port->pitch * element_bytes;
        for (size_t col = 0; col < m->width; col++)
            values[row * m->width + col] = ag__dtype_get(first, m->port->dtype, col);
        memset(first, UNTOUCHED, m->width * element_bytes);
    }
    if (m->block[0] != UNTOUCHED || memcmp(m->block, m->block + 1, m->size_bytes - 1) != 0)
        FAIL("%s: bytes outside the elements were written", what);
    return values;
}

static void check_output(const char *what, const reference *r, const cpu_trial *trial, const memory *m) {
    static const char *const MODES[] = {"fp32", "bf16", "cblas"};
    char                     place[512];
    snprintf(place, sizeof place, "%s, %s in %s, output %s", what, ag__cpu_isa_name(trial->cpu),
             MODES[trial->mode], m->port->name);
    size_t  count  = reference_size(r, m->port->value);
    double *actual = take_output(place, m), *expected = calloc(count, sizeof *expected);
    REQUIRE(expected);
    for (size_t i = 0; i < count; i++)
        expected[i] = r->values[m->port->value][i] + (trial->accumulates ? trial->prior[i] : 0);
    expect_close(place, actual, expected, count, m->port->dtype, trial->allowed);
    free(actual);
    free(expected);
}

void expect_cpu_agrees(const char *what, const reference *r, const cpu_trial *trial) {
    const ag__func *func     = r->func;
    size_t          n_inputs = func->inputs.count, n_ports = n_inputs + func->outputs.count;
    memory          memories[MAX_PORTS];
    void           *ports[MAX_PORTS];
    REQUIRE(n_ports <= MAX_PORTS && (!trial->accumulates || func->outputs.count == 1));
    for (size_t i = 0; i < n_ports; i++) {
        const ag__port *port = i < n_inputs ? &func->inputs.items[i] : &func->outputs.items[i - n_inputs];
        memories[i]          = i < n_inputs ? memory_create(r, port, r->values[port->value], 0)
                                            : memory_create(r, port, i == n_inputs ? trial->prior : NULL, GUARD_BYTES);
        ports[i]             = memories[i].data;
    }
    ag__cpu_kernel *kernel;
    assert_ok(ag__cpu_compile(trial->cpu, func, trial->mode, &kernel));
    ag__cpu_run(kernel, ports, trial->accumulates ? &trial->accumulates : NULL);
    ag__cpu_kernel_destroy(kernel);
    for (size_t i = 0; i < n_ports; i++) {
        if (i >= n_inputs) check_output(what, r, trial, &memories[i]);
        free(memories[i].block);
    }
}

/* ---- Expansions ---- */

static void pad(double *to, const reference *r, const ag__port *port, double padding) {
    ag__shape shape = ag__shape_of(r->func, port->value);
    size_t    width = ag__shape_width(&shape);
    for (size_t row = 0; row < ag__shape_rows(&shape); row++)
        for (size_t col = 0; col < port->pitch; col++)
            *to++ = col < width ? r->values[port->value][row * width + col] : padding;
}

void expect_expansion_agrees(const char *what, const reference *r, const ag__func *expanded,
                             tolerance allowed) {
    reference other = reference_create(expanded);
    for (size_t i = 0; i < expanded->inputs.count; i++)
        pad(other.values[expanded->inputs.items[i].value], r, &r->func->inputs.items[i], NAN);
    reference_run(&other);
    for (size_t i = 0; i < expanded->outputs.count; i++) {
        ag__id  id       = expanded->outputs.items[i].value;
        size_t  count    = reference_size(&other, id);
        double *expected = calloc(count, sizeof *expected);
        REQUIRE(expected);
        pad(expected, r, &r->func->outputs.items[i], 0);
        expect_close(what, other.values[id], expected, count, AG__F32, allowed);
        free(expected);
    }
    reference_destroy(&other);
}
