/* What the GEMMs share: the walk over a block's tiles, and the storing of a tile's sums. */

/* C = A B + addend, on at most TILE_ROWS rows and MAX_VECTORS vectors. */
typedef struct tile {
    const char     *a; /* all TILE_ROWS are read */
    size_t          a_row_bytes, a_k_group_bytes;
    const uint32_t *b; /* a panel, as wide as n_cols rounded up to whole vectors */
    size_t          n_steps, n_rows, n_cols;
    ag__rows        c, addend;
    /* Lines of the next A. A tile prefetches them between its steps, since a burst would stall it. */
    const char *const *lines;
    size_t             n_lines;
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

INLINE void prefetch_lines(const tile *t, size_t first, size_t end) {
    for (size_t i = first; i < end && i < t->n_lines; i++)
        __builtin_prefetch(t->lines[i], 0, 2);
}

/* How far a block has got. Once a fraction of its tiles has begun, that fraction of each region's rows has
 * been prefetched. */
typedef struct progress {
    size_t n_begun, n_tiles, n_rows[AG__MAX_REGIONS];
} progress;

INLINE bool is_due(const progress *at, const ag__region *regions, size_t i) {
    return at->n_rows[i] < regions[i].n_rows && at->n_rows[i] * at->n_tiles < regions[i].n_rows * at->n_begun;
}

enum { MAX_LINES = 512 };

/* Lists the first region's lines for the next tile, and prefetches the others', which are few. */
INLINE size_t prefetch_ahead(const ag__block *block, progress *at, const char *lines[MAX_LINES]) {
    const ag__region a       = block->ahead[0];
    size_t           n_lines = 0;
    for (; is_due(at, &a, 0); at->n_rows[0]++) {
        const char *row = a.data + at->n_rows[0] * a.pitch_bytes, *line = ag__line_of(row);
        size_t      end =
            ag__min(n_lines + ag__ceil_div((size_t)(row - line) + a.row_bytes, AG__LINE_BYTES), MAX_LINES);
        for (; n_lines < end; line += AG__LINE_BYTES)
            lines[n_lines++] = line;
    }
    for (size_t i = 1; i < block->n_ahead; i++)
        for (; is_due(at, block->ahead, i); at->n_rows[i]++)
            ag__prefetch_row(&block->ahead[i], at->n_rows[i]);
    return n_lines;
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

/* Packs a tile's rows of an A that is not transposed. */
INLINE ag__left pack_tile_rows(tiling with, ag__packing rows, size_t first, size_t count) {
    rows.from.rows = ag__rows_from(rows.from.rows, first, 0);
    rows.n = rows.n_padded = count;
    return with.pack_left(&rows);
}

/* A few rows of A stay in the L1 cache while the panels of B stream past them from L2. */
INLINE void multiply_by_tiles(const ag__block *block, tiling with) {
    const char *lines[MAX_LINES];
    ag__left    a = block->a;
    tile        t = {.n_steps = with.n_steps, .lines = lines};
    progress    at;
    at.n_begun = 0;
    at.n_tiles = ag__ceil_div(block->m, TILE_ROWS) * ag__ceil_div(block->n, with.max_vectors * LANES);
    for (size_t i = 0; i <= block->n_ahead && i < AG__MAX_REGIONS; i++)
        at.n_rows[i] = 0;

    for (size_t row = 0, in_panel = 0; row < block->m; row += TILE_ROWS, in_panel += TILE_ROWS) {
        t.n_rows = ag__min(TILE_ROWS, block->m - row);
        if (block->unpacked)
            a = pack_tile_rows(with, *block->unpacked, row, t.n_rows), in_panel = 0;
        else if (in_panel == a.panel_rows)
            a.data += a.panel_bytes, in_panel = 0;
        t.a               = a.data + in_panel * a.row_bytes;
        t.a_row_bytes     = a.row_bytes;
        t.a_k_group_bytes = a.k_group_bytes;
        for (size_t col = 0; col < block->n; col += t.n_cols) {
            t.n_cols = ag__min(panel_width(with.max_vectors, block->n - col), block->n - col);
            t.b      = (const uint32_t *)block->b + col * with.column_words;
            t.c      = ag__rows_from(block->c, row, col);
            t.addend = ag__rows_from(block->addend, row, col);

            at.n_begun++;
            if (block->n_ahead) t.n_lines = prefetch_ahead(block, &at, lines);
            with.multiply(&t);
            pack_next(with, block->next, at.n_rows[0] & ~(size_t)1);
        }
    }
    if (block->next) pack_next(with, block->next, block->next->k);
}
