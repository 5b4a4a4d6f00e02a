/* Where a raw kernel's function comes from: a builder's callback, or MIL text. */
#include "raw/raw.h"

#include "base/options.h"
#include "graph/builder.h"
#include "ir/int8.h"
#include "mil/document.h"
#include "mil/import.h"

#include <stdlib.h>

static void add_input(ag__func *func, const ag_kernel_input *input) {
    const size_t *dim = input->shape;
    if (!input->name || !input->name[0])
        ag__func_fail(func, AG_ERR_INVALID, "an input has no name");
    else if (ag__find_port(&func->inputs, input->name))
        ag__func_fail(func, AG_ERR_INVALID, "input \"%s\" is given twice", input->name);
    else if (!dim[0] || !dim[1] || !dim[2] || !dim[3])
        ag__func_fail(func, AG_ERR_INVALID, "input \"%s\" needs four extents, none of them 0", input->name);
    else
        ag__input(func, input->name, ag__shape4(dim[0], dim[1], dim[2], dim[3]), AG__F32);
}

ag_status ag_kernel_create(ag_device *device, const ag_kernel_options *given, ag_kernel **out) {
    *out = NULL;
    ag_kernel_options options;
    AG__TRY(ag__options_read(given, &options, sizeof options, "ag_kernel_options"));
    if (!device || !options.build || !options.inputs)
        return AG__FAIL(AG_ERR_INVALID, "a kernel needs a device, inputs and a build function");
    ag_builder builder = {.user = options.user, .batch = options.batch};
    AG__TRY(ag__func_create(options.name ? options.name : "kernel", &builder.func));
    for (size_t i = 0; i < options.n_inputs; i++)
        add_input(builder.func, &options.inputs[i]);
    options.build(&builder);
    free(builder.leaves.items);
    return ag__raw_kernel_create(device, builder.func, out);
}

ag_status ag_kernel_create_from_mil(ag_device *device, ag_mil *mil, const char *function, ag_kernel **out) {
    *out = NULL;
    if (!device || !mil) return AG__FAIL(AG_ERR_INVALID, "a kernel needs a device and a program");
    const ag__mil_function *found;
    ag__func               *func;
    ag_status               status = ag__mil_find_function(mil->program, function, &found);
    if (status == AG_OK) status = ag__mil_import(found, &mil->files, &func);
    if (status == AG_OK && ag__has_int8_input(func)) {
        ag__func_destroy(func);
        status = AG__FAIL(AG_ERR_UNSUPPORTED, "an input is int8, and a kernel's caller gives only floats");
    }
    if (status == AG_OK) status = ag__raw_kernel_create(device, func, out);
    return ag__mil_locate(mil, status);
}
