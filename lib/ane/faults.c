/* Finds which of the reported faults this engine has, with one small program at start-up. Each fault has a
 * part of the program's one output, which is compared with the CPU's. */
#include "ane/ane.h"

#include <stdlib.h>

enum { SIDE = 64, PART_SIZE = SIDE * SIDE };

/* The operands are [1,1,64,64] and uniform in (-1, 1). `scalar` comes straight from a port. */
typedef struct operands {
    ag__id a, b, scalar;
} operands;

static ag__id small_silu(ag__func *f, operands in) {
    ag__id x = ag__scale(f, in.a, 0.25);
    return ag__mul(f, x, ag__unary(f, AG__OP_SIGMOID, x));
}

/* Sums of 64 products that are all near `product`. */
static ag__id sum_of(ag__func *f, operands in, double product) {
    ag__id a = ag__scale(f, ag__add(f, in.a, ag__scalar(f, 8)), sqrt(product) / 8);
    ag__id b = ag__scale(f, ag__add(f, in.b, ag__scalar(f, 8)), sqrt(product) / 8);
    return ag__matmul(f, a, false, b, false);
}

static ag__id products_under_2_16(ag__func *f, operands in) {
    return ag__scale(f, sum_of(f, in, 0x1p-17), 1024);
}

static ag__id products_under_2_14(ag__func *f, operands in) {
    return ag__scale(f, sum_of(f, in, 0x1p-15), 1024);
}

static ag__id sum_of_40000(ag__func *f, operands in) {
    return sum_of(f, in, 40000.0 / SIDE);
}

static ag__id softmax_of_512(ag__func *f, operands in) {
    ag__id scores = ag__reshape(f, in.a, ag__shape4(1, 1, PART_SIZE / 512, 512));
    return ag__scale(f, ag__along(f, AG__OP_SOFTMAX, scores, 3), 512);
}

static ag__id scalar_broadcast(ag__func *f, operands in) {
    return ag__mul(f, in.a, in.scalar);
}

static ag__id sum_of_16(ag__func *f, operands in) {
    ag__id a = ag__slice(f, ag__scale(f, in.a, 2), 3, 0, 16),
           b = ag__slice(f, ag__scale(f, in.b, 2), 2, 0, 16);
    return ag__matmul(f, a, false, b, false);
}

static const struct {
    unsigned    fault;
    const char *name;
    ag__id (*build)(ag__func *f, operands in);
    double threshold; /* the fault is there if the error is larger, but finite */
} PARTS[] = {
    {AG__FAULT_COARSE_SILU, "SiLU is coarse for small inputs", small_silu, 0.01},
    {AG__FAULT_FIXED_POINT, "products under 2^-16 vanish", products_under_2_16, 0.5},
    {AG__FAULT_DROPS_PRODUCTS, "products under 2^-14 vanish", products_under_2_14, 0.5},
    {AG__FAULT_OVERFLOW_TO_ZERO, "a sum of 40000 gives 0", sum_of_40000, 0.5},
    {AG__FAULT_COARSE_SOFTMAX, "softmax is coarse over 512 keys", softmax_of_512, 0.01},
    {AG__FAULT_SCALAR_INPUT, "a run-time scalar is broadcast wrongly", scalar_broadcast, 0.05},
    {AG__FAULT_SHORT_SUMS, "an inner size of 16 gives zeros", sum_of_16, 0.5},
};

enum { N_PARTS = AG__COUNT(PARTS) };

/* The ports are those of the smoke test, which has just worked. */
static void build(ag__func *f) {
    ag__id   x  = ag__input(f, "i00", ag__shape4(1, 2 * SIDE, 1, SIDE), AG__F16);
    ag__id   w  = ag__input(f, "i01", ag__shape4(1, 3 * SIDE, 1, 2 * SIDE), AG__F16);
    operands in = {0};
    in.a        = ag__reshape(f, ag__slice(f, x, 1, 0, SIDE), ag__shape4(1, 1, SIDE, SIDE));
    in.b        = ag__reshape(f, ag__slice(f, x, 1, SIDE, SIDE), ag__shape4(1, 1, SIDE, SIDE));
    in.scalar   = ag__slice(f, ag__slice(f, w, 1, 0, 1), 3, 0, 1);
    ag__id parts[N_PARTS];
    for (size_t i = 0; i < N_PARTS; i++)
        parts[i] = ag__reshape(f, PARTS[i].build(f, in), ag__shape4(1, SIDE, 1, SIDE));
    ag__output(f, "o00", ag__concat(f, parts, N_PARTS, 1), AG__F16);
}

static ag_status run(ag__ane *ane, uint16_t *engine, uint16_t *cpu) {
    ag__func *func;
    AG__TRY(ag__func_create("the fault check", &func));
    build(func);
    ag_status status = ag__func_status(func);
    if (status != AG_OK) {
        ag__func_destroy(func);
        return status;
    }
    ag__ane_program *program;
    AG__TRY(ag__ane_probe_create(ane, &func, 1, &program));
    status = ag__ane_program_load(program);
    if (status == AG_OK) status = ag__ane_sample(program, engine, cpu);
    ag__ane_program_destroy(program);
    return status;
}

ag_status ag__ane_find_faults(ag__ane *ane) {
    const ag__chip *chip   = ane->runtime.machine.model;
    uint16_t       *engine = calloc(2 * N_PARTS, PART_SIZE * sizeof *engine);
    if (!engine) return AG__NO_MEMORY();
    uint16_t *cpu            = engine + (size_t)N_PARTS * PART_SIZE;
    ag_status status         = run(ane, engine, cpu);
    ane->faults_are_measured = status == AG_OK;
    ane->faults              = status == AG_OK ? 0 : chip ? ag__chip_faults(chip) : ~0u;
    for (size_t i = 0; status == AG_OK && i < N_PARTS; i++) {
        double error = ag__ane_relative_error(engine + i * PART_SIZE, cpu + i * PART_SIZE, PART_SIZE);
        if (isfinite(error) && error > PARTS[i].threshold) ane->faults |= PARTS[i].fault;
    }
    free(engine);
    return status == AG_ERR_MEMORY || ane->worker.hung ? status : AG_OK;
}

void ag__ane_report_faults(const ag__ane *ane, const ag__report *report) {
    const char *present = ane->faults_are_measured ? "yes, so anegrad writes other ops"
                                                   : "assumed, since the check did not run";
    for (size_t i = 0; i < N_PARTS; i++)
        ag__report_text(report, PARTS[i].name, ane->faults & PARTS[i].fault ? present : "no", false);
}
