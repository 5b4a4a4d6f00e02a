/* A long sequence of tokens, spliced from mapped files and from what is appended. Appended tokens move
 * to a nameless temporary file once they are many, so a tape may be larger than memory. */
#ifndef AG_TEXT_TAPE_H
#define AG_TEXT_TAPE_H

#include "base/file.h"
#include "base/memory.h"
#include "base/string.h"

/* Little-endian tokens of 1, 2 or 4 bytes, in a file or, where `file` is empty, among those appended. */
typedef struct ag__reel {
    ag__mapping file;
    size_t      offset_bytes, count, width;
    size_t      start; /* its place on the tape */
} ag__reel;

/* Set `width`, that of appended tokens, and zero the rest. */
typedef struct ag__tape {
    size_t width, count;
    AG__LIST(ag__reel) reels;
    ag__string  buffer; /* appended, and not yet in the temporary file */
    int         spill_descriptor;
    bool        has_spill;
    size_t      spilled_bytes;
    ag__mapping spill;
} ag__tape;

ag_status ag__tape_append(ag__tape *tape, const int32_t *ids, size_t count);
/* The file outlives the tape. */
ag_status ag__tape_splice(ag__tape *tape, ag__reel reel);
/* Ends the writing; reading may follow. */
ag_status ag__tape_finish(ag__tape *tape);
void      ag__tape_read(const ag__tape *tape, size_t start, size_t count, int32_t *ids);
void      ag__tape_free(ag__tape *tape);

/* Reads from a reel of a file, with `start` counted within the reel. */
void ag__reel_read(const ag__reel *reel, size_t start, size_t count, int32_t *ids);
void ag__pack_ids(void *bytes, size_t width, const int32_t *ids, size_t count);

/* Gives back the pages around bytes of a large file that have been read, so that a pass over the file
 * does not leave it resident. */
void ag__mapping_release(const ag__mapping *file, size_t start, size_t end);

#endif
