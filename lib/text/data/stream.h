/* The text of a file, a pipe or memory, piece by piece. gzip is unpacked, and the text is cleaned as
 * base/encoding.h says. */
#ifndef AG_TEXT_STREAM_H
#define AG_TEXT_STREAM_H

#include "base/encoding.h"
#include "text/span.h"

/* How a long read reaches its caller. */
typedef struct ag__caller {
    ag__log log;
    int (*is_cancelled)(void *user); /* may be NULL; it gets the log's `user` */
} ag__caller;

static inline ag_status ag__check_cancelled(const ag__caller *caller) {
    if (!caller->is_cancelled || !caller->is_cancelled(caller->log.user)) return AG_OK;
    return AG__FAIL(AG_ERR_CANCELLED, "reading the data was cancelled");
}

/* The arguments for a format such as "%zu row%s". */
#define AG__COUNTED(count) (count), (count) == 1 ? "" : "s"

enum { AG__STREAM_CHUNK_BYTES = 1 << 16 };

typedef struct ag__stream {
    const char       *name; /* for messages */
    const ag__caller *caller;
    struct gzFile_s  *file;   /* NULL for memory */
    ag__span          memory; /* what is left of it */
    bool              is_gzip;
    bool              is_last_chunk, is_end; /* all is in `bytes`; all is in `text` */
    ag__text_decoder  decoder;
    ag__string        text;    /* decoded, and not yet taken */
    size_t            n_bytes; /* read, and not yet decoded */
    unsigned char     bytes[AG__STREAM_CHUNK_BYTES];
} ag__stream;

/* Both read the first chunk into `bytes`, and decode nothing yet. A NULL path is standard input. `name` and
 * `caller` outlive the stream. *out is NULL on failure. */
ag_status ag__stream_open(const char *name, const char *path, const ag__caller *caller, ag__stream **out);
ag_status ag__stream_open_memory(const char *name, ag__span memory, const ag__caller *caller,
                                 ag__stream **out);
void      ag__stream_close(ag__stream *stream); /* accepts NULL */

/* Appends the next chunk to `text`. */
ag_status ag__stream_read(ag__stream *stream);

/* Receives the text that has not been taken yet; the part from `fresh` on is new. Sets *taken to how much of
 * the start it has used, which at the end of the file is all. */
typedef ag_status (*ag__text_fn)(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken);

/* Passes the rest of the stream to `take`. With a NULL `take`, it only checks that the rest is text. */
ag_status ag__stream_drain(ag__stream *stream, ag__text_fn take, void *user);

#endif
