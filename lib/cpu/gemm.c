#include "cpu/gemm.h"

enum { LINE_BYTES = 64, WORD_BYTES = 4 };

static size_t left_panel_rows(const ag__gemm_isa *gemm) {
    return ag__max(gemm->tile_rows, gemm->lanes);
}

/* The next panel of B, in columns. A tile of one vector has too few sums to keep the multipliers busy,
 * so four vectors go as two and two. */
static size_t right_panel_width(const ag__gemm_isa *gemm, size_t n_left) {
    size_t widest = gemm->max_vectors * gemm->lanes;
    if (n_left > widest + gemm->lanes) return widest;
    return n_left > widest ? 2 * gemm->lanes : (n_left + gemm->lanes - 1) & ~(gemm->lanes - 1);
}

size_t ag__gemm_packed_bytes(const ag__gemm_isa *gemm, size_t k, size_t n) {
    return ag__round_up(ag__gemm_words(gemm, k) * ag__round_up(n, left_panel_rows(gemm)) * WORD_BYTES,
                        LINE_BYTES);
}

ag__left ag__gemm_left_in_place(const ag__gemm_isa *gemm, ag__rows a) {
    return (ag__left){a.data, a.pitch_bytes, WORD_BYTES, gemm->tile_rows, gemm->tile_rows * a.pitch_bytes};
}

/* Columns [first, first + width) of a [k][n] matrix, which is stored as [n][k] if `k_runs_along_rows`. */
static void pack_panel(const ag__gemm_isa *gemm, uint32_t *to, size_t width, ag__rows from,
                       bool k_runs_along_rows, size_t first, size_t k, size_t n) {
    size_t count = first < n ? ag__min(width, n - first) : 0;
    first        = count ? first : 0;
    if (k_runs_along_rows)
        gemm->pack_transposed(to, width, ag__rows_from(from, first, 0), k, count);
    else
        gemm->pack(to, width, ag__rows_from(from, 0, first), k, count);
}

ag__left ag__gemm_pack_left(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t m,
                            size_t k) {
    size_t width = left_panel_rows(gemm), n_words = ag__gemm_words(gemm, k);
    for (size_t row = 0; row < m; row += width)
        pack_panel(gemm, (uint32_t *)to + row * n_words, width, from, !transposed, row, k, m);
    return (ag__left){to, WORD_BYTES, width * WORD_BYTES, width, width * n_words * WORD_BYTES};
}

void ag__gemm_pack_right(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t k,
                         size_t n, size_t n_padded) {
    size_t n_words = ag__gemm_words(gemm, k);
    for (size_t col = 0, width; col < n_padded; col += width) {
        width = right_panel_width(gemm, n_padded - col);
        pack_panel(gemm, (uint32_t *)to + col * n_words, width, from, transposed, col, k, n);
    }
}

/* Asks for the next n_lines; *offset is the place within the first row. */
static void look_ahead(ag__lookahead *next, size_t *offset, size_t n_lines) {
    for (; n_lines > 0 && next->n_rows > 0; n_lines--) {
        __builtin_prefetch(next->data + *offset, 0, 2);
        *offset += LINE_BYTES;
        if (*offset < next->row_bytes) continue;
        *offset = 0;
        if (--next->n_rows) next->data += next->pitch_bytes;
    }
}

static void ask_for(ag__rows rows, size_t n_rows, size_t n_cols) {
    for (size_t row = 0; row < n_rows; row++)
        for (size_t offset = 0; offset < n_cols * ag__dtype_bytes(rows.dtype); offset += LINE_BYTES)
            __builtin_prefetch(ag__element(rows, row, 0) + offset, 1);
}

/* A strip of A stays in the first cache while the panels of B stream past it from the second. */
void ag__gemm_block(const ag__gemm_isa *gemm, const ag__block *block) {
    const ag__left *a    = &block->a;
    ag__lookahead   next = block->next;
    ag__tile        tile = {.a_row_bytes = a->row_bytes, .a_word_bytes = a->word_bytes};
    tile.n_words         = ag__gemm_words(gemm, block->k);
    size_t offset = 0, lines_per_tile = 0;
    if (next.n_rows)
        lines_per_tile = ag__ceil_div(next.n_rows * ag__ceil_div(next.row_bytes, LINE_BYTES),
                                      ag__ceil_div(block->m, gemm->tile_rows) *
                                          ag__ceil_div(block->n, gemm->max_vectors * gemm->lanes));

    const char *panel = a->data;
    for (size_t row = 0, in_panel = 0; row < block->m; row += gemm->tile_rows, in_panel += gemm->tile_rows) {
        if (in_panel == a->panel_rows) panel += a->panel_bytes, in_panel = 0;
        tile.a      = panel + in_panel * a->row_bytes;
        tile.n_rows = ag__min(gemm->tile_rows, block->m - row);
        for (size_t col = 0; col < block->n; col += tile.n_cols) {
            tile.n_cols = ag__min(right_panel_width(gemm, block->n - col), block->n - col);
            tile.b      = (const uint32_t *)block->b + col * tile.n_words;
            tile.c      = ag__rows_from(block->c, row, col);
            tile.addend = ag__rows_from(block->addend, row, col);
            if (block->c_is_cold) ask_for(tile.c, tile.n_rows, tile.n_cols);
            look_ahead(&next, &offset, lines_per_tile);
            gemm->tile(&tile);
        }
    }
}
