/* What the GEMMs share: the walk over a block's tiles, and the storing of a tile's sums. */

/* C = A B + addend, on at most TILE_ROWS rows and MAX_VECTORS vectors. */
typedef struct tile {
    const char     *a; /* all TILE_ROWS are read */
    size_t          a_row_bytes, a_k_group_bytes;
    const uint32_t *b; /* a panel, as wide as n_cols rounded up to whole vectors */
    size_t          n_steps, n_rows, n_cols;
    ag__rows        c, addend;
} tile;

#define EACH_SUM                           \
    UNROLL                                 \
    for (size_t i = 0; i < TILE_ROWS; i++) \
        UNROLL                             \
    for (size_t v = 0; v < n_vectors; v++)

/* Any size and element types, from memory. */
static void finish_edge(const tile *t, vec sums[TILE_ROWS][MAX_VECTORS]) {
    for (size_t i = 0; i < t->n_rows; i++)
        EACH_VECTOR(t->n_cols, {
            vec sum = sums[i][at / LANES];
            if (t->addend.data) sum += vec_read(t->addend, i, at, n);
            vec_write(t->c, i, at, n, sum);
        });
}

INLINE void finish_tile(const size_t n_vectors, const tile *t, vec sums[TILE_ROWS][MAX_VECTORS]) {
    const ag__rows c = t->c, addend = t->addend;
    if (t->n_rows < TILE_ROWS || t->n_cols < n_vectors * LANES || c.dtype == AG__F16 ||
        addend.dtype == AG__F16) {
        vec      spilled[TILE_ROWS][MAX_VECTORS];
        EACH_SUM spilled[i][v] = sums[i][v];
        finish_edge(t, spilled);
        return;
    }
    if (addend.data && addend.dtype == AG__F32) {
        EACH_SUM sums[i][v] += vec_read(typed(addend, AG__F32), i, v * LANES, LANES);
    } else if (addend.data) {
        EACH_SUM sums[i][v] += vec_read(typed(addend, AG__BF16), i, v * LANES, LANES);
    }
    if (c.dtype == AG__F32) {
        EACH_SUM vec_write(typed(c, AG__F32), i, v * LANES, LANES, sums[i][v]);
    } else {
        EACH_SUM vec_write(typed(c, AG__BF16), i, v * LANES, LANES, sums[i][v]);
    }
}

/* The next panel of B, in columns. A tile of one vector has too few sums to keep the multipliers busy,
 * so four vectors go as two and two. */
INLINE size_t panel_width(size_t max_vectors, size_t n_left) {
    size_t widest = max_vectors * LANES;
    if (n_left > widest + LANES) return widest;
    return n_left > widest ? 2 * LANES : ag__round_up(n_left, LANES);
}

/* Spreads the prefetches evenly: once a fraction of the tiles has begun, that fraction of each region's rows
 * has been prefetched. */
static void prefetch_ahead(const ag__block *block, size_t *n_prefetched, size_t n_begun, size_t n_tiles) {
    for (size_t i = 0; i < block->n_ahead; i++) {
        const ag__region *region = &block->ahead[i];
        for (; n_prefetched[i] < region->n_rows && n_prefetched[i] * n_tiles < region->n_rows * n_begun;
             n_prefetched[i]++)
            ag__prefetch_row(region, n_prefetched[i]);
    }
}

typedef struct tiling {
    void (*multiply)(const tile *t);
    ag__left (*pack_left)(const ag__packing *p);
    size_t max_vectors, n_steps, column_words; /* the last is a packed column's size */
} tiling;

/* Packs the next left operand from where it has got to, up to `end_k`. */
INLINE void pack_next(tiling with, ag__packing *next, size_t end_k) {
    if (!next || end_k <= next->first_k) return;
    next->end_k = end_k;
    with.pack_left(next);
    next->first_k = end_k;
}

/* A few rows of A stay in the L1 cache while the panels of B stream past them from L2. */
INLINE void multiply_by_tiles(const ag__block *block, tiling with) {
    const ag__left *a = &block->a;
    tile   t = {.a_row_bytes = a->row_bytes, .a_k_group_bytes = a->k_group_bytes, .n_steps = with.n_steps};
    size_t n_prefetched[AG__MAX_REGIONS] = {0}, n_begun = 0;
    size_t n_tiles = ag__ceil_div(block->m, TILE_ROWS) * ag__ceil_div(block->n, with.max_vectors * LANES);

    const char *panel = a->data;
    for (size_t row = 0, in_panel = 0; row < block->m; row += TILE_ROWS, in_panel += TILE_ROWS) {
        if (in_panel == a->panel_rows) panel += a->panel_bytes, in_panel = 0;
        t.a      = panel + in_panel * a->row_bytes;
        t.n_rows = ag__min(TILE_ROWS, block->m - row);
        for (size_t col = 0; col < block->n; col += t.n_cols) {
            t.n_cols = ag__min(panel_width(with.max_vectors, block->n - col), block->n - col);
            t.b      = (const uint32_t *)block->b + col * with.column_words;
            t.c      = ag__rows_from(block->c, row, col);
            t.addend = ag__rows_from(block->addend, row, col);

            prefetch_ahead(block, n_prefetched, ++n_begun, n_tiles);
            with.multiply(&t);
            pack_next(with, block->next, n_prefetched[0] & ~(size_t)1);
        }
    }
    if (block->next) pack_next(with, block->next, block->next->k);
}
