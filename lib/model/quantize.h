/* Quantizing on loading. Loading only marks the matrices. Each is converted when the model is first used, a
 * piece at a time, so the dense model is never in memory as a whole. */
#ifndef AG_MODEL_QUANTIZE_H
#define AG_MODEL_QUANTIZE_H

#include "model/model.h"

/* The format that a weight gets in a model of the `wanted` one, or AG__DENSE. An export uses it too. The
 * choices are llama.cpp's, but for a head, which is always Q8_0 here. */
ag__block_format ag__quantized_format(const ag__graph *graph, const ag__param *weight, bool is_head,
                                      ag__block_format wanted);
/* Whether a matrix stays dense only because its rows are no whole number of blocks. */
bool ag__is_too_ragged(const ag__param *weight);
/* Says that `count` such matrices, of which that is the first, are `what`. */
void ag__note_ragged(const ag__log *log, size_t count, const ag__param *first, const char *what);

/* In an adapter's metadata: the format that its base was quantized to on loading. */
#define AG__QUANTIZE_KEY "anegrad_quantize"

/* Marks each matrix that the format would make smaller, in place of any earlier marks. */
void ag__mark_for_quantizing(ag__graph *graph, ag__block_format wanted);
/* The same for ag_model_options' `quantize`, whose default is what the model's adapter was trained with. It
 * says which matrices must stay dense. */
ag_status ag__model_choose_format(ag_model *model, const char *option);

/* Fills `blocks` from a marked parameter's `data`. It fails if a value is not finite, or is too large. */
ag_status ag__param_quantize(const ag_model *model, const ag__param *param, void *blocks);
/* Rounds a marked parameter's values as the conversion will. */
void ag__param_round(const ag__param *param, float *values);

/* Says what preparing the model is about to quantize, and what training it is about to make dense. */
void ag__note_conversions(const ag_model *model, bool for_training);

#endif
