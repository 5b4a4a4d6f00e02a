#include "inference/feeds.h"

#include <math.h>

static void feed_ids(const ag__executable *exe, ag__feed feed, size_t n_sequences, size_t length,
                     const int32_t *ids, int32_t padding) {
    int32_t *to     = exe->bound.feeds[feed];
    size_t   stride = exe->bound.plan->padded_seq;
    for (size_t i = 0; i < exe->bound.plan->feed_size[feed]; i++)
        to[i] =
            i / stride < n_sequences && i % stride < length ? ids[i / stride * length + i % stride] : padding;
}

/* The angle is rounded to fp32, as transformers rounds it. */
static void feed_positions(ag__executable *exe, size_t first) {
    const ag__plan *plan    = exe->bound.plan;
    float          *cosines = exe->bound.feeds[AG__COSINES], *sines = exe->bound.feeds[AG__SINES];
    size_t          width = plan->spec.batch * plan->padded_seq;
    for (size_t i = 0; i < plan->feed_size[AG__COSINES]; i++) {
        float angle = (float)(first + i % width % plan->padded_seq) *
                      exe->runtime->graph->rope_rows.items[i / width].frequency;
        cosines[i] = cosf(angle);
        sines[i]   = sinf(angle);
    }
    exe->bound.first_position = first + 1;
}

void ag__feed_sequences(ag__executable *exe, size_t n_sequences, size_t length, size_t first,
                        const int32_t *tokens, const int32_t *targets) {
    feed_ids(exe, AG__TOKENS, n_sequences, length, tokens, 0);
    if (targets) feed_ids(exe, AG__TARGETS, n_sequences, length, targets, AG_NO_TARGET);
    if (exe->bound.first_position != first + 1) feed_positions(exe, first);
}
