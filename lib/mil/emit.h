/* Emission: expanded functions become one MIL program in the safe subset, with its blob files. */
#ifndef AG_MIL_EMIT_H
#define AG_MIL_EMIT_H

#include "ir/ir.h"
#include "mil/blob.h"

/* Zeroed is the first variant to try. */
typedef struct ag__mil_emit_options {
    bool old_header;      /* program(1.0) and ios16, for macOS 13 and 14, in place of 1.3 and ios18 */
    bool file_per_tensor; /* weights/w000.bin, ... in place of weights/weight.bin */
    bool join_outputs;    /* each function has one output, o00, of ag__mil_joined_shape() */
    bool affine_scales;   /* int8 rows by constexpr_affine_dequantize, and not the blockwise op of ios18 */
} ag__mil_emit_options;

/* What a program's folder holds. There is no blob file if there is no tensor constant. */
typedef struct ag__mil_bundle {
    char         *text; /* model.mil */
    size_t        length;
    ag__mil_files files;
} ag__mil_bundle;

/* Takes what ag__expand returns. Constants but int8 ones are rounded to fp16, and equal tensors are stored
 * once; a NaN, or a finite value too large for fp16, is an error. NULL options are zeroed ones. On failure
 * *out is empty. The same functions always give the same bytes. */
ag_status ag__mil_emit(const ag__func *const *funcs, size_t n_funcs, const ag__mil_emit_options *options,
                       ag__mil_bundle *out);
/* A kernel as a program of its own: expanded, rewritten (see rewrite.h) and emitted. */
ag_status ag__mil_emit_kernel(const ag__func *kernel, unsigned rewrites, ag__mil_bundle *out);
void      ag__mil_bundle_free(ag__mil_bundle *bundle);

/* Writes model.mil and the blob files, making the folders. */
ag_status ag__mil_bundle_write(const ag__mil_bundle *bundle, const char *folder);

/* The name of funcs[index] in the program: "main" if it is alone, else "f000", "f001", ... */
typedef struct ag__mil_function_string {
    char text[24];
} ag__mil_function_string;
ag__mil_function_string ag__mil_function_name(size_t index, size_t n_funcs);

/* The shape of an expanded function's joined output. Its elements, row-major, are those of the first
 * output, then those of the second, and so on. A lone output keeps its shape. */
ag__shape ag__mil_joined_shape(const ag__func *func);

#endif
