/* Finds outputs that would overwrite inputs, or become part of them. Files are compared by their identity on
 * the disk, so links and other spellings of a path make no difference. */
#ifndef AG_RUN_OVERLAP_H
#define AG_RUN_OVERLAP_H

#include <anegrad/base.h>

#include <stdbool.h>

typedef struct ag__inputs {
    const char *const *paths; /* files and folders; an entry may be NULL */
    size_t             count;
    bool               is_data; /* all that lies in these folders is read, so a new file changes them */
} ag__inputs;

/* For a run's folder, and its trace, which may be NULL. */
ag_status ag__check_run_outputs(const char *folder, const char *trace, ag__inputs inputs);

bool ag__is_same_file(const char *a, const char *b);
/* Whether `path`, which need not exist, names an entry of `folder`. */
bool ag__is_entry_of(const char *path, const char *folder);

#endif
