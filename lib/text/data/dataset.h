/* A data set: running text, which is cut into windows, and examples, which are one window each. */
#ifndef AG_TEXT_DATASET_H
#define AG_TEXT_DATASET_H

#include "text/data/token_file.h"

/* Where an example is in the example part, and its rejected reply, if it has one, in `rejected`. */
typedef struct ag__example {
    uint64_t start, rejected_start;
    uint32_t length, rejected_length; /* in the index, at most seq + 1 */
} ag__example;

/* Tables of examples are kept in token stores, so that they too leave memory when they grow. */
ag_status   ag__example_append(ag__token_store *table, ag__example example);
ag__example ag__example_at(const ag__token_store *table, size_t index);

struct ag_dataset {
    /* What was read. */
    ag__token_store parts[AG__N_PARTS];
    ag__token_store rejected; /* the prompt and rejected reply of each preference pair */
    ag__token_store pairs;    /* a table of the examples that have one */
    AG__LIST(ag__mapping) token_files;
    uint64_t tokenizer; /* the fingerprint of the one that made the tokens; 0 if it is not known */
    bool     has_val_data;
    size_t   val_starts[AG__N_PARTS]; /* where separate validation data starts, or else the part's end */
    char    *train_source, *val_source;

    /* How it is divided into windows. */
    size_t          seq;
    bool            fits_seq;                 /* until the examples are indexed, `seq` is only a limit */
    ag__token_store examples;                 /* a table of those with something to train on */
    AG__LIST(size_t) length_counts;           /* how many examples need each `seq` */
    size_t n_too_long;                        /* dropped examples whose reply starts past `seq` */
    size_t n_paired_examples, n_rejected_cut; /* those that have a rejected reply; those that lose its end */
    size_t longest_rejected;                  /* the smallest `seq` that cuts no rejected reply */
    /* What follows these in each part is held out. */
    size_t n_train_tokens, n_train_examples;
    /* The first windows of an epoch and of the held-out part are text, and the others examples. */
    size_t          n_train_text_windows, n_val_text_windows;
    ag_dataset_info info;
};

/* Indexes the examples, holds a part out, and fails if too little is left. `name` is for that message. */
ag_status ag__dataset_divide(ag_dataset *dataset, double val_fraction, const char *name,
                             const ag__caller *caller);

/* Fails if a mapped token file has been written to. */
ag_status ag__dataset_check_files(const ag_dataset *dataset);

#endif
