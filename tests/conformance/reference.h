/* The meaning of the IR: a naive interpreter in double precision that shares no code with the devices. */
#ifndef TEST_REFERENCE_H
#define TEST_REFERENCE_H

#include "ir/ir.h"
#include "support/support.h"

typedef struct reference {
    const ag__func *func;
    double        **values; /* by id; dense, and zero at first */
    /* Unless it is 0, each computed element is off by a factor of up to 1 +- noise, as if it had been
     * rounded. The factors depend only on the seed and the element's place, so the function stays smooth. */
    double   noise;
    uint64_t noise_seed;
} reference;

reference reference_create(const ag__func *func);
void      reference_destroy(reference *r);
/* Computes every value from those of the inputs. */
void reference_run(const reference *r);

static inline size_t reference_size(const reference *r, ag__id id) {
    return ag__shape_size(&ag__op_at(r->func, id)->shape);
}

/* The nearest number that the type holds. */
double rounded_to(ag__dtype dtype, double value);

#endif
