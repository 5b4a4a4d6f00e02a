/* What the GEMMs share: the walk over a block's tiles, and the storing of a tile's sums. */

/* C = A B + addend, on at most TILE_ROWS rows and MAX_VECTORS vectors. */
typedef struct tile {
    const char     *a; /* all TILE_ROWS are read */
    size_t          a_row_bytes;
    bool            a_is_panel; /* [k-groups][PANEL_ROWS], in place of rows */
    const uint32_t *b;          /* a panel, as wide as n_cols rounded up to whole vectors */
    size_t          n_steps, n_rows, n_cols;
    ag__rows        c, addend;
    ag__region      ahead; /* A tile prefetches this between its steps, since a burst would stall it. */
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

/* ---- Prefetching ---- */

/* The same columns of the next tile's rows, which may lie past the matrix's end. The last byte stands for the
 * last line, so that no line of another thread's columns is taken. */
INLINE void prefetch_below(const size_t n_vectors, ag__rows rows, const bool is_written) {
    const size_t n_lines = (n_vectors * sizeof(vec) + AG__LINE_BYTES - 1) / AG__LINE_BYTES;
    const size_t last    = n_vectors * LANES * ag__dtype_bytes(rows.dtype) - 1;
    const char  *row     = rows.data + TILE_ROWS * rows.pitch_bytes;
    UNROLL
    for (size_t i = 0; i < TILE_ROWS; i++, row += rows.pitch_bytes)
        UNROLL
    for (size_t line = 0; line < n_lines; line++) {
        size_t byte = line + 1 < n_lines ? ag__min(line * AG__LINE_BYTES, last) : last;
        ag__prefetch_line(row + byte, is_written);
    }
}

/* What is left of a tile's region. `rest.data` is the end of the row in hand. */
typedef struct line_cursor {
    ag__region  rest;
    const char *line;
} line_cursor;

/* Prefetches for the tile below, and returns the lines that this one is to spread over its steps. */
INLINE line_cursor start_tile(const size_t n_vectors, const tile *t) {
    prefetch_below(n_vectors, t->c, true);
    if (t->addend.data && t->addend.data != t->c.data) prefetch_below(n_vectors, t->addend, false);
    line_cursor at = {t->ahead, NULL};
    if (at.rest.n_rows) at.line = ag__line_of(at.rest.data), at.rest.data += at.rest.row_bytes;
    return at;
}

INLINE void prefetch_next_line(line_cursor *at) {
    if (__builtin_expect(!at->rest.n_rows, 1)) return;
    ag__prefetch_line(at->line, at->rest.is_written);
    at->line += AG__LINE_BYTES;
    if (at->line < at->rest.data || --at->rest.n_rows == 0) return;
    at->rest.data += at->rest.pitch_bytes;
    at->line = ag__line_of(at->rest.data - at->rest.row_bytes);
}

/* Deals the rows of a block's regions to its tiles, about as many bytes to each. */
typedef struct lookahead {
    const ag__region *region, *end;
    size_t            row, rows_per_tile, tile_bytes;
} lookahead;

INLINE lookahead start_lookahead(const ag__block *block, size_t n_tiles) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < block->n_ahead; i++)
        size_bytes += block->ahead[i].n_rows * block->ahead[i].row_bytes;
    return (lookahead){block->ahead, block->ahead + block->n_ahead,
                       .tile_bytes = ag__ceil_div(size_bytes, n_tiles)};
}

INLINE void deal_rows(lookahead *at, ag__region *to) {
    to->n_rows = 0;
    if (at->region == at->end) return;
    if (at->row == 0) {
        *to               = *at->region;
        at->rows_per_tile = ag__ceil_div(at->tile_bytes, to->row_bytes);
    }
    to->data   = at->region->data + at->row * to->pitch_bytes;
    to->n_rows = ag__min(at->rows_per_tile, at->region->n_rows - at->row);
    at->row += to->n_rows;
    if (at->row == at->region->n_rows) at->region++, at->row = 0;
}

/* ---- The walk ---- */

typedef struct tiling {
    void (*multiply)(const tile *t);
    ag__left (*pack_left)(const ag__packing *p);
    size_t max_vectors, n_steps, column_words; /* the last is a packed column's size */
} tiling;

enum { PACKED_AT_A_TIME = 16 };

/* Packs the next left operand from where it has got to, up to `end_k`. */
INLINE void pack_next(tiling with, ag__packing *next, size_t end_k) {
    end_k = end_k < next->k ? end_k / PACKED_AT_A_TIME * PACKED_AT_A_TIME : next->k;
    if (end_k <= next->first_k) return;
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

/* The end of the panels from `col` on that make one sweep. */
INLINE size_t end_of_sweep(const ag__block *block, tiling with, size_t col) {
    if (!block->sweep_cols) return block->n;
    const size_t least = ag__min(col + block->sweep_cols, block->n);
    while (col < least)
        col += panel_width(with.max_vectors, block->n - col);
    return ag__min(col, block->n);
}

/* A few rows of A stay in the L1 cache while a sweep of B's panels streams past them from L2. */
INLINE void multiply_by_tiles(const ag__block *block, tiling with) {
    const size_t n_tiles =
        ag__ceil_div(block->m, TILE_ROWS) * ag__ceil_div(block->n, with.max_vectors * LANES);
    const size_t c_bytes      = ag__dtype_bytes(block->c.dtype),
                 addend_bytes = ag__dtype_bytes(block->addend.dtype);
    const bool packs_by_tile  = block->unpacked && !block->sweep_cols;
    ag__left   whole = block->unpacked && !packs_by_tile ? with.pack_left(block->unpacked) : block->a;
    lookahead  ahead = start_lookahead(block, n_tiles);
    tile       t     = {.n_steps = with.n_steps, .c = block->c, .addend = block->addend};

    for (size_t first = 0, end; first < block->n; first = end) {
        end        = end_of_sweep(block, with, first);
        ag__left a = whole;
        for (size_t row = 0, in_panel = 0; row < block->m; row += TILE_ROWS, in_panel += TILE_ROWS) {
            t.n_rows = ag__min(TILE_ROWS, block->m - row);
            if (packs_by_tile)
                a = pack_tile_rows(with, *block->unpacked, row, t.n_rows), in_panel = 0;
            else if (in_panel == a.panel_rows)
                a.data += a.panel_bytes, in_panel = 0;
            t.a           = a.data + in_panel * a.row_bytes;
            t.a_row_bytes = a.row_bytes;
            t.a_is_panel  = a.is_panel;
            for (size_t col = first; col < end; col += t.n_cols) {
                t.n_cols = ag__min(panel_width(with.max_vectors, block->n - col), block->n - col);
                t.b      = (const uint32_t *)block->b + col * with.column_words;
                t.c.data = block->c.data + row * t.c.pitch_bytes + col * c_bytes;
                if (t.addend.data)
                    t.addend.data = block->addend.data + row * t.addend.pitch_bytes + col * addend_bytes;

                /* The rows that earlier tiles prefetched have had time to arrive. */
                const size_t n_arrived = ahead.region == block->ahead ? ahead.row : SIZE_MAX;
                deal_rows(&ahead, &t.ahead);
                with.multiply(&t);
                if (block->next) pack_next(with, block->next, n_arrived);
            }
        }
    }
    if (block->next) pack_next(with, block->next, block->next->k);
}
