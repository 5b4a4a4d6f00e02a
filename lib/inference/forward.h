/* Scoring, for the rest of the library. */
#ifndef AG_INFERENCE_FORWARD_H
#define AG_INFERENCE_FORWARD_H

#include <anegrad/model.h>

/* The arrays are [n_rows][seq], and a pass holds at most batch x seq tokens. */
typedef struct ag__rows_to_score {
    size_t         n_rows, batch, seq;
    const int32_t *tokens, *targets;
    float         *losses;
    ag_stop_fn     should_stop;
    void          *should_stop_user;
} ag__rows_to_score;

/* As ag_model_score, for any number of rows. */
ag_status ag__model_score_rows(ag_model *model, const ag__rows_to_score *rows);

/* Returns `status`, unless the call overflowed or one of its results, which may be NULL, is not finite, and a
 * weight that is not finite explains that. */
ag_status ag__model_explain(ag_model *model, ag_status status, const float *results, size_t count);

#endif
