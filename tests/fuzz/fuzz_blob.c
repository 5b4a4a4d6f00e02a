/* Whatever record the blob reader accepts lies inside the file, and survives being written again. */
#include "fuzz.h"

#include "mil/blob.h"

#include <stdlib.h>
#include <string.h>

static void try_offset(const uint8_t *data, size_t size, uint64_t offset) {
    ag__blob_record record, again;
    if (ag__blob_read(data, size, offset, &record) != AG_OK) return;
    if (record.data < data || record.size_bytes > (size_t)(data + size - record.data)) abort();
    ag__string copy = {0};
    offset          = ag__blob_append(&copy, record.type_code, record.data, record.size_bytes);
    if (ag__blob_read(copy.data, copy.length, offset, &again) != AG_OK) abort();
    if (again.size_bytes != record.size_bytes || memcmp(again.data, record.data, again.size_bytes) != 0)
        abort();
    free(copy.data);
}

/* The header's reserved bytes give one more offset, so that the input decides it. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint64_t offset = 0;
    if (size >= 16) memcpy(&offset, data + 8, sizeof offset);
    try_offset(data, size, offset);
    for (offset = 64; offset < size; offset += 64)
        try_offset(data, size, offset);
    return 0;
}
