/* Data sets: text, JSONL and token files, as windows of `seq` tokens. */
#ifndef ANEGRAD_DATA_H
#define ANEGRAD_DATA_H

#include "model.h"
#include "tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_dataset ag_dataset;

typedef struct ag_dataset_options {
    size_t              size;
    const ag_tokenizer *tokenizer;    /* needed only while opening; NULL makes a byte a token */
    size_t              vocab_size;   /* the model's: every id must be below it; the tokenizer's */
    size_t              seq;          /* 256 */
    double              val_fraction; /* held out, from the end: 0 trains on all, 1 scores all */
    ag_log_fn           log;          /* told of skipped files, and of cut and dropped examples */
    void               *log_user;
} ag_dataset_options;

typedef struct ag_dataset_info {
    size_t   size;
    size_t   n_files, n_skipped_files;
    size_t   n_tokens;
    size_t   n_examples;      /* prompt and chat rows, one to a window; 0 where all is running text */
    size_t   n_cut;           /* examples that lost their end to `seq` */
    size_t   n_dropped;       /* examples with nothing to train on within `seq` */
    size_t   n_train_windows; /* in one epoch */
    size_t   n_val_windows;
    uint64_t fingerprint; /* of the tokens and their loss mask, wherever and however they are stored */
} ag_dataset_info;

/* Reads files and folders, in the order given. Fails if either part has too few tokens. */
AG_API ag_status ag_dataset_open(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                                 ag_dataset **out);
AG_API void      ag_dataset_destroy(ag_dataset *dataset);
AG_API void      ag_dataset_describe(const ag_dataset *dataset, ag_dataset_info *info);

/* Writes all tokens as one token file, which later opens with no tokenizing. */
AG_API ag_status ag_dataset_save(const ag_dataset *dataset, const char *path);

/* Windows [first, first + n_windows) of an endless order that depends on the seed alone: shuffled
 * epochs, each at a new offset. tokens and targets are [n_windows][seq]. */
AG_API ag_status ag_dataset_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                          size_t n_windows, int32_t *tokens, int32_t *targets);
/* The held-out windows, in order. A short one is padded with token 0 and AG_NO_TARGET. */
AG_API ag_status ag_dataset_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows,
                                        int32_t *tokens, int32_t *targets);

#ifdef __cplusplus
}
#endif
#endif
