#include "text/data/token_store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RESIDENT_BYTES = 4 << 20, RELEASE_ALIGNMENT = 2 << 20, BLOCK_TOKENS = 1024 };

/* Gives back the pages around bytes of a large file that have been read, so that a pass over the file does
 * not leave it resident. */
static void release_pages(const ag__mapping *file, size_t start, size_t end) {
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

void ag__segment_read(const ag__segment *segment, size_t start, size_t count, int32_t *ids) {
    size_t offset = segment->offset_bytes + start * segment->width;
    unpack_ids(ids, segment->file.data + offset, segment->width, count);
    release_pages(&segment->file, offset, offset + count * segment->width);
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

static ag_status open_spill(ag__token_store *store) {
    char *path = ag__format("%s/anegrad-XXXXXX", temporary_folder());
    if (!path) return AG__NO_MEMORY();
    store->spill_descriptor = mkstemp(path);
    store->has_spill        = store->spill_descriptor >= 0;
    int number              = errno;
    if (store->has_spill) {
        unlink(path);
        fcntl(store->spill_descriptor, F_SETFD, FD_CLOEXEC);
    }
    free(path);
    return store->has_spill ? AG_OK : spill_error(number);
}

static ag_status spill(ag__token_store *store) {
    if (!store->has_spill) AG__TRY(open_spill(store));
    for (size_t done = 0; done < store->buffer.length;) {
        ssize_t written =
            write(store->spill_descriptor, store->buffer.data + done, store->buffer.length - done);
        if (written < 0 && errno != EINTR) return spill_error(errno);
        if (written > 0) done += (size_t)written;
    }
    store->spilled_bytes += store->buffer.length;
    store->buffer.length = 0;
    return AG_OK;
}

ag_status ag__token_store_add_segment(ag__token_store *store, ag__segment segment) {
    ag__segment *slot = AG__PUSH(&store->segments);
    if (!slot) return AG__NO_MEMORY();
    *slot       = segment;
    slot->start = store->count;
    store->count += segment.count;
    return AG_OK;
}

ag_status ag__token_store_append(ag__token_store *store, const int32_t *ids, size_t count) {
    if (store->segments.count == 0 || store->segments.items[store->segments.count - 1].file.data) {
        ag__segment appended = {.offset_bytes = store->spilled_bytes + store->buffer.length,
                                .width        = store->width};
        AG__TRY(ag__token_store_add_segment(store, appended));
    }
    store->segments.items[store->segments.count - 1].count += count;
    store->count += count;
    for (size_t done = 0; done < count; done += BLOCK_TOKENS) {
        unsigned char bytes[4 * BLOCK_TOKENS];
        size_t        n = ag__min(BLOCK_TOKENS, count - done);
        ag__pack_ids(bytes, store->width, ids + done, n);
        if (store->buffer.length + n * store->width >= RESIDENT_BYTES) AG__TRY(spill(store));
        ag__string_append(&store->buffer, bytes, n * store->width);
        if (store->buffer.failed) return AG__NO_MEMORY();
    }
    return AG_OK;
}

ag_status ag__token_store_finish(ag__token_store *store) {
    /* The buffer stays under RESIDENT_BYTES, so release_pages leaves it alone. */
    ag__mapping appended = {(const unsigned char *)store->buffer.data, store->buffer.length};
    if (store->has_spill) {
        AG__TRY(spill(store));
        free(store->buffer.data);
        store->buffer = (ag__string){0};
        void *data    = mmap(NULL, store->spilled_bytes, PROT_READ, MAP_SHARED, store->spill_descriptor, 0);
        if (data == MAP_FAILED) return spill_error(errno);
        appended = store->spill = (ag__mapping){data, store->spilled_bytes};
    }
    for (size_t i = 0; i < store->segments.count; i++)
        if (!store->segments.items[i].file.data) store->segments.items[i].file = appended;
    return AG_OK;
}

void ag__token_store_read(const ag__token_store *store, size_t start, size_t count, int32_t *ids) {
    size_t low = 0;
    for (size_t high = store->segments.count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        if (store->segments.items[middle].start <= start)
            low = middle;
        else
            high = middle;
    }
    for (size_t done = 0; done < count; low++) {
        const ag__segment *segment = &store->segments.items[low];
        size_t within = start + done - segment->start, n = ag__min(count - done, segment->count - within);
        if (n > 0) ag__segment_read(segment, within, n, ids + done);
        done += n;
    }
}

void ag__token_store_free(ag__token_store *store) {
    if (store->has_spill) close(store->spill_descriptor);
    ag__file_unmap(&store->spill);
    free(store->buffer.data);
    free(store->segments.items);
}
