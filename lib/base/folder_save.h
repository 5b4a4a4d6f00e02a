/* Saves the files of a model as one unit, into a folder that may hold other things, such as a run's
 * checkpoints. Readers trust every model file in a folder, so none of another model may remain.
 *
 * The files are written into a hidden subfolder, and moved into place once all are on disk. After a crash
 * the folder holds the old model or the new one, never a mix: see ag__folder_save_recover. */
#ifndef AG_BASE_FOLDER_SAVE_H
#define AG_BASE_FOLDER_SAVE_H

#include "base/error.h"
#include "base/memory.h"

/* Kinds of file that anegrad, transformers or mlx-lm read from a folder. */
enum {
    AG__WEIGHT_FILES    = 1, /* weights and adapters, and their configs */
    AG__TOKENIZER_FILES = 2, /* vocabularies and chat templates */
    AG__SETTINGS_FILES  = 4, /* generation_config.json */
    AG__MODEL_FILES     = 7
};

unsigned ag__model_file_kind(const char *name); /* 0 for any other name */

typedef struct ag__saved_file {
    const char *name;
    const char *text; /* NULL for one that the caller writes */
} ag__saved_file;

/* Set the first five fields and zero the rest. ag__folder_save_end ends it, whatever has failed. */
typedef struct ag__folder_save {
    const char    *folder;
    unsigned       kinds;      /* a file of these kinds that is not in the save is stale */
    bool           overwrites; /* otherwise a file of the same name with other contents is refused */
    bool           sets_aside; /* renames a stale file to NAME.stale; otherwise it is refused */
    const ag__log *log;

    AG__LIST(ag__saved_file) files;
    ag__arena arena;
    bool      is_open, made_folder;
    int       descriptor; /* of the folder, which is locked while the save is open */
} ag__folder_save;

/* Copies both strings. A later file replaces an earlier one of the same name. */
ag_status ag__folder_save_add(ag__folder_save *save, const char *name, const char *text);

/* Fails if the save would be refused. It writes nothing. */
ag_status ag__folder_save_check(const ag__folder_save *save);

/* Makes the folder, checks it, and writes the files that have a text. */
ag_status ag__folder_save_begin(ag__folder_save *save);
/* Where the caller writes a file that has no text, after the save has begun. NULL when memory runs out. */
const char *ag__folder_save_path(ag__folder_save *save, const char *name);
ag_status   ag__folder_save_commit(ag__folder_save *save);
void        ag__folder_save_end(ag__folder_save *save);

/* Finishes a save that was killed while it moved its files. Until then the folder has no config, so no
 * program takes it for a model. Call it before reading a folder. */
void ag__folder_save_recover(const char *path);

/* Deletes a folder's model files, and the folder if that empties it. A missing folder is no error. */
ag_status ag__saved_model_remove(const char *path);

#endif
