/* The one way to save a model or an adapter with its tokenizer. Afterwards the folder's model files are
 * exactly those of this save, and its other files are untouched. base/folder_save.h says how. */
#ifndef AG_EXPORT_SAVE_H
#define AG_EXPORT_SAVE_H

#include <anegrad/tokenizer.h>

#include "model/model.h"

typedef struct ag__save_options {
    /* With NULL, the save writes the model's own files and does not look at the folder's others. */
    const ag_tokenizer *tokenizer;
    /* False refuses a folder that holds any model file other than one that this save would write. True
     * overwrites files of the same names, and renames the other model files to NAME.stale, with a notice. */
    bool replaces;
    /* What the model was tuned on: "chat", "raw", or NULL to keep the tokenizer's record. For "chat", the
     * token that ends a turn joins the stop ids. */
    const char        *prompt_format;
    const char *const *extra_files; /* NULL, or names and texts in turn with a NULL at the end */
    ag_stop_fn         should_stop; /* stopping gives AG_ERR_CANCELLED, and leaves the folder as it was */
    void              *should_stop_user;
} ag__save_options;

/* Saves the adapter if the model has one, and otherwise the model, in fp32. The disk needs room for the new
 * files beside the old. It fails if a file that the weights are mapped from has changed. */
ag_status ag__save(const ag_model *model, const char *folder, const ag__save_options *options);
/* Fails if ag__save would refuse the folder. It writes nothing. */
ag_status ag__save_check(const ag_model *model, const char *folder, const ag__save_options *options);

#endif
