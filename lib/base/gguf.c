#include "base/gguf.h"

#include "base/encoding.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MAGIC "GGUF"
#define LFS_POINTER "version https://git-lfs"

enum {
    VERSION             = 3,
    DEFAULT_ALIGN_BYTES = 32,
    MAX_NAME_BYTES      = 1024,
    MAX_ITEMS           = 1 << 22,
    MAX_STRING_BYTES    = 1 << 20
};

static const ag__gguf_type types[] = {
    [AG__F32]  = {0, 0, 1, 4, AG__F32, AG__DENSE},
    [AG__BF16] = {30, 32, 1, 2, AG__BF16, AG__DENSE},
    [AG__F16]  = {1, 1, 1, 2, AG__F16, AG__DENSE},
    {2, 2, AG__BLOCK_VALUES, sizeof(ag__q4_0), AG__F32, AG__Q4_0},
    {3, 3, AG__BLOCK_VALUES, sizeof(ag__q4_1), AG__F32, AG__Q4_1},
    {6, 8, AG__BLOCK_VALUES, sizeof(ag__q5_0), AG__F32, AG__Q5_0},
    {7, 9, AG__BLOCK_VALUES, sizeof(ag__q5_1), AG__F32, AG__Q5_1},
    {8, 7, AG__BLOCK_VALUES, sizeof(ag__q8_0), AG__F32, AG__Q8_0},
    {12, 15, AG__SUPERBLOCK_VALUES, sizeof(ag__q4_k), AG__F32, AG__Q4_K},
    {13, 17, AG__SUPERBLOCK_VALUES, sizeof(ag__q5_k), AG__F32, AG__Q5_K},
    {14, 18, AG__SUPERBLOCK_VALUES, sizeof(ag__q6_k), AG__F32, AG__Q6_K},
};

const ag__gguf_type *ag__gguf_type_of(ag__dtype dtype) {
    return &types[dtype];
}

const ag__gguf_type *ag__gguf_type_of_blocks(ag__block_format format) {
    for (size_t i = 0; i < AG__COUNT(types) && format != AG__DENSE; i++)
        if (types[i].format == format) return &types[i];
    return NULL;
}

const char *ag__gguf_type_name(uint32_t id) {
    /* clang-format off */
    static const char *const names[] = {
        "F32", "F16", "Q4_0", "Q4_1", [6] = "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K",
        "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8",
        "I16", "I32", "I64", "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0",
        [39] = "MXFP4", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3",
    };
    /* clang-format on */
    return id < AG__COUNT(names) ? names[id] : NULL;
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

/* The kinds of values are u8, i8, u16, i16, u32, i32, f32, bool, string, array, u64, i64 and f64. */
enum { I8 = 1, I16 = 3, I64 = 11, F64 = 12 };
static const size_t item_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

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
    if (count > MAX_ITEMS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it has more items than the limit of %d", MAX_ITEMS);
    if (kind >= AG__COUNT(item_bytes) || kind == AG__GGUF_ARRAY)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "values of type %" PRIu64 " are not supported", kind);
    if (kind != AG__GGUF_STRING) return skip(c, ag__size_mul(count, item_bytes[kind]));
    for (uint64_t length; count > 0; count--) {
        AG__TRY(take(c, 8, &length));
        AG__TRY(skip(c, length));
    }
    return AG_OK;
}

static ag_status take_value(cursor *c, ag__gguf_value *value) {
    uint64_t kind, count = 1;
    AG__TRY(take(c, 4, &kind));
    value->is_array = kind == AG__GGUF_ARRAY;
    if (value->is_array) {
        AG__TRY(take(c, 4, &kind));
        AG__TRY(take(c, 8, &count));
    }
    value->kind  = (uint32_t)kind;
    value->count = count;
    value->bytes = c->bytes + c->at;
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
    tensor->type_id = (uint32_t)number;
    if (tensor->type && tensor->shape[0] % tensor->type->block_values)
        return AG__FAIL(AG_ERR_FILE, "its rows are not whole blocks");
    return take(c, 8, offset);
}

bool ag__gguf_has_magic(const void *bytes, size_t size_bytes) {
    return size_bytes >= strlen(MAGIC) && memcmp(bytes, MAGIC, strlen(MAGIC)) == 0;
}

static ag_status take_header(cursor *c, ag__gguf *file) {
    uint64_t version, n_tensors, n_values;
    if (c->size_bytes >= strlen(LFS_POINTER) && memcmp(c->bytes, LFS_POINTER, strlen(LFS_POINTER)) == 0)
        return AG__FAIL(AG_ERR_FILE, "this is a Git LFS pointer, not the model; run git lfs pull");
    if (!ag__gguf_has_magic(c->bytes, c->size_bytes)) return AG__FAIL(AG_ERR_FILE, "not a GGUF file");
    c->at = strlen(MAGIC);
    AG__TRY(take(c, 4, &version));
    if (version && version % (1 << 24) == 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "big-endian GGUF files are not supported");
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
    file->tensors   = calloc(n_tensors + 1, sizeof *file->tensors);
    file->values    = ag__arena_alloc(&file->arena, n_values + 1, sizeof *file->values);
    return file->tensors && file->values ? AG_OK : AG__NO_MEMORY();
}

/* Values and tensors both start with their names. */
static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static ag_status sort_by_name(void *entries, size_t count, size_t entry_bytes, const char *what) {
    qsort(entries, count, entry_bytes, compare_names);
    for (size_t i = 1; i < count; i++) {
        const void *entry = (const char *)entries + i * entry_bytes;
        if (compare_names((const char *)entry - entry_bytes, entry) == 0)
            return AG__FAIL(AG_ERR_FILE, "the %s \"%.200s\" is there twice", what,
                            *(const char *const *)entry);
    }
    return AG_OK;
}

static ag_status take_values(cursor *c, ag__gguf *file, size_t *align_bytes) {
    for (ag__gguf_value *value = file->values; value < file->values + file->n_values; value++) {
        AG__TRY(take_name(c, &file->arena, &value->key));
        ag_status status = take_value(c, value);
        if (status != AG_OK) return AG__CONTEXT(status, "\"%.200s\"", value->key);
    }
    AG__TRY(sort_by_name(file->values, file->n_values, sizeof *file->values, "key"));
    double stated = DEFAULT_ALIGN_BYTES;
    AG__TRY(ag__gguf_number(file, "general", "alignment", &stated));
    *align_bytes = stated >= 8 && stated <= INT32_MAX ? (size_t)stated : 0;
    if (*align_bytes && (*align_bytes & (*align_bytes - 1)) == 0) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "\"general.alignment\" must be a power of two, and at least 8");
}

/* Tensors do not share bytes, so a small file cannot ask for much memory. *used_bytes is their sum so far. */
static ag_status place_tensor(const cursor *c, size_t align_bytes, uint64_t offset, ag__gguf_tensor *tensor,
                              size_t *used_bytes) {
    size_t begin = ag__size_add(ag__round_up(c->at, align_bytes), offset);
    size_t end   = ag__size_add(begin, ag__gguf_tensor_bytes(tensor));
    if (offset % align_bytes) return AG__FAIL(AG_ERR_FILE, "it is misaligned");
    if (end > c->size_bytes)
        return AG__FAIL(AG_ERR_FILE, "it ends at byte %zu, but the file is cut short at byte %zu", end,
                        c->size_bytes);
    *used_bytes += end - begin;
    tensor->data = c->bytes + begin;
    return *used_bytes <= c->size_bytes ? AG_OK : AG__FAIL(AG_ERR_FILE, "it overlaps other tensors");
}

static ag_status take_file(cursor *c, ag__gguf *file) {
    size_t align_bytes, used_bytes = 0;
    AG__TRY(take_header(c, file));
    AG__TRY(take_values(c, file, &align_bytes));
    uint64_t *offsets = ag__arena_alloc(&file->arena, file->n_tensors + 1, sizeof *offsets);
    if (!offsets) return AG__NO_MEMORY();
    for (size_t i = 0; i < file->n_tensors; i++) {
        AG__TRY(take_name(c, &file->arena, &file->tensors[i].name));
        ag_status status = take_tensor(c, &file->tensors[i], &offsets[i]);
        if (status != AG_OK) return AG__CONTEXT(status, "tensor \"%.200s\"", file->tensors[i].name);
    }
    for (size_t i = 0; i < file->n_tensors; i++) {
        ag__gguf_tensor *tensor = &file->tensors[i];
        ag_status        status =
            tensor->type ? place_tensor(c, align_bytes, offsets[i], tensor, &used_bytes) : AG_OK;
        if (status != AG_OK) return AG__CONTEXT(status, "tensor \"%.200s\"", tensor->name);
    }
    return sort_by_name(file->tensors, file->n_tensors, sizeof *file->tensors, "tensor");
}

ag_status ag__gguf_parse(const char *name, const void *bytes, size_t size_bytes, ag__gguf *file) {
    *file            = (ag__gguf){0};
    file->path       = ag__arena_string(&file->arena, name, strlen(name));
    ag_status status = file->path ? take_file(&(cursor){bytes, size_bytes, 0}, file) : AG__NO_MEMORY();
    if (status == AG_OK) return AG_OK;
    ag__gguf_close(file);
    return AG__CONTEXT(status, "%s", name);
}

void ag__gguf_close(ag__gguf *file) {
    for (size_t i = 0; i < file->mappings.count; i++)
        ag__file_unmap(&file->mappings.items[i]);
    free(file->mappings.items);
    free(file->tensors);
    ag__arena_free(&file->arena);
    *file = (ag__gguf){0};
}

ag_status ag__gguf_join(ag__gguf *file, const ag__gguf *part) {
    size_t count = file->n_tensors + part->n_tensors;
    if (count > AG__GGUF_MAX_ENTRIES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "more tensors than the limit of %d", AG__GGUF_MAX_ENTRIES);
    ag__gguf_tensor *tensors = realloc(file->tensors, (count + 1) * sizeof *tensors);
    if (!tensors) return AG__NO_MEMORY();
    file->tensors = tensors;
    for (size_t i = 0; i < part->n_tensors; i++) {
        ag__gguf_tensor *tensor = &tensors[file->n_tensors + i];
        *tensor                 = part->tensors[i];
        tensor->name            = ag__arena_string(&file->arena, tensor->name, strlen(tensor->name));
        if (!tensor->name) return AG__NO_MEMORY();
    }
    file->n_tensors = count;
    return sort_by_name(tensors, count, sizeof *tensors, "tensor");
}

const ag__gguf_tensor *ag__gguf_find_tensor(const ag__gguf *file, const char *name) {
    return bsearch(&name, file->tensors, file->n_tensors, sizeof *file->tensors, compare_names);
}

/* ---- Values ---- */

const ag__gguf_value *ag__gguf_find(const ag__gguf *file, const char *prefix, const char *name) {
    char key[MAX_NAME_BYTES + 2];
    snprintf(key, sizeof key, "%s.%s", prefix, name);
    return bsearch(&(const char *){key}, file->values, file->n_values, sizeof *file->values, compare_names);
}

static double shortest_decimal(float value) {
    if (value == 0 || !isfinite(value)) return value;
    int first = -(int)floor(log10(fabs((double)value)));
    for (int places = first; places < first + 8; places++) {
        double power   = pow(10, abs(places));
        double decimal = places < 0 ? round(value / power) * power : round(value * power) / power;
        if ((float)decimal == value) return decimal;
    }
    return value;
}

double ag__gguf_item(const ag__gguf_value *value, size_t index) {
    uint64_t bits = 0;
    double   real;
    memcpy(&bits, value->bytes + index * item_bytes[value->kind], item_bytes[value->kind]);
    switch (value->kind) {
    case I8: return (int8_t)bits;
    case I16: return (int16_t)bits;
    case AG__GGUF_I32: return (int32_t)bits;
    case I64: return (double)(int64_t)bits;
    case AG__GGUF_F32: return shortest_decimal(ag__bits_float((uint32_t)bits));
    case F64: memcpy(&real, &bits, sizeof real); return real;
    default: return (double)bits;
    }
}

const char *ag__gguf_next_string(const unsigned char **at, size_t *length) {
    uint64_t stored;
    memcpy(&stored, *at, sizeof stored);
    *length = stored;
    *at += sizeof stored + stored;
    return (const char *)*at - stored;
}

ag_status ag__gguf_number(const ag__gguf *file, const char *prefix, const char *name, double *number) {
    const ag__gguf_value *value = ag__gguf_find(file, prefix, name);
    if (!value) return AG_OK;
    if (value->kind == AG__GGUF_STRING || value->count == 0 || !isfinite(ag__gguf_item(value, 0)))
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be a finite number", value->key);
    *number = ag__gguf_item(value, 0);
    for (size_t i = 1; i < value->count; i++)
        if (ag__gguf_item(value, i) != *number)
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" differs from layer to layer, which is not supported",
                            value->key);
    return AG_OK;
}

ag_status ag__gguf_string(ag__gguf *file, const char *prefix, const char *name, const char **text) {
    const ag__gguf_value *value = ag__gguf_find(file, prefix, name);
    if (!value) return AG_OK;
    if (value->kind != AG__GGUF_STRING || value->is_array)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be a string", value->key);
    size_t      length;
    const char *stored = ag__gguf_next_string(&(const unsigned char *){value->bytes}, &length);
    if (length > MAX_STRING_BYTES)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is longer than the limit of %d bytes", value->key,
                        MAX_STRING_BYTES);
    if (memchr(stored, '\0', length) || ag__utf8_valid_length(stored, length) < length)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be UTF-8 text with no NUL", value->key);
    *text = ag__arena_string(&file->arena, stored, length);
    return *text ? AG_OK : AG__NO_MEMORY();
}

ag_status ag__gguf_array(const ag__gguf *file, const char *prefix, const char *name, bool of_strings,
                         const ag__gguf_value **array) {
    const ag__gguf_value *value = ag__gguf_find(file, prefix, name);
    if (!value) return AG_OK;
    if (!value->is_array || (value->kind == AG__GGUF_STRING) != of_strings)
        return AG__FAIL(AG_ERR_FILE, "\"%s\" must be an array of %s", value->key,
                        of_strings ? "strings" : "numbers");
    *array = value;
    return AG_OK;
}
