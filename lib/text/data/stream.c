#include "text/data/stream.h"

#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

/* zlib passes a file that is not gzip through unchanged. */
static ag_status read_file(ag__stream *stream, size_t room, size_t *n_read) {
    int got = gzread(stream->file, stream->bytes + stream->n_bytes, (unsigned)room), number = errno, error;
    gzerror(stream->file, &error);
    AG__TRY(ag__check_cancelled(stream->caller)); /* a signal may have interrupted the read */
    if (error == Z_MEM_ERROR) return AG__NO_MEMORY();
    if (error == Z_ERRNO) return AG__FAIL(AG_ERR_FILE, "%s: cannot read: %s", stream->name, strerror(number));
    if (error != Z_OK || got < 0)
        return AG__FAIL(AG_ERR_FILE, "%s: the gzip data is %s", stream->name,
                        error == Z_BUF_ERROR ? "cut short" : "damaged");
    *n_read         = (size_t)got;
    stream->is_gzip = !gzdirect(stream->file);
    return AG_OK;
}

static ag_status fill(ag__stream *stream) {
    size_t room = sizeof stream->bytes - stream->n_bytes, n_read = ag__min(room, stream->memory.length);
    AG__TRY(stream->file ? read_file(stream, room, &n_read) : ag__check_cancelled(stream->caller));
    if (!stream->file && n_read > 0) {
        memcpy(stream->bytes + stream->n_bytes, stream->memory.data, n_read);
        stream->memory = ag__span_slice(stream->memory, n_read, stream->memory.length);
    }
    stream->n_bytes += n_read;
    stream->is_last_chunk = n_read < room;
    return AG_OK;
}

/* Takes over `file`, even on failure. */
static ag_status start(const char *name, gzFile file, ag__span memory, const ag__caller *caller,
                       ag__stream **out) {
    ag__stream *stream = calloc(1, sizeof *stream);
    if (!stream) {
        if (file) gzclose(file);
        return AG__NO_MEMORY();
    }
    stream->name = stream->decoder.name = name;
    stream->caller                      = caller;
    stream->file                        = file;
    stream->memory                      = memory;
    ag_status status                    = fill(stream);
    if (status == AG_OK)
        *out = stream;
    else
        ag__stream_close(stream);
    return status;
}

ag_status ag__stream_open(const char *name, const char *path, const ag__caller *caller, ag__stream **out) {
    *out           = NULL;
    int descriptor = path ? open(path, O_RDONLY | O_CLOEXEC) : fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    if (descriptor < 0) return AG__FAIL(AG_ERR_FILE, "%s: cannot open: %s", name, strerror(errno));
    gzFile file = gzdopen(descriptor, "rb");
    if (file) return start(name, file, (ag__span){0}, caller, out);
    close(descriptor);
    return AG__NO_MEMORY();
}

ag_status ag__stream_open_memory(const char *name, ag__span memory, const ag__caller *caller,
                                 ag__stream **out) {
    *out = NULL;
    return start(name, NULL, memory, caller, out);
}

void ag__stream_close(ag__stream *stream) {
    if (!stream) return;
    if (stream->file) gzclose(stream->file);
    ag__text_decoder_free(&stream->decoder);
    free(stream->text.data);
    free(stream);
}

ag_status ag__stream_read(ag__stream *stream) {
    size_t n_used;
    AG__TRY(ag__text_decode(&stream->decoder, stream->bytes, stream->n_bytes, stream->is_last_chunk,
                            &stream->text, &n_used));
    stream->n_bytes -= n_used;
    memmove(stream->bytes, stream->bytes + n_used, stream->n_bytes);
    stream->is_end = stream->is_last_chunk;
    return stream->is_end ? AG_OK : fill(stream);
}

ag_status ag__stream_drain(ag__stream *stream, ag__text_fn take, void *user) {
    ag__string *text = &stream->text;
    for (size_t fresh = 0;; fresh = text->length) {
        if (!stream->is_end) AG__TRY(ag__stream_read(stream));
        size_t taken = take ? 0 : text->length;
        if (take) AG__TRY(take(user, ag__span_of_string(text), fresh, stream->is_end, &taken));
        if (stream->is_end) return AG_OK;
        text->length -= taken;
        if (taken > 0) memmove(text->data, text->data + taken, text->length);
    }
}
