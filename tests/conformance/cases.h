/* The table of cases, and the functions that are made from it. */
#ifndef TEST_CASES_H
#define TEST_CASES_H

#include "conformance/compare.h"

typedef struct op_case {
    ag__opcode code;
    /* The operands' shapes, then "> shape" where the op is given its own. An extent "n" takes each size of
     * the sweep, and "2n" twice that. "[3,n]" is 3 x n, "(3,n)" is [1,3,1,n]. Elements are normal, or:
     *   +  positive        *  30 times larger        !  zeros, infinities, NaN and the ends of ranges
     *   =  one constant    i  ids below `limit`      t  the same, or -1
     *   p  the layout of packed examples, with shared prefixes
     *   d  the layout of a decoder's pass: up to three sequences, which have about `limit` tokens cached */
    const char   *operands;
    ag__attrs     attrs;
    const size_t *sweep; /* ends with 0; may be NULL */
    size_t        limit;
} op_case;

extern const op_case CASES[];
extern const size_t  N_CASES;

tolerance tolerance_of(ag__opcode code, ag__cpu_mode mode);

/* The surroundings in which an op is tried. */
typedef struct variant {
    const char *name;
    ag__dtype   dtypes[3]; /* of the ports in turn */
    size_t      padding;   /* of each row */
    enum { PLAIN, SLICED, TRANSPOSED, CONSTANT } operands;
    enum { STORED, ADDED_TO, ACCUMULATED } result;
} variant;

extern const variant VARIANTS[];
extern const size_t  N_VARIANTS;

typedef struct instance {
    char      name[256];
    ag__func *func;
    ag__id    op;
    uint64_t  seed;
    char      kinds[AG__MAX_OPERANDS + 2]; /* of the inputs' elements */
    reference reference;
} instance;

/* A function of the one op. More may be added to it before instance_run, which draws the inputs and
 * computes the reference. */
instance instance_create(const op_case *c, size_t n, const variant *v);
void     instance_run(instance *it, const op_case *c);
void     instance_destroy(instance *it);

#endif
