#include "cpu/gemm.h"

enum { K_GROUP_BYTES = 4 };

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
    return ag__round_up(ag__gemm_k_groups(gemm, k) * ag__round_up(n, left_panel_rows(gemm)) * K_GROUP_BYTES,
                        AG__LINE_BYTES);
}

ag__left ag__gemm_left_in_place(const ag__gemm_isa *gemm, ag__rows a) {
    return (ag__left){a.data, a.pitch_bytes, K_GROUP_BYTES, gemm->tile_rows, gemm->tile_rows * a.pitch_bytes};
}

/* Packs rows [first_k, end_k) of a [k][n] matrix, stored as [n][k] if `k_runs_along_rows`. */
typedef struct packing {
    uint32_t *to;
    ag__rows  from;
    bool      k_runs_along_rows, is_left;
    size_t    k, n, n_padded;
} packing;

static void pack_rows(const ag__gemm_isa *gemm, const packing *p, size_t first_k, size_t end_k) {
    uint32_t *places[2];
    size_t    widths[2], n_k_groups = ag__gemm_k_groups(gemm, p->k), lanes = gemm->lanes, k = end_k - first_k;
    size_t    n_in_twos = p->k_runs_along_rows ? 0 : p->n & ~(2 * lanes - 1);
    for (size_t first = 0, width, which = 0; first < p->n_padded; first += width) {
        width = p->is_left ? left_panel_rows(gemm) : right_panel_width(gemm, p->n_padded - first);
        for (size_t col = first; col < first + width; col += lanes, which ^= 1) {
            size_t count = col < p->n ? ag__min(lanes, p->n - col) : 0, source = count ? col : 0;
            places[which] =
                p->to + first * n_k_groups + ag__gemm_k_groups(gemm, first_k) * width + (col - first);
            widths[which] = width;
            if (p->k_runs_along_rows)
                gemm->pack_transposed(places[which], width, ag__rows_from(p->from, source, first_k), k,
                                      count);
            else if (col >= n_in_twos)
                gemm->pack(places[which], width, ag__rows_from(p->from, first_k, source), k, count);
            else if (which)
                gemm->pack_two(places, widths, ag__rows_from(p->from, first_k, col - lanes), k);
        }
    }
}

/* A few stored rows at a time, from end to end, which is the order that memory is quickest in. */
static void pack(const ag__gemm_isa *gemm, packing p) {
    size_t step = p.k_runs_along_rows ? p.k : 32;
    for (size_t k = 0; k < p.k; k += step)
        pack_rows(gemm, &p, k, ag__min(k + step, p.k));
}

ag__left ag__gemm_left_packed(const ag__gemm_isa *gemm, const void *packed, size_t k) {
    size_t width = left_panel_rows(gemm);
    return (ag__left){packed, K_GROUP_BYTES, width * K_GROUP_BYTES, width,
                      width * ag__gemm_k_groups(gemm, k) * K_GROUP_BYTES};
}

ag__left ag__gemm_pack_left(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t m,
                            size_t k) {
    pack(gemm, (packing){to, from, !transposed, true, k, m, m});
    return ag__gemm_left_packed(gemm, to, k);
}

void ag__gemm_pack_right(const ag__gemm_isa *gemm, void *to, ag__rows from, bool transposed, size_t k,
                         size_t n, size_t n_padded) {
    pack(gemm, (packing){to, from, transposed, false, k, n, n_padded});
}

/* Packs the next left operand's rows from *n_packed up to `end`. */
static void pack_ahead(const ag__gemm_isa *gemm, const ag__block *block, size_t *n_packed, size_t end) {
    const ag__region *next = block->ahead;
    if (!block->pack_next_into || end <= *n_packed) return;
    size_t  m = next->row_bytes / ag__dtype_bytes(block->next_dtype);
    packing p = {block->pack_next_into,
                 {(char *)next->data, next->pitch_bytes, block->next_dtype},
                 false,
                 true,
                 next->n_rows,
                 m,
                 m};
    pack_rows(gemm, &p, *n_packed, end);
    *n_packed = end;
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

/* A few rows of A stay in the L1 cache while the panels of B stream past them from L2. */
void ag__gemm_block(const ag__gemm_isa *gemm, const ag__block *block) {
    const ag__left *a                    = &block->a;
    ag__tile        tile                 = {.a_row_bytes = a->row_bytes, .a_k_group_bytes = a->k_group_bytes};
    tile.n_k_groups                      = ag__gemm_k_groups(gemm, block->k);
    size_t n_prefetched[AG__MAX_REGIONS] = {0}, n_begun = 0, n_tiles = 0, n_packed = 0;
    if (block->n_ahead)
        n_tiles =
            ag__ceil_div(block->m, gemm->tile_rows) * ag__ceil_div(block->n, gemm->max_vectors * gemm->lanes);

    const char *panel = a->data;
    for (size_t row = 0, in_panel = 0; row < block->m; row += gemm->tile_rows, in_panel += gemm->tile_rows) {
        if (in_panel == a->panel_rows) panel += a->panel_bytes, in_panel = 0;
        tile.a      = panel + in_panel * a->row_bytes;
        tile.n_rows = ag__min(gemm->tile_rows, block->m - row);
        for (size_t col = 0; col < block->n; col += tile.n_cols) {
            tile.n_cols = ag__min(right_panel_width(gemm, block->n - col), block->n - col);
            tile.b      = (const uint32_t *)block->b + col * tile.n_k_groups;
            tile.c      = ag__rows_from(block->c, row, col);
            tile.addend = ag__rows_from(block->addend, row, col);

            prefetch_ahead(block, n_prefetched, ++n_begun, n_tiles);
            gemm->tile(&tile);
            pack_ahead(gemm, block, &n_packed, n_prefetched[0] & ~(size_t)1);
        }
    }
    if (block->pack_next_into) pack_ahead(gemm, block, &n_packed, block->ahead[0].n_rows);
}
