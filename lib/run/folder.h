/* A run's folder: its name, its lock, and the rule that nothing in it is overwritten unasked. */
#ifndef AG_RUN_FOLDER_H
#define AG_RUN_FOLDER_H

#include "base/error.h"
#include "base/memory.h"

#include <limits.h>

#define AG__RUN_LOCK ".anegrad-run" /* it also keeps the folder out of a data set that contains it */
#define AG__RUN_METRICS "metrics.jsonl"
#define AG__RUN_REPORT "report.html"
#define AG__RUN_CARD "README.md"
#define AG__RUN_BEST "best"
#define AG__RUN_STALE_BEST "best.stale" /* from steps that were lost; it stays until there is a new best */
#define AG__RUN_CHECKPOINTS "checkpoints"

typedef struct ag__path {
    char text[PATH_MAX];
} ag__path;

typedef struct ag__run_folder {
    char           path[PATH_MAX - 128]; /* with room for the names of its files */
    int            lock;                 /* a descriptor, or -1 */
    bool           resumes, writes_card, is_new_default;
    bool           lock_is_temporary; /* this process made the file, and has not begun a run there */
    const ag__log *log;
} ag__run_folder;

/* In rising order. free(items) ends it. */
typedef AG__LIST(size_t) ag__step_list;

/* A NULL `out` takes a folder in runs/. It touches no file. */
ag_status ag__run_folder_name(ag__run_folder *folder, const char *out);
/* As ag__run_folder_claim, but it only looks at a folder that no run has marked yet. */
ag_status ag__run_folder_inspect(ag__run_folder *folder);
/* If the folder exists, locks it and checks that the run may write there. */
ag_status ag__run_folder_claim(ag__run_folder *folder);
/* Makes the folder if it is missing, and claims it. */
ag_status ag__run_folder_make(ag__run_folder *folder);
/* Whether the path still leads to the folder that was locked. The second sets a message if not. */
bool      ag__run_folder_is_held(const ag__run_folder *folder);
ag_status ag__run_folder_verify(const ag__run_folder *folder);
void      ag__run_folder_close(ag__run_folder *folder);

ag__path  ag__run_path(const ag__run_folder *folder, const char *name);
ag__path  ag__run_checkpoint_path(const ag__run_folder *folder, size_t step);
ag_status ag__run_list_checkpoints(const ag__run_folder *folder, ag__step_list *steps);
bool      ag__run_folder_has_weights(const ag__run_folder *folder);

/* Opens a file for the length of a run. The descriptor is never 0, 1 or 2, so that it does not receive what a
 * program with closed standard streams prints. Returns -1 and sets errno on failure. */
int ag__run_open_file(const char *path, int flags);
/* Whether `path` still leads to the open file. */
bool ag__run_file_is_at(int descriptor, const char *path);

#endif
