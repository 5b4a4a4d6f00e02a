/* A model's weights with its adapter merged in, in fp32, read a few rows at a time. */
#ifndef AG_EXPORT_MERGE_H
#define AG_EXPORT_MERGE_H

#include "model/weights.h"

/* weight + scale B A. Only the parameters are set until it is opened. */
typedef struct ag__merged {
    const char      *name;
    const ag__param *weight; /* the base's, or the adapter's copy */
    const ag__param *a, *b;  /* or NULL */

    float *values;       /* the whole weight, where it cannot be read in place */
    float *left, *right; /* the update is left [rows, rank] times right [rank, cols] */
    float *update;       /* one row */
    size_t rank;
} ag__merged;

/* Zeroed is empty; free(list.items) ends it. */
typedef AG__LIST(ag__merged) ag__merged_list;

/* Whether the model ties its head to the embedding, but its adapter changes either. The merged model then
 * has a head of its own. */
bool ag__merge_unties(const ag_model *model);
/* The tensors of the merged model, in the order of its parameters. */
ag_status ag__merge_list(const ag_model *model, ag__merged_list *list);

/* Call ag__merged_close whatever the status. */
ag_status ag__merged_open(const ag_model *model, ag__merged *tensor);
void      ag__merged_read(const ag__merged *tensor, size_t first_row, size_t n_rows, float *out);
void      ag__merged_close(ag__merged *tensor);

/* A parameter's values, [rows, cols] or transposed, to be freed with free(). */
ag_status ag__read_matrix(const ag_model *model, const ag__param *param, bool transposes, float **out);

#endif
