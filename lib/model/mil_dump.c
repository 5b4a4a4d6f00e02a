/* Writes out the programs that training a model gives the ANE. */
#include <anegrad/mil.h>

#include "lower/plan.h"
#include "mil/emit.h"
#include "model/model.h"

#include <stdlib.h>

static ag_status write_kernel(const ag__func *func, unsigned rewrites, const char *kernel_folder) {
    ag__mil_bundle bundle;
    AG__TRY(ag__mil_emit_kernel(func, rewrites, &bundle));
    ag_status status = ag__mil_bundle_write(&bundle, kernel_folder);
    ag__mil_bundle_free(&bundle);
    return status;
}

static ag_status dump_kernel(const ag__func *func, unsigned rewrites, const char *folder,
                             const ag__log *wrote) {
    char *kernel_folder = ag__format("%s/%s", folder, func->name);
    if (!kernel_folder) return AG__NO_MEMORY();
    for (char *c = kernel_folder + strlen(folder) + 1; *c; c++)
        if (*c == '/' || *c == '.') *c = '_'; /* a custom kernel's name is not a path */
    ag_status status = write_kernel(func, rewrites, kernel_folder);
    if (status == AG_OK) ag__notice(wrote, "%s/model.mil", kernel_folder);
    free(kernel_folder);
    return status;
}

ag_status ag_mil_dump(ag_model *model, size_t batch, size_t seq, const char *folder, ag_log_fn wrote,
                      void *user) {
    if (!model || !folder || !folder[0] || !batch || !seq)
        return AG__FAIL(AG_ERR_INVALID, "a dump needs a model, a folder, and a batch and seq above 0");
    ag__plan_spec spec = {.purpose = AG__TRAIN, .batch = batch, .seq = seq, .traits = model->device->traits};
    if (!spec.traits.own_ports)
        return AG__FAIL(AG_ERR_INVALID, "only an fp16 device runs MIL, and this one is %s",
                        ag_device_precision(model->device));
    if (spec.traits.bake) AG__TRY(ag__model_prepare(model));

    ag__plan *plan;
    AG__TRY(ag__plan_create(model->graph, &spec, &plan));
    ag_status status = AG_OK;
    for (size_t i = 0; i < plan->kernels.count && status == AG_OK; i++)
        if (plan->kernels.items[i].lane == AG__LANE_DEVICE)
            status = dump_kernel(plan->kernels.items[i].func, spec.traits.rewrites, folder,
                                 &(ag__log){wrote, user});
    ag__plan_destroy(plan);
    return status;
}
