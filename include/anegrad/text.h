/* Text: tokenizers, data sets and generation, and a model's loss and answers on a data set. */
#ifndef ANEGRAD_TEXT_H
#define ANEGRAD_TEXT_H

#include "data.h"
#include "generate.h"
#include "tokenizer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_evaluate_options {
    size_t size;
    size_t batch;       /* The most windows to score at once. Default: as many as hold 1,024 tokens. */
    size_t max_windows; /* Scores only this many windows, evenly spread. Default: all. */
    /* If not NULL, the call is collective, and the ranks share out rank 0's windows: see exchange.h. */
    const struct ag_exchange *exchange;
    ag_stop_fn                should_stop; /* Non-zero ends the call with AG_ERR_CANCELLED. */
    void                     *should_stop_user;
} ag_evaluate_options;

/* The mean cross-entropy for each target of the held-out windows, in nats. `n_targets` may be NULL. */
AG_API ag_status ag_model_evaluate(ag_model *model, const ag_dataset *dataset,
                                   const ag_evaluate_options *options, double *loss, size_t *n_targets);

/* ---- Answering many prompts: several at once, with a shared prefix computed once ---- */

/* Its strings are valid UTF-8, and last until the callback returns. */
typedef struct ag_answer {
    size_t      size;
    size_t      index;
    const char *prompt; /* as the model sees it, with the chat template's markers */
    const char *text;
    const char *expected; /* NULL unless it is being scored */
    size_t      is_match; /* 0 or 1 */
} ag_answer;

/* Gets the answers in order. Non-zero ends the call with AG_ERR_CANCELLED. */
typedef int (*ag_answer_fn)(void *user, const ag_answer *answer);

typedef struct ag_answer_options {
    size_t size;
    size_t batch; /* Sequences at once, or fewer if memory is short. Default: 16. */
    /* Its on_text is not called. Prompt i samples with the seed plus i. Default: greedy. */
    const ag_generator_options *sampling;
    ag_answer_fn                on_answer;
    void                       *on_answer_user;
} ag_answer_options;

typedef struct ag_answer_totals {
    size_t size;
    size_t n_answers, n_matches;
    size_t n_cut; /* answers that reached their limit of tokens */
    size_t n_prompt_tokens, n_reused, n_new_tokens;
    size_t batch;
    double seconds;
} ag_answer_totals;

/* Generates each reply of the held-out examples, and counts those that equal the data's, apart from white
 * space at the ends. An answer may run 16 tokens past the expected one. The data set must cut no example. */
AG_API ag_status ag_model_exact_match(ag_model *model, const ag_tokenizer *tokenizer,
                                      const ag_dataset *dataset, const ag_answer_options *options,
                                      ag_answer_totals *totals);

/* Answers each row of these files, and writes the rows to `out` as JSONL, with the answer as "generated". A
 * row needs no reply, and each line of a text file is a prompt. `reading` must have the tokenizer. A call
 * that is cancelled writes the rows that were finished. */
AG_API ag_status ag_model_answer_files(ag_model *model, const char *const *paths, size_t n_paths,
                                       const ag_dataset_options *reading, const char *out,
                                       const ag_answer_options *options, ag_answer_totals *totals);

#ifdef __cplusplus
}
#endif
#endif
