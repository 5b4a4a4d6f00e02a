/* Weight blob files in Apple's format, and the set of them that belongs to a program.
 *
 * A file is a 64-byte header, then for each tensor a 64-byte record and its data, from a multiple of
 * 64. A BLOBFILE's offset is its record's, so the first is 64. */
#ifndef AG_MIL_BLOB_H
#define AG_MIL_BLOB_H

#include "base/file.h"
#include "base/string.h"
#include "mil/syntax.h"

#define AG__MIL_PATH_PREFIX "@model_path/"

typedef struct ag__blob_record {
    unsigned             type_code;
    const unsigned char *data; /* inside the file, at any alignment */
    size_t               size_bytes;
} ag__blob_record;

ag_status ag__blob_read(const void *file, size_t file_bytes, uint64_t offset, ag__blob_record *out);

/* Appends a record to a file, which may be empty, and returns its offset. Sets file->failed when
 * memory runs out. */
size_t ag__blob_append(ag__string *file, unsigned type_code, const void *data, size_t size_bytes);

typedef struct ag__mil_file {
    char       *path;     /* after the prefix, such as "weights/weight.bin" */
    ag__string  contents; /* of a file that was made here; .data and .length */
    ag__mapping mapping;  /* of one found in the folder */
} ag__mil_file;

/* Zeroed is empty. With a folder, a file that is not in the list is mapped from there when needed. */
typedef struct ag__mil_files {
    const char *folder; /* borrowed; may be NULL */
    AG__LIST(ag__mil_file) list;
} ag__mil_files;

/* A new, empty file, or NULL when memory runs out. Earlier files may move. */
ag__mil_file *ag__mil_files_add(ag__mil_files *files, const char *path);
void          ag__mil_files_free(ag__mil_files *files);

/* Where a typed BLOBFILE value points, the prefix included. */
ag_status ag__mil_blob_place(const ag__mil_node *value, const char **path, uint64_t *offset);

/* The data of a typed BLOBFILE value, once its record's type and size are seen to match. Paths that
 * lead out of the program's folder are refused. `files` may be NULL, and then has no file. */
ag_status ag__mil_files_read(ag__mil_files *files, const ag__mil_node *value, ag__blob_record *out);

#endif
