/* A data set: running text, which is cut into windows, and examples, which are one window each. */
#ifndef AG_TEXT_DATASET_H
#define AG_TEXT_DATASET_H

#include "text/data/token_file.h"

typedef struct ag__example {
    size_t start, length; /* on the example tape; at most seq + 1 words */
} ag__example;

struct ag_dataset {
    ag__tape parts[AG__N_PARTS];
    AG__LIST(ag__mapping) token_files;
    uint64_t tokenizer; /* the fingerprint of the one that made the tokens; 0 if it is not known */

    size_t seq;
    AG__LIST(ag__example) examples; /* those with something to train on */
    /* What follows these in each part is held out. */
    size_t n_train_tokens, n_train_examples;
    /* The first windows of an epoch and of the held-out part are text, and the others examples. */
    size_t          n_train_text_windows, n_val_text_windows;
    ag_dataset_info info;
};

/* Fills the tapes, and the counts of files and tokens and the fingerprint in `info`. */
ag_status ag__dataset_read(ag_dataset *dataset, const char *const *paths, size_t n_paths,
                           const ag_dataset_options *options);

#endif
