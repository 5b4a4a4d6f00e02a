/* The files that a user's paths stand for, and what each of them is used for. */
#ifndef AG_TEXT_CORPUS_H
#define AG_TEXT_CORPUS_H

#include "text/data/data_file.h"

/* Zeroed is empty. */
typedef struct ag__corpus {
    AG__LIST(ag__data_file) files;
    size_t n_skipped;
    bool   has_splits;
} ag__corpus;

/* What is wanted of data that has splits. Data with none is all wanted. */
typedef struct ag__split_choice {
    ag__split split;            /* AG__NO_SPLIT takes the test split, or else validation, or else train */
    bool      takes_validation; /* the validation split is wanted too, as the validation data */
    bool      is_validation;    /* all that is found is validation data */
    bool      is_for_training;
} ag__split_choice;

/* Adds the paths in the order given, and each folder depth first by its names' bytes. What a folder holds
 * that is no data is logged and skipped. */
ag_status ag__corpus_list(ag__corpus *corpus, const char *const *paths, size_t n_paths,
                          const ag__split_choice *choice, ag__read_context *context);
/* Adds one file whose contents are in memory. */
ag_status ag__corpus_add_memory(ag__corpus *corpus, const char *name, ag__span memory,
                                ag__read_context *context);
void      ag__corpus_free(ag__corpus *corpus);

/* Appends such words as "a.txt, b.txt, c.txt and 3 more files" for the files with that use, and returns
 * how many they are. */
size_t ag__corpus_describe(const ag__corpus *corpus, unsigned use, ag__string *words);

/* ---- For the files that implement the above. ---- */

/* The files of one folder, or all the files that were named. */
typedef struct ag__file_group {
    ag__corpus    *corpus;
    size_t         first;
    const char    *folder; /* NULL for the named files */
    const ag__log *log;
} ag__file_group;

/* The group's file after `file`, its first for NULL, and NULL at the end. */
ag__data_file *ag__group_next(const ag__file_group *group, const ag__data_file *file);
#define EACH_FILE(file, group) for (ag__data_file * (file) = NULL; ((file) = ag__group_next(group, file));)

/* Logs why, and takes the file out of the group. A NULL reason stands for the file's own problem. */
void ag__group_skip(const ag__file_group *group, ag__data_file *file, const char *reason);

/* Skips what is no data, finds the splits, and gives each file its use (splits.c). */
ag_status ag__group_select(const ag__file_group *group, const ag__split_choice *choice);

#endif
