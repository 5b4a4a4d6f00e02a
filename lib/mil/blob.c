/* The layout is that of coremltools, MILBlob/Blob/StorageFormat.hpp. It is little-endian, like every
 * machine that anegrad runs on. */
#include "mil/blob.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { BLOB_VERSION = 2, BLOB_ALIGN = 64 };
#define BLOB_SENTINEL 0xdeadbeefu

typedef struct file_header {
    uint32_t n_records, version;
    uint64_t reserved[7];
} file_header;

typedef struct record_header {
    uint32_t sentinel, type_code;
    uint64_t size_bytes, data_offset, unused_bits;
    uint64_t reserved[4];
} record_header;

_Static_assert(sizeof(file_header) == BLOB_ALIGN && sizeof(record_header) == BLOB_ALIGN, "no padding");

ag_status ag__blob_read(const void *file, size_t file_bytes, uint64_t offset, ag__blob_record *out) {
    const unsigned char *bytes = file;
    file_header          header;
    record_header        record;
    if (file_bytes < sizeof header)
        return AG__FAIL(AG_ERR_FILE, "%zu bytes are too few for a blob file's header", file_bytes);
    memcpy(&header, bytes, sizeof header);
    if (header.version != BLOB_VERSION)
        return AG__FAIL(AG_ERR_FILE, "it is not a blob file: its version is %" PRIu32 ", not %d",
                        header.version, BLOB_VERSION);
    if (offset < sizeof header || offset > file_bytes - sizeof record)
        return AG__FAIL(AG_ERR_FILE, "no record fits at offset %" PRIu64 " of its %zu bytes", offset,
                        file_bytes);
    memcpy(&record, bytes + offset, sizeof record);
    if (record.sentinel != BLOB_SENTINEL)
        return AG__FAIL(AG_ERR_FILE, "there is no record at offset %" PRIu64 "; the first is at 64", offset);
    if (record.data_offset < offset + sizeof record)
        return AG__FAIL(AG_ERR_FILE,
                        "the record at offset %" PRIu64 " puts its data before its own end, at %" PRIu64,
                        offset, record.data_offset);
    if (record.data_offset > file_bytes || record.size_bytes > file_bytes - record.data_offset)
        return AG__FAIL(AG_ERR_FILE,
                        "it is cut short: the data of the record at offset %" PRIu64
                        " runs past its %zu bytes",
                        offset, file_bytes);
    *out = (ag__blob_record){record.type_code, bytes + record.data_offset, record.size_bytes};
    return AG_OK;
}

size_t ag__blob_append(ag__string *file, unsigned type_code, const void *data, size_t size_bytes) {
    static const char zeros[BLOB_ALIGN];
    size_t            offset = ag__round_up(ag__max(file->length, 1), BLOB_ALIGN);
    record_header     record = {BLOB_SENTINEL, type_code, size_bytes, offset + sizeof record, 0, {0}};
    ag__string_append(file, zeros, offset - file->length);
    ag__string_append(file, &record, sizeof record);
    ag__string_append(file, data, size_bytes);
    if (file->failed) return offset;

    file_header header;
    memcpy(&header, file->data, sizeof header);
    header.n_records++;
    header.version = BLOB_VERSION;
    memcpy(file->data, &header, sizeof header);
    return offset;
}

ag__mil_file *ag__mil_files_add(ag__mil_files *files, const char *path) {
    char         *copy = ag__format("%s", path);
    ag__mil_file *file = copy ? AG__PUSH(&files->list) : NULL;
    if (file)
        file->path = copy;
    else
        free(copy);
    return file;
}

void ag__mil_files_free(ag__mil_files *files) {
    for (size_t i = 0; i < files->list.count; i++) {
        free(files->list.items[i].path);
        free(files->list.items[i].contents.data);
        ag__file_unmap(&files->list.items[i].mapping);
    }
    free(files->list.items);
    *files = (ag__mil_files){0};
}

static bool stays_in_folder(const char *path) {
    for (const char *part = path; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0) return false;
        part += length;
    }
    return true;
}

static ag_status map_file(ag__mil_files *files, const char *path, const ag__mil_file **out) {
    char *whole_path = ag__format("%s/%s", files->folder, path);
    if (!whole_path) return AG__NO_MEMORY();
    ag__mapping mapping = {0};
    ag_status   status  = ag__file_map(whole_path, &mapping);
    free(whole_path);
    AG__TRY(status);
    ag__mil_file *file = ag__mil_files_add(files, path);
    if (!file) {
        ag__file_unmap(&mapping);
        return AG__NO_MEMORY();
    }
    file->mapping = mapping;
    *out          = file;
    return AG_OK;
}

static ag_status find_file(ag__mil_files *files, const char *full_path, const ag__mil_file **out) {
    const size_t prefix = sizeof AG__MIL_PATH_PREFIX - 1;
    if (strncmp(full_path, AG__MIL_PATH_PREFIX, prefix) != 0)
        return AG__FAIL(AG_ERR_FILE, "the path \"%s\" does not start with " AG__MIL_PATH_PREFIX, full_path);
    const char *path = full_path + prefix;
    if (!stays_in_folder(path))
        return AG__FAIL(AG_ERR_FILE, "the path \"%s\" leads out of the program's folder", full_path);
    for (size_t i = 0; files && i < files->list.count; i++) {
        *out = &files->list.items[i];
        if (strcmp((*out)->path, path) == 0) return AG_OK;
    }
    if (!files || !files->folder) return AG__FAIL(AG_ERR_FILE, "%s did not come with the program", path);
    return map_file(files, path, out);
}

static ag_status match_record(const ag__blob_record *record, const ag__mil_type *type) {
    const ag__mil_element *element = ag__mil_type_is_static(type) ? ag__mil_element_named(type->name) : NULL;
    if (!element || !element->blob_code)
        return AG__FAIL(AG_ERR_FILE, "a blob file cannot hold %s", ag__mil_type_text(type).text);
    if (record->type_code != element->blob_code)
        return AG__FAIL(AG_ERR_FILE, "the record has type code %u, but %s is %u", record->type_code,
                        element->name, element->blob_code);
    size_t size_bytes = ag__size_add(ag__size_mul(ag__mil_type_size(type), element->bits), 7) / 8;
    if (record->size_bytes != size_bytes)
        return AG__FAIL(AG_ERR_FILE, "the record has %zu bytes, but %s takes %zu", record->size_bytes,
                        ag__mil_type_text(type).text, size_bytes);
    return AG_OK;
}

ag_status ag__mil_blob_place(const ag__mil_node *value, const char **path, uint64_t *offset) {
    const ag__mil_node *fields = value->first->first;
    ag__mil_integers    number = {0};
    *path                      = ag__mil_read_string(ag__mil_find(fields, "path"));
    if (!*path || !ag__mil_read_integers(ag__mil_find(fields, "offset"), &number) || number.count != 1 ||
        number.at[0] < 0)
        return AG__FAIL(AG_ERR_FILE, "BLOBFILE needs path = string(...) and offset = uint64(...)");
    *offset = (uint64_t)number.at[0];
    return AG_OK;
}

ag_status ag__mil_files_read(ag__mil_files *files, const ag__mil_node *value, ag__blob_record *out) {
    const char         *path;
    uint64_t            offset;
    const ag__mil_file *file = NULL;
    AG__TRY(ag__mil_blob_place(value, &path, &offset));
    AG__TRY(find_file(files, path, &file));
    ag_status status = file->mapping.data
                           ? ag__blob_read(file->mapping.data, file->mapping.size_bytes, offset, out)
                           : ag__blob_read(file->contents.data, file->contents.length, offset, out);
    if (status == AG_OK) status = match_record(out, value->type);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", file->path);
}
