/* safetensors files: an 8-byte length, a JSON header, then little-endian row-major tensors with no
 * gaps. Every message names the file. */
#ifndef AG_BASE_SAFETENSORS_H
#define AG_BASE_SAFETENSORS_H

#include "base/dtype.h"
#include "base/file.h"

#include <cjson/cJSON.h>

/* MLX's quantized integers. It is the one foreign type whose size is checked, so that it can be read. */
#define AG__PACKED_DTYPE "U32"

enum { AG__STORED_MAX_RANK = 8 };

typedef struct ag__stored_tensor {
    const char *name;
    ag__dtype   dtype;
    size_t      rank, shape[AG__STORED_MAX_RANK];
    const void *data; /* in a file that was read, of any alignment */
    /* The file's name for a type that ag__dtype lacks, such as "I64"; otherwise NULL. */
    const char *foreign_dtype;
} ag__stored_tensor;

size_t ag__stored_tensor_count(const ag__stored_tensor *tensor); /* of values */

/* Zeroed is closed. */
typedef struct ag__safetensors {
    char              *path;
    ag__stored_tensor *tensors; /* sorted by name */
    size_t             n_tensors;
    ag__mapping        mapping;
    cJSON             *header;
} ag__safetensors;

/* Maps a file and checks that its tensors fill it exactly. On failure *file is left closed. */
ag_status ag__safetensors_open(const char *path, ag__safetensors *file);
/* The same for bytes that outlive *file. */
ag_status ag__safetensors_parse(const char *name, const void *bytes, size_t size_bytes,
                                ag__safetensors *file);
void      ag__safetensors_close(ag__safetensors *file);

/* Both give NULL if there is none. */
const ag__stored_tensor *ag__safetensors_find(const ag__safetensors *file, const char *name);
const char              *ag__safetensors_metadata(const ag__safetensors *file, const char *key);

/* A tensor that must be there, with this shape and a floating-point type. */
ag_status ag__safetensors_expect(const ag__safetensors *file, const char *name, size_t rank,
                                 const size_t *shape, const ag__stored_tensor **out);

/* Opens `writer` and writes the header; the tensors' `data` is not read. Their values follow in the
 * same order, in pieces of any size, and ag__writer_commit or ag__writer_discard ends the file.
 * `metadata` is NULL, or keys and values in turn with a NULL at the end. */
ag_status ag__safetensors_begin(ag__writer *writer, const char *path, const ag__stored_tensor *tensors,
                                size_t n_tensors, const char *const *metadata);
/* Writes `count` values, converted to `stored_dtype`. */
void ag__safetensors_append(ag__writer *writer, ag__dtype stored_dtype, const void *values, ag__dtype dtype,
                            size_t count);

/* Begin, each tensor's `data`, and commit. */
ag_status ag__safetensors_write(const char *path, const ag__stored_tensor *tensors, size_t n_tensors,
                                const char *const *metadata);

#endif
