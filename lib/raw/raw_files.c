/* A raw kernel between two safetensors files. */
#include <anegrad/raw.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/safetensors.h"

#include <stdlib.h>

static ag_status bind_buffer(ag_kernel *kernel, const ag_port *port, float *values) {
    return port->is_output ? ag_kernel_bind_output(kernel, port->name, values, port->n_values)
                           : ag_kernel_bind_input(kernel, port->name, values, port->n_values);
}

static ag_status run_and_write(ag_kernel *kernel, const ag__safetensors *inputs, const char *output_path,
                               ag__arena *arena) {
    ag_port port    = AG_INIT(ag_port);
    size_t  n_ports = 0, n_outputs = 0;
    while (ag_kernel_port(kernel, n_ports, &port))
        n_ports++;
    ag__stored_tensor *outputs = ag__arena_alloc(arena, n_ports, sizeof *outputs);
    if (!outputs) return AG__NO_MEMORY();

    for (size_t i = 0; ag_kernel_port(kernel, i, &port); i++) {
        const ag__stored_tensor *input = NULL;
        if (!port.is_output)
            AG__TRY(ag__safetensors_expect(inputs, port.name, port.rank, port.shape, &input));
        float *values = ag__arena_alloc(arena, port.n_values, sizeof *values);
        if (!values) return AG__NO_MEMORY();
        AG__TRY(bind_buffer(kernel, &port, values));
        if (input) {
            ag__dtype_convert(values, AG__F32, input->data, input->dtype, port.n_values);
        } else {
            ag__stored_tensor *output = &outputs[n_outputs++];
            *output =
                (ag__stored_tensor){.name = port.name, .dtype = AG__F32, .rank = port.rank, .data = values};
            memcpy(output->shape, port.shape, port.rank * sizeof *port.shape);
        }
    }
    AG__TRY(ag_kernel_run(kernel));
    return ag__safetensors_write(output_path, outputs, n_outputs, NULL);
}

ag_status ag_kernel_run_files(ag_kernel *kernel, const char *input_path, const char *output_path) {
    if (!input_path || !output_path) return AG__FAIL(AG_ERR_INVALID, "a safetensors file's path is NULL");
    ag__safetensors inputs;
    ag__arena       arena  = {0};
    ag_status       status = ag__safetensors_open(input_path, &inputs);
    if (status == AG_OK) status = run_and_write(kernel, &inputs, output_path, &arena);

    ag_port port = AG_INIT(ag_port);
    for (size_t i = 0; ag_kernel_port(kernel, i, &port); i++)
        bind_buffer(kernel, &port, NULL);
    ag__arena_free(&arena);
    ag__safetensors_close(&inputs);
    return status;
}
