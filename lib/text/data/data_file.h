/* One file of data: what its name and its first bytes show it to be, and reading it. */
#ifndef AG_TEXT_DATA_FILE_H
#define AG_TEXT_DATA_FILE_H

#include "text/data/layout.h"

typedef enum ag__file_kind {
    AG__TEXT_FILE,
    AG__JSON_FILE,
    AG__TABLE_FILE,
    AG__TOKEN_FILE,
    AG__FOREIGN_FILE /* data in a format that is not read, such as Parquet or zip */
} ag__file_kind;

typedef enum ag__split { AG__NO_SPLIT, AG__TRAIN_SPLIT, AG__VALIDATION_SPLIT, AG__TEST_SPLIT } ag__split;

/* Set `path`, which the file then owns, and for data in memory also `memory`. Zero the rest. */
typedef struct ag__data_file {
    char    *path;
    ag__span memory;

    uint64_t         device, inode; /* 0 for memory, a pipe or a file that is missing */
    ag__file_kind    kind;
    ag__table_format table;
    char            *problem;     /* NULL, or why it cannot be read, with its path */
    char            *no_layout;   /* NULL, or why it has no rows that are known, though it looks like rows */
    bool             is_document; /* one JSON value that is no row, such as a program's settings */
    bool             is_dataset_card; /* it starts with the metadata of a Hugging Face data set */
    ag__stream      *pipe;            /* open since it was identified, because it can be read only once */

    /* These are for the list of files (corpus.h). */
    size_t folder_length; /* of the folder that the user gave, at the start of `path`; 0 for a named file */
    ag__split split;
    enum { AG__MAIN_DATA, AG__VALIDATION_DATA, AG__UNUSED } use;
} ag__data_file;

/* What all the reading of one data set shares. */
typedef struct ag__read_context {
    ag__caller  caller;
    ag__columns columns;
    bool        is_version_1;   /* see version_1.h */
    bool        takes_any_text; /* JSON and tables with no known layout are read as text */
} ag__read_context;

/* Fills in the kind. A fault of the file is no failure here: it goes into `problem`. */
ag_status ag__data_file_identify(ag__data_file *file, ag__read_context *context);
void      ag__data_file_free(ag__data_file *file);

/* The path, or "standard input" for "-". */
const char *ag__data_file_name(const ag__data_file *file);
/* Whether the name, less any ".gz", ends in one of the extensions, which are listed as ".a.b.c". */
bool ag__has_extension(const char *path, const char *extensions);

/* A pipe can be read once, and any other file again and again. */
ag_status ag__data_file_read_text(ag__data_file *file, const ag__caller *caller, ag__text_fn take,
                                  void *user);
ag_status ag__data_file_read_objects(ag__data_file *file, const ag__caller *caller, ag__object_fn visit,
                                     void *user);

/* AG_ERR_INVALID marks the row as bad, and reading goes on. Bad rows are reported together at the end. */
typedef ag_status (*ag__row_fn)(void *user, const ag__row *row);
ag_status ag__data_file_read_rows(ag__data_file *file, const ag__caller *caller, ag__layout_reader *layouts,
                                  ag__row_fn visit, void *user);

#endif
