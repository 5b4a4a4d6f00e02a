#include "mil/chip.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

/* call_ms, tflops and gb_per_s are fitted by tests/oracle/ane_timings.py. A chip with no published timing
 * takes those of its nearest relative. docs/ane-speed.md says where the other columns come from. */
static const ag__chip CHIPS[] = {
    /* clang-format off */
    /* name      generation  call_ms  in a step  tflops  GB/s  sgemm  host GB/s */
    {"m1",       AG__M1,     0.182,   0.70,      5.53,   60.0, 1.0,   55},
    {"m1-pro",   AG__M1,     0.182,   0.70,      5.53,   60.0, 2.0,   160},
    {"m1-max",   AG__M1,     0.182,   0.70,      5.53,   60.0, 2.0,   195}, /* fitted */
    {"m1-ultra", AG__M1,     0.182,   0.70,      5.53,   60.0, 3.0,   195},
    {"m2",       AG__M2,     0.105,   0.45,      8.71,   110,  1.2,   80},  /* fitted */
    {"m2-pro",   AG__M2,     0.105,   0.45,      8.71,   110,  2.0,   160},
    {"m2-max",   AG__M2,     0.105,   0.45,      8.71,   110,  2.0,   195},
    {"m2-ultra", AG__M2,     0.105,   0.45,      8.71,   110,  3.0,   195},
    {"m3",       AG__M3,     0.101,   0.37,      15.0,   39.8, 1.3,   80},
    {"m3-pro",   AG__M3,     0.101,   0.37,      15.0,   39.8, 1.3,   120}, /* fitted */
    {"m3-max",   AG__M3,     0.140,   0.37,      15.0,   56.5, 2.1,   195},
    {"m3-ultra", AG__M3,     0.140,   0.37,      15.0,   56.5, 3.0,   195}, /* fitted */
    {"m4",       AG__M4,     0.0705,  0.20,      15.8,   59.4, 1.45,  96},  /* fitted */
    {"m4-pro",   AG__M4,     0.0951,  0.20,      15.3,   94.1, 2.1,   195},
    {"m4-max",   AG__M4,     0.0951,  0.20,      15.3,   94.1, 2.1,   195}, /* fitted */
    {"m5",       AG__M5,     0.0664,  0.20,      21.9,   60.6, 2.0,   122}, /* fitted */
    {"m5-pro",   AG__M5,     0.0932,  0.20,      18.4,   96.0, 2.1,   195},
    {"m5-max",   AG__M5,     0.0932,  0.20,      18.4,   96.0, 2.1,   195}, /* fitted */
    /* clang-format on */
};

static const ag__chip *find(const char *name) {
    for (size_t i = 0; i < AG__COUNT(CHIPS); i++)
        if (strcmp(CHIPS[i].name, name) == 0) return &CHIPS[i];
    return NULL;
}

ag_status ag__chip_named(const char *name, const ag__chip **out) {
    *out = name ? find(name) : NULL;
    if (*out || !name) return AG_OK;
    char   names[256];
    size_t length = 0;
    for (size_t i = 0; i < AG__COUNT(CHIPS); i++)
        length += (size_t)snprintf(names + length, sizeof names - length, i ? ", %s" : "%s", CHIPS[i].name);
    return AG__FAIL(AG_ERR_INVALID, "there is no chip \"%s\"; the chips are %s", name, names);
}

const ag__chip *ag__chip_of_brand(const char *brand) {
    if (strncmp(brand, "Apple M", 7) != 0) return NULL;
    const char *tier   = strstr(brand, " Pro")     ? "-pro"
                         : strstr(brand, " Max")   ? "-max"
                         : strstr(brand, " Ultra") ? "-ultra"
                                                   : "";
    int         digits = (int)ag__min(strspn(brand + 7, "0123456789"), 4);
    char        name[16];
    snprintf(name, sizeof name, "m%.*s%s", digits, brand + 7, tier);
    if (!find(name))
        snprintf(name, sizeof name, "m%.*s-max", digits, brand + 7); /* an Ultra is two of them */
    return find(name);
}

unsigned ag__chip_faults(const ag__chip *chip) {
    unsigned faults = AG__FAULT_ROUNDING | AG__FAULT_COARSE_SILU | AG__FAULT_FIXED_POINT;
    if (chip->generation == AG__M1) faults |= AG__FAULT_SCALAR_INPUT | AG__FAULT_SHORT_SUMS;
    if (chip->generation == AG__M3)
        faults |= AG__FAULT_DROPS_PRODUCTS | AG__FAULT_OVERFLOW_TO_ZERO | AG__FAULT_COARSE_SOFTMAX;
    return faults;
}

bool ag__chip_has_notch(const ag__chip *chip, size_t weight_bytes) {
    return chip->generation & (AG__M2 | AG__M3 | AG__M4) && weight_bytes &&
           weight_bytes % AG__NOTCH_BYTES == 0;
}
