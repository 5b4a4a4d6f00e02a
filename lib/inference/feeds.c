#include "inference/feeds.h"

#include "base/random.h"

ag_status ag__columns_reset(ag__columns *c, size_t width, size_t n_selected) {
    size_t count = (2 + AG__LAYOUT_ROWS) * width + 3 * n_selected;
    if (!ag__grow(&c->memory.items, &c->memory.capacity, count, sizeof(int32_t))) return AG__NO_MEMORY();
    int32_t *next = memset(c->memory.items, 0, count * sizeof(int32_t));
    c->width      = width;
    c->n_selected = n_selected;
    c->tokens     = next;
    c->lengths    = next += width;
    for (size_t row = 0; row < AG__LAYOUT_ROWS; row++)
        c->layout[row] = next += width;
    c->selected = next += width;
    c->targets  = next += n_selected;
    c->weights  = (float *)(void *)(next + n_selected);
    for (size_t i = 0; i < width; i++) {
        c->layout[AG__LAYOUT_END][i]      = (int32_t)i + 1;
        c->layout[AG__LAYOUT_SEQUENCE][i] = -1;
    }
    for (size_t i = 0; i < n_selected; i++)
        c->targets[i] = AG_NO_TARGET;
    return AG_OK;
}

static void feed(const ag__executable *exe, ag__feed which, const int32_t *values) {
    memcpy(exe->bound.feeds[which], values, exe->bound.plan->feed_size[which] * sizeof *values);
}

/* Full sequences have the same positions in every step, and so the same tables. */
static void feed_rope(ag__executable *exe, const ag__columns *c) {
    const int32_t *positions = c->layout[AG__LAYOUT_POSITION];
    uint64_t       hash      = ag__hash_bytes(1, positions, c->width * sizeof *positions);
    hash                     = ag__hash_bytes(hash, c->lengths, c->width * sizeof *c->lengths);
    if (exe->bound.frame->feeds_hash == hash) return;
    ag__rope_fill(exe->runtime->graph, exe->bound.plan->feed_size[AG__COSINES] / c->width, positions,
                  c->lengths, c->width, exe->bound.feeds[AG__COSINES], exe->bound.feeds[AG__SINES]);
    exe->bound.frame->feeds_hash = hash;
}

void ag__feed_columns(ag__executable *exe, const ag__columns *c, double loss_scale) {
    const ag__plan *plan = exe->bound.plan;
    feed(exe, AG__TOKENS, c->tokens);
    feed(exe, AG__POSITIONS, c->layout[AG__LAYOUT_POSITION]);
    feed(exe, AG__LAYOUT, c->layout[0]);
    feed(exe, AG__SELECTED, c->selected);
    feed(exe, AG__TARGETS, c->targets);
    feed_rope(exe, c);
    float *scales = exe->bound.feeds[AG__LOSS_SCALE];
    for (size_t i = 0; i < plan->feed_size[AG__LOSS_SCALE]; i++)
        scales[i] = (float)(plan->spec.is_weighted ? loss_scale * c->weights[i] : loss_scale);
}
