/* The example with a loss of its own, as it is, but in fp32 and showing its first gradient in the current
 * folder. */
#include "dump.h"

static ag_model *shown;

static ag_status create_exact_device(const ag_device_options *unused, ag_device **out) {
    (void)unused;
    return ag_device_create(&(ag_device_options){sizeof(ag_device_options), .precision = "fp32"}, out);
}

static ag_status create_trainer(ag_model *model, const ag_trainer_options *options, ag_trainer **out) {
    shown = model;
    return ag_trainer_create(model, options, out);
}

static ag_status dump_and_update(ag_trainer *trainer, ag_step_result *result) {
    if (ag_trainer_step_count(trainer) == 0) dump_params(".", shown, trainer);
    return ag_trainer_update(trainer, result);
}

#define ag_device_create create_exact_device
#define ag_trainer_create create_trainer
#define ag_trainer_update dump_and_update
#include "../../examples/custom_loss.c"
