#include "text/data/tape.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RESIDENT_BYTES = 4 << 20, RELEASE_ALIGNMENT = 2 << 20, BLOCK_TOKENS = 1024 };

void ag__mapping_release(const ag__mapping *file, size_t start, size_t end) {
    if (file->size_bytes <= RESIDENT_BYTES) return;
    start -= start % RELEASE_ALIGNMENT;
    end = ag__min(ag__round_up(end, RELEASE_ALIGNMENT), file->size_bytes);
    ag__mapped_pages_release(file->data + start, end - start);
}

void ag__pack_ids(void *bytes, size_t width, const int32_t *ids, size_t count) {
    unsigned char *at = bytes;
    for (size_t i = 0; i < count; i++)
        for (size_t byte = 0; byte < width; byte++)
            *at++ = (unsigned char)((uint32_t)ids[i] >> 8 * byte);
}

static void unpack_ids(int32_t *ids, const unsigned char *bytes, size_t width, size_t count) {
    for (size_t i = 0; i < count; i++, bytes += width) {
        uint32_t id = bytes[0];
        if (width > 1) id |= (uint32_t)bytes[1] << 8;
        if (width > 2) id |= (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
        ids[i] = (int32_t)id;
    }
}

void ag__reel_read(const ag__reel *reel, size_t start, size_t count, int32_t *ids) {
    size_t offset = reel->offset_bytes + start * reel->width;
    unpack_ids(ids, reel->file.data + offset, reel->width, count);
    ag__mapping_release(&reel->file, offset, offset + count * reel->width);
}

/* Unlike /tmp, /var/tmp is on a disk everywhere. */
static const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    if (folder && *folder) return folder;
    return access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

static ag_status spill_error(int number) {
    return AG__FAIL(AG_ERR_FILE,
                    "%s: cannot hold the tokens in a temporary file: %s (TMPDIR chooses the folder)",
                    temporary_folder(), strerror(number));
}

static ag_status open_spill(ag__tape *tape) {
    char *path = ag__format("%s/anegrad-XXXXXX", temporary_folder());
    if (!path) return AG__NO_MEMORY();
    tape->spill_descriptor = mkstemp(path);
    tape->has_spill        = tape->spill_descriptor >= 0;
    int number             = errno;
    if (tape->has_spill) {
        unlink(path);
        fcntl(tape->spill_descriptor, F_SETFD, FD_CLOEXEC);
    }
    free(path);
    return tape->has_spill ? AG_OK : spill_error(number);
}

static ag_status spill(ag__tape *tape) {
    if (!tape->has_spill) AG__TRY(open_spill(tape));
    for (size_t done = 0; done < tape->buffer.length;) {
        ssize_t written = write(tape->spill_descriptor, tape->buffer.data + done, tape->buffer.length - done);
        if (written < 0 && errno != EINTR) return spill_error(errno);
        if (written > 0) done += (size_t)written;
    }
    tape->spilled_bytes += tape->buffer.length;
    tape->buffer.length = 0;
    return AG_OK;
}

ag_status ag__tape_splice(ag__tape *tape, ag__reel reel) {
    ag__reel *slot = AG__PUSH(&tape->reels);
    if (!slot) return AG__NO_MEMORY();
    *slot       = reel;
    slot->start = tape->count;
    tape->count += reel.count;
    return AG_OK;
}

ag_status ag__tape_append(ag__tape *tape, const int32_t *ids, size_t count) {
    if (tape->reels.count == 0 || tape->reels.items[tape->reels.count - 1].file.data) {
        ag__reel appended = {.offset_bytes = tape->spilled_bytes + tape->buffer.length, .width = tape->width};
        AG__TRY(ag__tape_splice(tape, appended));
    }
    tape->reels.items[tape->reels.count - 1].count += count;
    tape->count += count;
    for (size_t done = 0; done < count; done += BLOCK_TOKENS) {
        unsigned char bytes[4 * BLOCK_TOKENS];
        size_t        n = ag__min(BLOCK_TOKENS, count - done);
        ag__pack_ids(bytes, tape->width, ids + done, n);
        if (tape->buffer.length + n * tape->width >= RESIDENT_BYTES) AG__TRY(spill(tape));
        ag__string_append(&tape->buffer, bytes, n * tape->width);
        if (tape->buffer.failed) return AG__NO_MEMORY();
    }
    return AG_OK;
}

ag_status ag__tape_finish(ag__tape *tape) {
    /* The buffer stays under RESIDENT_BYTES, so ag__mapping_release leaves it alone. */
    ag__mapping appended = {(const unsigned char *)tape->buffer.data, tape->buffer.length};
    if (tape->has_spill) {
        AG__TRY(spill(tape));
        free(tape->buffer.data);
        tape->buffer = (ag__string){0};
        void *data   = mmap(NULL, tape->spilled_bytes, PROT_READ, MAP_SHARED, tape->spill_descriptor, 0);
        if (data == MAP_FAILED) return spill_error(errno);
        appended = tape->spill = (ag__mapping){data, tape->spilled_bytes};
    }
    for (size_t i = 0; i < tape->reels.count; i++)
        if (!tape->reels.items[i].file.data) tape->reels.items[i].file = appended;
    return AG_OK;
}

void ag__tape_read(const ag__tape *tape, size_t start, size_t count, int32_t *ids) {
    size_t low = 0;
    for (size_t high = tape->reels.count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        if (tape->reels.items[middle].start <= start)
            low = middle;
        else
            high = middle;
    }
    for (size_t done = 0; done < count; low++) {
        const ag__reel *reel   = &tape->reels.items[low];
        size_t          within = start + done - reel->start, n = ag__min(count - done, reel->count - within);
        if (n > 0) ag__reel_read(reel, within, n, ids + done);
        done += n;
    }
}

void ag__tape_free(ag__tape *tape) {
    if (tape->has_spill) close(tape->spill_descriptor);
    ag__file_unmap(&tape->spill);
    free(tape->buffer.data);
    free(tape->reels.items);
}
