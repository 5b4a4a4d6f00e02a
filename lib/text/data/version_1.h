/* How anegrad 0.1.0 read data. A run that it stored must resume on the very tokens that it began with, so
 * these rules never change. It knew no splits, tables or gzip, went by a file's name alone, and read only a
 * row's "messages", "prompt", "completion" and "text". */
#ifndef AG_TEXT_VERSION_1_H
#define AG_TEXT_VERSION_1_H

#include "text/data/corpus.h"

/* For a file that holds no tokens. */
ag_status ag__version_1_identify(ag__data_file *file, const ag__stream *stream);
/* Skips the files of a folder that were not read. */
ag_status ag__version_1_select(const ag__file_group *group);
/* An ag__object_fn, whose `user` is the ag__dataset_builder. */
ag_status ag__version_1_add_row(void *user, cJSON *object);

#endif
