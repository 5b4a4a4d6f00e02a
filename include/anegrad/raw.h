/* One kernel on your own buffers, with no model and no trainer.
 *
 * Buffers are dense, row-major fp32 whatever the device; padding and conversion are done for you. On an
 * fp16 device, a run in which a value overflows is done again in fp32 on the CPU, with a notice. */
#ifndef ANEGRAD_RAW_H
#define ANEGRAD_RAW_H

#include "kernel.h"
#include "mil.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_kernel ag_kernel;

/* Compiles a function of a MIL program. NULL takes "main", or the only one. The device outlives the
 * kernel; the program need not. */
AG_API ag_status ag_kernel_create_from_mil(ag_device *device, ag_mil *mil, const char *function,
                                           ag_kernel **out);
AG_API void      ag_kernel_destroy(ag_kernel *kernel);

/* Its pointers live as long as the kernel. */
typedef struct ag_port {
    size_t        size;
    const char   *name;
    size_t        is_output;
    size_t        rank;
    const size_t *shape;
    size_t        n_values;
} ag_port;

/* The inputs, then the outputs. Fills *port and returns non-zero, or returns 0 past the last index. */
AG_API int ag_kernel_port(const ag_kernel *kernel, size_t index, ag_port *port);

/* A buffer stays bound until another takes its place, and is read or written by each run. `n_values`
 * must be the port's. An output may not overlap another buffer. */
AG_API ag_status ag_kernel_bind_input(ag_kernel *kernel, const char *name, const float *values,
                                      size_t n_values);
AG_API ag_status ag_kernel_bind_output(ag_kernel *kernel, const char *name, float *values, size_t n_values);

/* Every port must be bound. */
AG_API ag_status ag_kernel_run(ag_kernel *kernel);

/* Runs on the tensors of a safetensors file that have the inputs' names, and writes the outputs, in
 * fp32, to another. Afterwards no buffer is bound. */
AG_API ag_status ag_kernel_run_files(ag_kernel *kernel, const char *input_path, const char *output_path);

#ifdef __cplusplus
}
#endif
#endif
