/* Where a loaded program wants each tensor: its number in a request, and its strides in a surface. */
#ifndef AG_ANE_LAYOUT_H
#define AG_ANE_LAYOUT_H

#include "ane/runtime.h"
#include "ir/ir.h"

enum { AG__ANE_MAX_PORTS = 63 }; /* surfaces in one request */

typedef struct ag__ane_layout {
    char   name[AG__NAME_BYTES];
    bool   used;   /* false for an input that the compiler dropped */
    size_t symbol; /* counts through the whole program, inputs and outputs apart */
    size_t element_bytes;
    size_t batches, channels, height, width;
    size_t batch_stride, plane_stride, row_stride; /* bytes */
} ag__ane_layout;

/* One function of a program. */
typedef struct ag__ane_signature {
    size_t         procedure;
    size_t         n_inputs, n_outputs;
    ag__ane_layout ports[AG__ANE_MAX_PORTS]; /* the inputs, then the outputs */
} ag__ane_signature;

/* What a lone function gets when nothing is reported: dense rows, and symbols in the order of names. */
ag__ane_layout ag__ane_layout_assume(const char *name, size_t symbol, ag__shape shape, ag__dtype dtype);

/* Replaces an assumed signature with what modelAttributes reports for the function, matching ports
 * by name. After a failure the signature is as it was. */
ag_status ag__ane_signature_read(const ag__ane_runtime *runtime, ag__object attributes, const char *function,
                                 ag__ane_signature *signature);

size_t ag__ane_layout_bytes(const ag__ane_layout *layout);
bool   ag__ane_layout_is_dense(const ag__ane_layout *layout);

/* Copies the tensor's elements [first, first + count), in row-major order, to or from dense memory. */
void ag__ane_layout_copy(const ag__ane_layout *layout, void *surface, size_t first, size_t count, void *dense,
                         bool to_surface);

#endif
