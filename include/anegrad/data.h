/* Data sets: text, rows and token files, as windows (training sequences) of `seq` tokens. */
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
    const ag_tokenizer *tokenizer;  /* Needed only while opening. Default: each byte is a token. */
    size_t              vocab_size; /* Every id must be below this. Default: the tokenizer's size. */
    size_t              seq;        /* Tokens in a window. Default: 256. */
    /* The share that is held out, from the end. 0 trains on all of the data, and 1 scores all of it. Below 1,
     * it is ignored if there is validation data: `val_paths`, or a folder's validation split. */
    double    val_fraction;
    ag_log_fn log; /* Is told which file was used for what, and what was skipped, cut or dropped. */
    void     *log_user;

    const char *const *val_paths; /* Files and folders of validation data. */
    size_t             n_val_paths;
    /* With a val_fraction of 1, the split of a folder to read: "train", "validation" or "test". Default:
     * "auto", the last of these that the folder has. */
    const char *split;
    const char *columns; /* Other names for a row's members, as in "prompt=question,completion=answer". */
    /* How prompt and completion rows are encoded: "chat" or "raw". Default: "auto", which follows
     * `recorded_prompt_format`, and is raw where there is no record. */
    const char        *prompt_format;
    const char        *recorded_prompt_format; /* Default: that of ag_tokenizer_prompt_format. */
    const char *const *template_args;          /* Variables for the chat template, each "KEY=VALUE". */
    size_t             n_template_args;
    /* The rules to read by, so that a stored run gets the tokens that it began with. 1 is anegrad 0.1.0's.
     * The log is told if the newest rules would give other tokens. Default: the newest. */
    size_t reader_version;
    /* Called often while opening, with `log_user`. Non-zero ends the call with AG_ERR_CANCELLED. */
    ag_stop_fn is_cancelled;
    /* Where `seq` is 0, this takes the shortest window that cuts no example, but no longer than this. Running
     * text gets at least 256 tokens. ag_dataset_info has the result. */
    size_t max_seq;
} ag_dataset_options;

/* Its strings belong to the data set. */
typedef struct ag_dataset_info {
    size_t   size;
    size_t   n_files, n_skipped_files;
    size_t   n_tokens;
    size_t   n_examples;      /* Prompts and chats, one to a window. 0 if all the data is running text. */
    size_t   n_cut;           /* Examples that lost their end to `seq`. */
    size_t   n_dropped;       /* Examples with nothing to train on within `seq`. */
    size_t   n_train_windows; /* In one epoch. */
    size_t   n_val_windows;
    uint64_t fingerprint; /* A hash of the tokens and their loss mask, however they are stored. */

    size_t longest_example; /* The smallest `seq` that cuts no example. 0 if there are none. */
    size_t n_chats;         /* Rows that were encoded with the chat template. */
    size_t n_pairs;         /* Rows that are preference pairs. */
    size_t n_left_out;      /* Rows that are marked as not to be trained. */
    size_t reader_version;  /* Store it with a run, and pass it back to resume. */
    /* What a run should record: "raw" if prompts were encoded raw, else "chat" if there are chats, else NULL.
     */
    const char *prompt_format;
    /* Where each part came from, in words, such as "d/valid.jsonl" or "the last 10% of chats.jsonl". NULL for
     * an empty part. */
    const char *train_source, *val_source;
    size_t      seq; /* Tokens in a window. */
} ag_dataset_info;

/* Reads files and folders, in the order given. "-" is standard input. Fails if either part has too few
 * tokens. */
AG_API ag_status ag_dataset_open(const char *const *paths, size_t n_paths, const ag_dataset_options *options,
                                 ag_dataset **out);
AG_API void      ag_dataset_destroy(ag_dataset *dataset);
AG_API void      ag_dataset_describe(const ag_dataset *dataset, ag_dataset_info *info);

/* Reads the contents of one file from memory, and keeps nothing of them. `name` stands for the file's name,
 * in messages and in choosing the format. gzip and token files are not taken. */
AG_API ag_status ag_dataset_from_text(const char *name, const void *bytes, size_t size_bytes,
                                      const ag_dataset_options *options, ag_dataset **out);
/* Copies token ids. With `n_examples` 0 they are running text. Otherwise they are examples, one after
 * another, whose `lengths` add up to `n_ids`. `loss_mask` is NULL to train on every token of the examples, or
 * has a non-zero byte for each token to train on. */
AG_API ag_status ag_dataset_from_ids(const int32_t *ids, const uint8_t *loss_mask, size_t n_ids,
                                     const size_t *lengths, size_t n_examples,
                                     const ag_dataset_options *options, ag_dataset **out);

/* The smallest `seq` that leaves this share of the examples uncut: 0.5 gives the median, and 0 the shortest.
 */
AG_API size_t ag_dataset_length_quantile(const ag_dataset *dataset, double share);

/* Writes one token file, which later opens with no tokenizing. It has all the tokens but those of separate
 * validation data and of rejected replies. */
AG_API ag_status ag_dataset_save(const ag_dataset *dataset, const char *path);

/* Windows [first, first + n_windows) of an endless order that depends on the seed alone: shuffled
 * epochs, each at a new offset. tokens and targets are [n_windows][seq]. */
AG_API ag_status ag_dataset_train_windows(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                          size_t n_windows, int32_t *tokens, int32_t *targets);
/* The held-out windows, in order. A short one is padded with token 0 and AG_NO_TARGET. */
AG_API ag_status ag_dataset_val_windows(const ag_dataset *dataset, size_t first, size_t n_windows,
                                        int32_t *tokens, int32_t *targets);

/* A preference pair's window holds its prompt and chosen reply. These give the same windows as the two calls
 * above, with the rejected reply in its place. A window that is no pair has no targets. */
AG_API ag_status ag_dataset_train_rejected(const ag_dataset *dataset, uint64_t seed, uint64_t first,
                                           size_t n_windows, int32_t *tokens, int32_t *targets);
AG_API ag_status ag_dataset_val_rejected(const ag_dataset *dataset, size_t first, size_t n_windows,
                                         int32_t *tokens, int32_t *targets);

#ifdef __cplusplus
}
#endif
#endif
