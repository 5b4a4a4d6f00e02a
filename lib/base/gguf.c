#include "base/gguf.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAGIC "GGUF"

enum { VERSION = 3, DEFAULT_ALIGN_BYTES = 32, MAX_NAME_BYTES = 1024 };

static const ag__gguf_type types[] = {
    [AG__F32]  = {0, 0, 1, 4, AG__F32},
    [AG__BF16] = {30, 32, 1, 2, AG__BF16},
    [AG__F16]  = {1, 1, 1, 2, AG__F16},
};

const ag__gguf_type *ag__gguf_type_of(ag__dtype dtype) {
    return &types[dtype];
}

size_t ag__gguf_tensor_bytes(const ag__gguf_tensor *tensor) {
    size_t size_bytes =
        ag__size_mul(tensor->shape[0] / tensor->type->block_values, tensor->type->block_bytes);
    for (size_t i = 1; i < tensor->rank; i++)
        size_bytes = ag__size_mul(size_bytes, tensor->shape[i]);
    return size_bytes;
}

/* ---- Writing ---- */

static void put_u32(ag__string *out, uint32_t value) {
    ag__string_append(out, &value, sizeof value);
}

static void put_u64(ag__string *out, uint64_t value) {
    ag__string_append(out, &value, sizeof value);
}

static void put_key(ag__gguf_metadata *metadata, const char *prefix, const char *name, ag__gguf_kind kind) {
    metadata->count++;
    put_u64(&metadata->bytes, strlen(prefix) + 1 + strlen(name));
    ag__string_printf(&metadata->bytes, "%s.%s", prefix, name);
    put_u32(&metadata->bytes, kind);
}

void ag__gguf_add_number(ag__gguf_metadata *metadata, ag__gguf_kind kind, double value) {
    if (kind == AG__GGUF_BOOL)
        ag__string_append(&metadata->bytes, &(uint8_t){value != 0}, 1);
    else
        put_u32(&metadata->bytes,
                kind == AG__GGUF_F32 ? ag__float_bits((float)value) : (uint32_t)(int64_t)value);
}

void ag__gguf_add_string(ag__gguf_metadata *metadata, const char *text, size_t length) {
    put_u64(&metadata->bytes, length);
    ag__string_append(&metadata->bytes, text, length);
}

void ag__gguf_set_number(ag__gguf_metadata *metadata, const char *prefix, const char *name,
                         ag__gguf_kind kind, double value) {
    put_key(metadata, prefix, name, kind);
    ag__gguf_add_number(metadata, kind, value);
}

void ag__gguf_set_string(ag__gguf_metadata *metadata, const char *prefix, const char *name,
                         const char *text) {
    put_key(metadata, prefix, name, AG__GGUF_STRING);
    ag__gguf_add_string(metadata, text, strlen(text));
}

void ag__gguf_set_array(ag__gguf_metadata *metadata, const char *prefix, const char *name, ag__gguf_kind kind,
                        size_t count) {
    put_key(metadata, prefix, name, AG__GGUF_ARRAY);
    put_u32(&metadata->bytes, kind);
    put_u64(&metadata->bytes, count);
}

static void pad(ag__writer *writer, size_t written_bytes) {
    static const char zeros[DEFAULT_ALIGN_BYTES];
    ag__writer_write(writer, zeros, ag__round_up(written_bytes, DEFAULT_ALIGN_BYTES) - written_bytes);
}

ag_status ag__gguf_begin(ag__writer *writer, const char *path, const ag__gguf_metadata *metadata,
                         const ag__gguf_tensor *tensors, size_t n_tensors) {
    ag__string header = {0};
    ag__string_append(&header, MAGIC, strlen(MAGIC));
    put_u32(&header, VERSION);
    put_u64(&header, n_tensors);
    put_u64(&header, metadata->count);
    ag__string_append(&header, metadata->bytes.data, metadata->bytes.length);
    size_t offset = 0;
    for (const ag__gguf_tensor *tensor = tensors; tensor < tensors + n_tensors; tensor++) {
        put_u64(&header, strlen(tensor->name));
        ag__string_append(&header, tensor->name, strlen(tensor->name));
        put_u32(&header, (uint32_t)tensor->rank);
        for (size_t i = 0; i < tensor->rank; i++)
            put_u64(&header, tensor->shape[i]);
        put_u32(&header, tensor->type->id);
        put_u64(&header, offset);
        offset += ag__round_up(ag__gguf_tensor_bytes(tensor), DEFAULT_ALIGN_BYTES);
    }
    *writer = (ag__writer){.descriptor = -1};
    ag_status status =
        header.failed || metadata->bytes.failed ? AG__NO_MEMORY() : ag__writer_open(writer, path);
    if (status == AG_OK) {
        ag__writer_write(writer, header.data, header.length);
        pad(writer, header.length);
    }
    free(header.data);
    return status;
}

void ag__gguf_end_tensor(ag__writer *writer, const ag__gguf_tensor *tensor) {
    pad(writer, ag__gguf_tensor_bytes(tensor));
}

/* ---- Reading ---- */

typedef struct cursor {
    const unsigned char *bytes;
    size_t               size_bytes, at;
} cursor;

static ag_status skip(cursor *c, uint64_t size_bytes) {
    if (size_bytes > c->size_bytes - c->at) return AG__FAIL(AG_ERR_FILE, "cut short at byte %zu", c->at);
    c->at += size_bytes;
    return AG_OK;
}

static ag_status take(cursor *c, size_t size_bytes, uint64_t *value) {
    *value = 0;
    AG__TRY(skip(c, size_bytes));
    memcpy(value, c->bytes + c->at - size_bytes, size_bytes);
    return AG_OK;
}

static ag_status take_name(cursor *c, ag__arena *arena, const char **name) {
    uint64_t length;
    AG__TRY(take(c, 8, &length));
    if (length > MAX_NAME_BYTES)
        return AG__FAIL(AG_ERR_FILE, "the name at byte %zu is longer than %d bytes", c->at, MAX_NAME_BYTES);
    AG__TRY(skip(c, length));
    *name = ag__arena_string(arena, (const char *)c->bytes + c->at - length, length);
    return *name ? AG_OK : AG__NO_MEMORY();
}

static ag_status skip_items(cursor *c, uint64_t kind, uint64_t count) {
    static const size_t item_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (kind >= AG__COUNT(item_bytes) || kind == AG__GGUF_ARRAY)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "values of type %" PRIu64 " are not supported", kind);
    if (kind != AG__GGUF_STRING) return skip(c, ag__size_mul(count, item_bytes[kind]));
    for (uint64_t length; count > 0; count--) {
        AG__TRY(take(c, 8, &length));
        AG__TRY(skip(c, length));
    }
    return AG_OK;
}

static ag_status take_value(cursor *c, ag__gguf_value *value, uint64_t *align_bytes) {
    uint64_t kind, count = 1;
    AG__TRY(take(c, 4, &kind));
    value->kind  = (uint32_t)kind;
    value->bytes = c->bytes + c->at;
    if (kind == AG__GGUF_U32 && strcmp(value->key, "general.alignment") == 0) {
        AG__TRY(take(c, 4, align_bytes));
        bool is_sound = *align_bytes >= 8 && (*align_bytes & (*align_bytes - 1)) == 0;
        return is_sound ? AG_OK : AG__FAIL(AG_ERR_FILE, "it must be a power of two, and at least 8");
    }
    if (kind == AG__GGUF_ARRAY) {
        AG__TRY(take(c, 4, &kind));
        AG__TRY(take(c, 8, &count));
    }
    return skip_items(c, kind, count);
}

static ag_status take_tensor(cursor *c, ag__gguf_tensor *tensor, uint64_t *offset) {
    uint64_t number;
    AG__TRY(take(c, 4, &number));
    if (number < 1 || number > AG__GGUF_MAX_RANK)
        return AG__FAIL(AG_ERR_FILE, "it must have from 1 to %d axes", AG__GGUF_MAX_RANK);
    tensor->rank = number;
    for (size_t i = 0; i < tensor->rank; i++) {
        AG__TRY(take(c, 8, &number));
        tensor->shape[i] = number;
    }
    AG__TRY(take(c, 4, &number));
    for (size_t i = 0; i < AG__COUNT(types); i++)
        if (types[i].id == number) tensor->type = &types[i];
    if (!tensor->type) return AG__FAIL(AG_ERR_UNSUPPORTED, "its type, %" PRIu64 ", is not supported", number);
    if (tensor->shape[0] % tensor->type->block_values)
        return AG__FAIL(AG_ERR_FILE, "its rows are not whole blocks");
    return take(c, 8, offset);
}

static ag_status take_header(cursor *c, ag__gguf *file) {
    uint64_t version, n_tensors, n_values;
    if (c->size_bytes < strlen(MAGIC) || memcmp(c->bytes, MAGIC, strlen(MAGIC)) != 0)
        return AG__FAIL(AG_ERR_FILE, "not a GGUF file");
    c->at = strlen(MAGIC);
    AG__TRY(take(c, 4, &version));
    if (version != 2 && version != VERSION)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "GGUF version %" PRIu64 " is not supported; 2 and 3 are",
                        version);
    AG__TRY(take(c, 8, &n_tensors));
    AG__TRY(take(c, 8, &n_values));
    if (n_tensors > AG__GGUF_MAX_ENTRIES || n_values > AG__GGUF_MAX_ENTRIES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "more tensors or keys than the limit of %d",
                        AG__GGUF_MAX_ENTRIES);
    file->n_tensors = n_tensors;
    file->n_values  = n_values;
    file->tensors   = ag__arena_alloc(&file->arena, n_tensors + 1, sizeof *file->tensors);
    file->values    = ag__arena_alloc(&file->arena, n_values + 1, sizeof *file->values);
    return file->tensors && file->values ? AG_OK : AG__NO_MEMORY();
}

static ag_status take_file(cursor *c, ag__gguf *file) {
    AG__TRY(take_header(c, file));
    uint64_t  align_bytes = DEFAULT_ALIGN_BYTES;
    uint64_t *offsets     = ag__arena_alloc(&file->arena, file->n_tensors + 1, sizeof *offsets);
    if (!offsets) return AG__NO_MEMORY();
    for (ag__gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        AG__TRY(take_name(c, &file->arena, &value->key));
        ag_status status = take_value(c, value, &align_bytes);
        if (status != AG_OK) return AG__CONTEXT(status, "\"%.200s\"", value->key);
    }
    for (size_t i = 0; i < file->n_tensors; i++) {
        AG__TRY(take_name(c, &file->arena, &file->tensors[i].name));
        ag_status status = take_tensor(c, &file->tensors[i], &offsets[i]);
        if (status != AG_OK) return AG__CONTEXT(status, "tensor \"%.200s\"", file->tensors[i].name);
    }
    size_t start = ag__round_up(c->at, align_bytes);
    for (size_t i = 0; i < file->n_tensors; i++) {
        ag__gguf_tensor *tensor = &file->tensors[i];
        size_t           begin  = ag__size_add(start, offsets[i]);
        if (offsets[i] % align_bytes || ag__size_add(begin, ag__gguf_tensor_bytes(tensor)) > c->size_bytes)
            return AG__FAIL(AG_ERR_FILE, "tensor \"%.200s\" is misaligned, or ends past the end of the file",
                            tensor->name);
        tensor->data = c->bytes + begin;
    }
    return AG_OK;
}

ag_status ag__gguf_parse(const char *name, const void *bytes, size_t size_bytes, ag__gguf *file) {
    *file            = (ag__gguf){0};
    ag_status status = take_file(&(cursor){bytes, size_bytes, 0}, file);
    if (status == AG_OK) return AG_OK;
    ag__gguf_close(file);
    return AG__CONTEXT(status, "%s", name);
}

void ag__gguf_close(ag__gguf *file) {
    ag__arena_free(&file->arena);
    *file = (ag__gguf){0};
}

const ag__gguf_tensor *ag__gguf_find_tensor(const ag__gguf *file, const char *name) {
    for (size_t i = 0; i < file->n_tensors; i++)
        if (strcmp(file->tensors[i].name, name) == 0) return &file->tensors[i];
    return NULL;
}
