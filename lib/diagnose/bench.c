/* The benchmark of a device. Every figure is a chain of square matmuls, run through the vtable. */
#include "ane/inspect.h"
#include "base/clock.h"
#include "device/microbenchmark.h"
#include "mil/cost.h"

#include <stdio.h>

typedef struct bench {
    ag_device *device;
    double     seconds;
    ag__report report;
} bench;

static const ag__matmul_chain smallest = {.channels = 128, .width = 64, .depth = 1};

typedef struct estimate {
    char text[64]; /* empty where the device is no known chip's */
} estimate;

/* The cost model's figure for a call, as its microseconds or as its TFLOPS. */
static estimate estimate_of(const ag__microbenchmark *micro, bool as_rate) {
    const ag__device_traits *traits = &micro->device->traits;
    estimate                 out    = {""};
    ag__cost                 cost;
    if (!traits->chip || ag__kernel_cost(micro->func, traits->rewrites, traits->chip, &cost) != AG_OK)
        return out;
    double ms         = ag__cost_ms(&cost, traits->chip->call_ms);
    long   hundredths = lround(100e-9 * cost.flops / ms);
    if (as_rate)
        snprintf(out.text, sizeof out.text, "estimate for %s: %ld.%02ld", traits->chip->name,
                 hundredths / 100, hundredths % 100);
    else
        snprintf(out.text, sizeof out.text, "estimate for %s: %ld", traits->chip->name, lround(1e3 * ms));
    return out;
}

static void report_time(bench *self, const char *name, const ag__microbenchmark *micro, double call_s,
                        bool as_rate) {
    estimate modelled = estimate_of(micro, as_rate);
    ag__report_number(&self->report, name,
                      as_rate ? 1e-12 * ag__func_flops(micro->func) / call_s : 1e6 * call_s,
                      as_rate ? "TFLOPS" : "us per call", modelled.text[0] ? modelled.text : NULL);
}

static ag_status dispatch(bench *self) {
    static const size_t depths[] = {1, 2, 8, 32, 127};
    ag__microbenchmark  micro;
    AG__TRY(ag__microbenchmark_make(self->device, smallest, &micro));
    ag_status status = AG_OK;
    for (size_t i = 0; status == AG_OK && i < AG__COUNT(depths); i++) {
        double call_s;
        status = ag__microbenchmark_time(&micro, depths[i], self->seconds, &call_s);
        char name[32];
        snprintf(name, sizeof name, depths[i] == 1 ? "latency" : "queue depth %zu", depths[i]);
        if (status == AG_OK) report_time(self, name, &micro, call_s, false);
    }
    ag__microbenchmark_free(&micro);
    return status;
}

/* A chain that the device refuses is a row of its own, and the benchmark goes on. */
static ag_status throughput(bench *self, const char *name, ag__matmul_chain chain, double *call_s) {
    ag__microbenchmark micro;
    ag_status          status = ag__microbenchmark_make(self->device, chain, &micro);
    *call_s                   = INFINITY;
    if (status == AG_OK) status = ag__microbenchmark_time(&micro, 1, self->seconds, call_s);
    if (status == AG_OK)
        report_time(self, name, &micro, *call_s, true);
    else if (status != AG_ERR_MEMORY)
        ag__report_text(&self->report, name, ag_last_error(), true);
    ag__microbenchmark_free(&micro);
    return status == AG_ERR_MEMORY ? status : AG_OK;
}

static ag_status peak(bench *self) {
    double flops_per_s, call_s;
    if (self->device->traits.chip) return throughput(self, "peak", ag__peak_chain(), &call_s);
    AG__TRY(ag_device_measure_peak(self->device, &flops_per_s));
    ag__report_number(&self->report, "peak", 1e-12 * flops_per_s, "TFLOPS", NULL);
    return AG_OK;
}

static ag_status matmul_against_conv(bench *self) {
    double           call_s;
    ag__matmul_chain chain = {.channels = 768, .width = 256, .depth = 4};
    AG__TRY(throughput(self, "matmul, weights as an input", chain, &call_s));
    chain.baked = true;
    return throughput(self, "1x1 conv, weights as a constant", chain, &call_s);
}

/* One chain in each form. Reports have int8 activations pay from about 256 tokens on. */
static ag_status int8_against_fp16(bench *self) {
    static const struct {
        const char *name;
        bool        baked, int8_weights, int8_activations;
    } forms[] = {{"fp16 constants", true, false, false},
                 {"int8 constants", true, true, false},
                 {"int8 constants and activations", true, true, true},
                 {"fp16 inputs", false, false, false},
                 {"int8 inputs", false, true, false}};
    for (size_t i = 0; self->device->traits.own_ports && i < AG__COUNT(forms); i++) {
        double           call_s;
        ag__matmul_chain chain = {
            1024, 256, 8, forms[i].baked, forms[i].int8_weights, forms[i].int8_activations, 0};
        AG__TRY(throughput(self, forms[i].name, chain, &call_s));
    }
    return AG_OK;
}

/* The rate drops where the ANE has to read a weight several times, or where the matrices leave a CPU's cache.
 * The sweep ends early on a device so slow that the next size would take too long. */
static ag_status working_set(bench *self) {
    static const size_t sizes[] = {256, 512, 768, 1024, 1536, 2048, 2560, 3072, 4096};
    double              call_s  = 0;
    for (size_t i = 0; i < AG__COUNT(sizes) && call_s < self->seconds; i++) {
        size_t n = sizes[i], kilobytes = 3 * n * n * ag__dtype_bytes(self->device->traits.precision) >> 10;
        char   name[64];
        snprintf(name, sizeof name, "%zu x %zu, %zu.%zu MB", n, n, kilobytes >> 10,
                 kilobytes % 1024 * 10 / 1024);
        AG__TRY(throughput(self, name, (ag__matmul_chain){.channels = n, .width = n, .depth = 1}, &call_s));
    }
    return AG_OK;
}

/* Weights seeded by the clock are in no cache. */
static ag_status compile_time(bench *self) {
    ag__matmul_chain chain = {.channels = 768, .width = 64, .depth = 1, .baked = true};
    chain.seed             = (uint64_t)(1e9 * ag__now());
    for (int warm = 0; warm < 2; warm++) {
        ag__microbenchmark micro;
        AG__TRY(ag__microbenchmark_make(self->device, chain, &micro));
        ag__report_number(&self->report, warm ? "warm cache" : "cold cache", 1e3 * micro.compile_s, "ms",
                          NULL);
        ag__microbenchmark_free(&micro);
    }
    return AG_OK;
}

typedef struct load {
    bench             *bench;
    ag__microbenchmark micro;
    double             elapsed_s;
} load;

static ag_status keep_busy(void *user) {
    load     *self   = user;
    double    began  = ag__now(), call_s;
    ag_status status = ag__microbenchmark_time(&self->micro, 2, 5 * self->bench->seconds, &call_s);
    self->elapsed_s  = ag__now() - began;
    return status;
}

static ag_status power(bench *self) {
    load   work = {.bench = self};
    double joules;
    AG__TRY(ag__microbenchmark_make(self->device, ag__peak_chain(), &work.micro));
    ag_status status = ag__ane_device_energy(self->device, keep_busy, &work, &joules);
    ag__microbenchmark_free(&work.micro);
    if (status == AG_OK) ag__report_number(&self->report, "at the peak", joules / work.elapsed_s, "W", NULL);
    if (status != AG_ERR_UNAVAILABLE) return status;
    ag__report_text(&self->report, "at the peak", "unavailable", false);
    return AG_OK;
}

ag_status ag_device_bench(ag_device *device, double seconds, ag_reading_fn report, void *user) {
    static const struct {
        const char *section;
        ag_status (*measure)(bench *self);
    } parts[] = {{"dispatch", dispatch},       {"throughput", peak},      {"throughput", matmul_against_conv},
                 {"working set", working_set}, {"compile", compile_time}, {"power", power},
                 {"int8", int8_against_fp16}}; /* last, since a refused program can stall the compiler */
    if (!device || !report) return AG__FAIL(AG_ERR_INVALID, "ag_device_bench needs a device and a function");
    if (!(seconds >= 0 && seconds <= 3600)) return AG__FAIL(AG_ERR_INVALID, "seconds must be from 0 to 3600");
    bench self = {device, seconds > 0 ? seconds : 0.2, {report, user, NULL}};
    for (size_t i = 0; i < AG__COUNT(parts); i++) {
        self.report.section = parts[i].section;
        AG__TRY(parts[i].measure(&self));
    }
    return AG_OK;
}
