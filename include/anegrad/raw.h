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

typedef struct ag_kernel_input {
    const char *name;
    size_t      shape[4];
} ag_kernel_input;

/* `build` reads the inputs with ag_input and gives the outputs with ag_output. There is no config, and
 * parameters are inputs too: ag_linear(b, "up", x) reads "up.weight" [1,out,1,in] and, if it is there,
 * "up.bias" [1,out,1,1]. ag_rope reads "cos" and "sin" [1,head_dim/2,1,N]. */
typedef struct ag_kernel_options {
    size_t                 size;
    const char            *name; /* For messages. Default: "kernel". */
    const ag_kernel_input *inputs;
    size_t                 n_inputs;
    void (*build)(ag_builder *b);
    void  *user;  /* for ag_builder_user */
    size_t batch; /* Sequences that lie side by side in ag_attention's columns. Default: 1. */
} ag_kernel_options;

/* The device outlives the kernel. */
AG_API ag_status ag_kernel_create(ag_device *device, const ag_kernel_options *options, ag_kernel **out);
/* Compiles a function of a MIL program, which need not outlive the kernel. NULL takes "main", or the
 * only one. */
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
    /* The port's layout in an IOSurface: fp16, with the rows of its last axis this many bytes apart. Both are
     * 0 unless the device is fp16. */
    size_t surface_row_bytes, surface_bytes;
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

/* ---- Sharing with Metal. These need the Neural Engine, and give AG_ERR_UNSUPPORTED on another device. ----
 */

/* Binds an IOSurfaceRef to an input or an output, in place of a buffer. The engine then uses it with no copy,
 * so it has the layout in ag_port, and the padding at the end of an input's rows must be finite. The kernel
 * retains it until another takes its place. Hold no lock on it during a run. With a surface bound, a run that
 * overflows inside the kernel fails with AG_ERR_DIVERGED. */
AG_API ag_status ag_kernel_bind_surface(ag_kernel *kernel, const char *name, void *surface);

typedef struct ag_kernel_events {
    size_t size;
    void
        *wait_event; /* An id<MTLSharedEvent>: the kernel starts once it reaches wait_value. Default: none. */
    uint64_t wait_value;
    void *signal_event; /* Another, which is set to signal_value once the surfaces are written. Default: none.
                         */
    uint64_t signal_value;
} ag_kernel_events;

/* As ag_kernel_run, between two events. It returns when the run is over, so commit the GPU's work first. Once
 * the events are accepted, a run that fails signals too, so that the GPU does not wait for ever. */
AG_API ag_status ag_kernel_run_with_events(ag_kernel *kernel, const ag_kernel_events *events);

/* ---- Files ---- */

/* Runs on the tensors of a safetensors file that have the inputs' names, and writes the outputs, in
 * fp32, to another. Afterwards no buffer is bound. */
AG_API ag_status ag_kernel_run_files(ag_kernel *kernel, const char *input_path, const char *output_path);

#ifdef __cplusplus
}
#endif
#endif
