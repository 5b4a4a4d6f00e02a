/* Exports a model for other programs. */
#include "export/saving.h"

#include "base/options.h"

#include <math.h>

/* Rounding that takes more than this share of an adapter's update, in the L2 norm, gets a notice. */
static const double tolerable_loss = 0.1;

ag_status ag_model_export(const ag_model *model, const char *folder, const ag_export_options *options) {
    static const char *const dtypes[] = {[AG__F32] = "fp32", [AG__BF16] = "bf16", [AG__F16] = "fp16", NULL};
    ag_export_options        current;
    int                      dtype = AG__F32;
    AG__TRY(ag__options_read(options, &current, sizeof current, "ag_export_options"));
    AG__TRY(ag__options_choice("dtype", current.dtype, dtypes, &dtype));
    ag__saving save   = {model, AG__SAVE_TRANSFORMERS, (ag__dtype)dtype,
                         .options = {current.tokenizer, .replaces = !current.tokenizer}};
    ag_status  status = ag__saving_write(&save, folder);
    if (status == AG_OK) status = ag__folder_save_commit(&save.files);
    if (status == AG_OK && save.lost_squares > tolerable_loss * tolerable_loss * save.update_squares)
        ag__notice(&model->device->log,
                   "%s: rounding to %s erased much of the adapter's update: the error is %.0f%% of its size",
                   folder, dtypes[dtype], 100 * sqrt(save.lost_squares / save.update_squares));
    ag__saving_end(&save);
    return status;
}
