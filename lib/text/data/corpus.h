/* The files that a user's paths stand for, and reading the text in them. */
#ifndef AG_TEXT_CORPUS_H
#define AG_TEXT_CORPUS_H

#include "base/memory.h"
#include "text/span.h"

typedef enum ag__file_kind { AG__TEXT_FILE, AG__JSONL_FILE, AG__TOKEN_FILE } ag__file_kind;

typedef struct ag__corpus_file {
    char         *path;
    ag__file_kind kind;
} ag__corpus_file;

/* Zeroed is empty. */
typedef struct ag__corpus {
    AG__LIST(ag__corpus_file) files;
    size_t n_skipped;
} ag__corpus;

/* Lists the paths in the order given, and each folder depth first by its names' bytes. What a folder
 * holds that is no data is logged and skipped. */
ag_status ag__corpus_list(ag__corpus *corpus, const char *const *paths, size_t n_paths, const ag__log *log);
void      ag__corpus_free(ag__corpus *corpus);

/* Receives clean text that has not been taken yet; the part from `fresh` on is new. Sets *taken to how
 * much of the start it has used, which at the end of the file is all. */
typedef ag_status (*ag__text_fn)(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken);

/* Streams a file in any of the forms of base/encoding.h. */
ag_status ag__stream_text(const char *path, ag__text_fn take, void *user);

#endif
