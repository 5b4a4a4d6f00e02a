/* Unicode's normal form C. utf8proc decomposes and composes; its reordering of marks is quadratic, so
 * that is done here. */
#include "text/tokenizer/nfc.h"

#include "text/heap.h"

#include <stdlib.h>
#include <utf8proc.h>

/* Characters that take no part. The tokenizers package normalizes by Unicode 9, to which these marks are
 * unknown. U+11A7 composes with nothing, though utf8proc 2.8 joins it to a Hangul syllable. */
static const int32_t inert[][2] = {
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
    {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1ACE},
    {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193D, 0x1193E}, {0x11943, 0x11943},
    {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42},
    {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F},
    {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}};

typedef struct normalizer {
    AG__LIST(int32_t) pending; /* decomposed characters, up to the next that nothing can reach across */
    ag__heap    marks;
    ag__string *out;
} normalizer;

static bool is_inert(int32_t character) {
    for (size_t i = 0; i < AG__COUNT(inert) && character >= inert[i][0]; i++)
        if (character <= inert[i][1]) return true;
    return false;
}

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* Sorts each run of marks by combining class, stably. */
static bool reorder(normalizer *n) {
    int32_t *characters = n->pending.items;
    for (size_t i = 0; i <= n->pending.count; i++) {
        uint64_t rank = i < n->pending.count ? (uint64_t)combining_class(characters[i]) : 0;
        if (rank && !ag__heap_push(&n->marks, rank << 56 | i, (uint64_t)characters[i])) return false;
        while (!rank && n->marks.count > 0) {
            size_t at      = i - n->marks.count;
            characters[at] = (int32_t)ag__heap_pop(&n->marks).value;
        }
    }
    return true;
}

static bool flush(normalizer *n) {
    if (n->pending.count == 0) return true;
    if (!reorder(n)) return false;
    utf8proc_ssize_t count = utf8proc_normalize_utf32(n->pending.items, (utf8proc_ssize_t)n->pending.count,
                                                      UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        ag__append_character(n->out, n->pending.items[i]);
    n->pending.count = 0;
    return true;
}

static bool take(normalizer *n, int32_t character) {
    bool stands_alone = is_inert(character);
    if ((stands_alone || character < 0x80) && !flush(n)) return false;
    if (stands_alone) {
        ag__append_character(n->out, character);
        return true;
    }
    int32_t          parts[4]; /* the longest canonical decomposition */
    utf8proc_ssize_t count =
        utf8proc_decompose_char(character, parts, AG__COUNT(parts), UTF8PROC_DECOMPOSE, NULL);
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        int32_t *slot = AG__PUSH(&n->pending);
        if (!slot) return false;
        *slot = parts[i];
    }
    return true;
}

void ag__append_nfc(ag__string *out, ag__span text) {
    normalizer n  = {.out = out};
    bool       ok = true;
    for (size_t at = 0; ok && at < text.length;) {
        size_t end = at; /* ASCII is already normal, but for the last of a run, which may take a mark */
        while (end + 1 < text.length && !((text.data[end] | text.data[end + 1]) & 0x80))
            end++;
        if (end > at) {
            ok = flush(&n);
            ag__span_append(out, ag__span_slice(text, at, end));
            at = end;
        }
        ok = ok && take(&n, ag__span_next(text, &at));
    }
    if (!ok || !flush(&n)) out->failed = true;
    free(n.pending.items);
    free(n.marks.items);
}
