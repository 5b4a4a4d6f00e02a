/* GGUF files, version 3, as llama.cpp reads them: a header, metadata as typed keys and values, a list of
 * tensors, and then their data, each aligned. All numbers are little-endian. This knows nothing of models. */
#ifndef AG_BASE_GGUF_H
#define AG_BASE_GGUF_H

#include "base/blocks.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/string.h"

enum { AG__GGUF_MAX_RANK = 4, AG__GGUF_MAX_ENTRIES = 1 << 16 /* keys, and also tensors */ };

/* The types of metadata values, by their numbers in a file. */
typedef enum ag__gguf_kind {
    AG__GGUF_U32    = 4,
    AG__GGUF_I32    = 5,
    AG__GGUF_F32    = 6,
    AG__GGUF_BOOL   = 7,
    AG__GGUF_STRING = 8,
    AG__GGUF_ARRAY  = 9
} ag__gguf_kind;

/* A type of tensor. A row is a whole number of blocks. */
typedef struct ag__gguf_type {
    uint32_t         id, file_type; /* its numbers in a tensor's entry, and as "general.file_type" */
    size_t           block_values, block_bytes;
    ag__dtype        dtype; /* AG__F32 for a type in blocks */
    ag__block_format format;
} ag__gguf_type;

const ag__gguf_type *ag__gguf_type_of(ag__dtype dtype);                /* a floating-point one */
const ag__gguf_type *ag__gguf_type_of_blocks(ag__block_format format); /* NULL if GGUF has no such type */
/* ggml's name for any type, such as "IQ4_XS"; NULL for a number that we do not know. */
const char *ag__gguf_type_name(uint32_t id);

typedef struct ag__gguf_tensor {
    const char          *name;
    const ag__gguf_type *type; /* NULL if a file has a type that we cannot read. There is then no `data`. */
    size_t               rank, shape[AG__GGUF_MAX_RANK]; /* the length of a row comes first */
    const void          *data;                           /* in a file that was read */
    uint32_t             type_id;                        /* likewise */
} ag__gguf_tensor;

size_t ag__gguf_tensor_bytes(const ag__gguf_tensor *tensor); /* SIZE_MAX if that overflows */

/* ---- Writing. Running out of memory is sticky, and ag__gguf_begin reports it. ---- */

/* Zeroed is empty; free(metadata.bytes.data) ends it. */
typedef struct ag__gguf_metadata {
    ag__string bytes;
    size_t     count;
} ag__gguf_metadata;

/* A key is `prefix`, a dot and `name`. `kind` is U32, I32, F32 or BOOL. */
void ag__gguf_set_number(ag__gguf_metadata *metadata, const char *prefix, const char *name,
                         ag__gguf_kind kind, double value);
void ag__gguf_set_string(ag__gguf_metadata *metadata, const char *prefix, const char *name, const char *text);
/* Exactly `count` items of that kind must follow. */
void ag__gguf_set_array(ag__gguf_metadata *metadata, const char *prefix, const char *name, ag__gguf_kind kind,
                        size_t count);
void ag__gguf_add_number(ag__gguf_metadata *metadata, ag__gguf_kind kind, double value);
void ag__gguf_add_string(ag__gguf_metadata *metadata, const char *text, size_t length);

/* Opens `writer` and writes all that comes before the data. Each tensor's data then follows in order, with
 * ag__gguf_end_tensor after it. */
ag_status ag__gguf_begin(ag__writer *writer, const char *path, const ag__gguf_metadata *metadata,
                         const ag__gguf_tensor *tensors, size_t n_tensors);
void      ag__gguf_end_tensor(ag__writer *writer, const ag__gguf_tensor *tensor);

/* ---- Reading ---- */

/* One item, or an array of them. */
typedef struct ag__gguf_value {
    const char          *key;
    uint32_t             kind; /* of the items */
    bool                 is_array;
    size_t               count;
    const unsigned char *bytes; /* of the items, which have been checked to end inside the file */
} ag__gguf_value;

/* Zeroed is closed. */
typedef struct ag__gguf {
    const char      *path;
    ag__gguf_value  *values;  /* sorted by key */
    ag__gguf_tensor *tensors; /* sorted by name */
    size_t           n_values, n_tensors;
    AG__LIST(ag__mapping) mappings; /* of each part, if ag__gguf_open opened it */
    ag__arena arena;
} ag__gguf;

bool ag__gguf_has_magic(const void *bytes, size_t size_bytes);
/* Checks that every value and tensor lies inside the bytes, which outlive *file. `name` is for messages. On
 * failure *file is left closed. */
ag_status ag__gguf_parse(const char *name, const void *bytes, size_t size_bytes, ag__gguf *file);
void      ag__gguf_close(ag__gguf *file);
/* Adds the tensors of another part of a split file. Their bytes must outlive *file. */
ag_status ag__gguf_join(ag__gguf *file, const ag__gguf *part);

const ag__gguf_tensor *ag__gguf_find_tensor(const ag__gguf *file, const char *name); /* or NULL */
/* A key is `prefix`, a dot and `name`. NULL if the file has none. */
const ag__gguf_value *ag__gguf_find(const ag__gguf *file, const char *prefix, const char *name);

/* An item of a value that does not hold strings. An fp32 number gives the shortest decimal that rounds to it,
 * which is what a config had: 1e-5, and not 9.99999975e-6. */
double ag__gguf_item(const ag__gguf_value *value, size_t index);
/* The string at *at, which starts at a value's `bytes` and moves to the next string. It has no terminator. */
const char *ag__gguf_next_string(const unsigned char **at, size_t *length);

/* Optional keys: an absent one leaves the result alone. One of the wrong kind is AG_ERR_FILE, with a message
 * that names the key; the caller adds the file. A number is finite, and may be an array of equal items, as a
 * size for each layer is. A string is a copy that lasts as long as the file. */
ag_status ag__gguf_number(const ag__gguf *file, const char *prefix, const char *name, double *number);
ag_status ag__gguf_string(ag__gguf *file, const char *prefix, const char *name, const char **text);
ag_status ag__gguf_array(const ag__gguf *file, const char *prefix, const char *name, bool of_strings,
                         const ag__gguf_value **array);

#endif
