#include "text/data/token_file.h"

#include "base/random.h"

#include <inttypes.h>
#include <stdlib.h>

#define BAD_FILE(...) AG__FAIL(AG_ERR_FILE, __VA_ARGS__)

enum { FORMAT_VERSION = 1, BLOCK_TOKENS = 1 << 16 };

static const char magic[8] = "\x89TOKENS\n"; /* no text starts so */

/* The parts follow, and then a 64-bit checksum of the header and the parts. All is little-endian. */
typedef struct header {
    char     magic[8];
    uint32_t version, text_width;
    uint64_t tokenizer;
    uint64_t counts[AG__N_PARTS];
} header;

/* llm.c's header is 256 words: the magic number, the version and the count, then zeros. */
enum { LLMC_HEADER_BYTES = 1024 };

static const struct llmc_format {
    uint32_t magic, version;
    size_t   width;
} llmc_formats[] = {{20240520, 1, 2}, {20240801, 7, 4}};

static bool starts_with(const ag__mapping *file, const void *bytes, size_t size_bytes) {
    return file->size_bytes >= size_bytes && memcmp(file->data, bytes, size_bytes) == 0;
}

static const struct llmc_format *llmc_format_of(const ag__mapping *file) {
    for (size_t i = 0; i < AG__COUNT(llmc_formats); i++)
        if (starts_with(file, &llmc_formats[i].magic, sizeof llmc_formats[i].magic)) return &llmc_formats[i];
    return NULL;
}

bool ag__has_token_header(const ag__mapping *file) {
    return starts_with(file, magic, sizeof magic) || llmc_format_of(file);
}

static ag_status check_size(const ag__mapping *file, size_t expected_bytes) {
    if (file->size_bytes == expected_bytes) return AG_OK;
    return BAD_FILE("its header calls for %zu bytes, but it has %zu", expected_bytes, file->size_bytes);
}

static ag_status read_own_header(const ag__mapping *file, ag__token_file *contents) {
    header head;
    if (file->size_bytes < sizeof head) return check_size(file, sizeof head);
    memcpy(&head, file->data, sizeof head);
    if (head.version != FORMAT_VERSION)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "a token file of format version %" PRIu32 "; anegrad %s reads version %d",
                        head.version, ag_version(), FORMAT_VERSION);
    if (head.text_width != 1 && head.text_width != 2 && head.text_width != 4)
        return BAD_FILE("its tokens are %" PRIu32 " bytes wide, not 1, 2 or 4", head.text_width);
    size_t offset = sizeof head;
    for (size_t part = 0; part < AG__N_PARTS; part++) {
        size_t width          = part == AG__TEXT_PART ? head.text_width : sizeof(int32_t);
        contents->parts[part] = (ag__segment){*file, offset, head.counts[part], .width = width};
        offset                = ag__size_add(offset, ag__size_mul(head.counts[part], width));
    }
    contents->tokenizer = head.tokenizer;
    return check_size(file, ag__size_add(offset, sizeof(uint64_t)));
}

static ag_status read_foreign_header(const ag__mapping *file, ag__segment *text) {
    const struct llmc_format *format = llmc_format_of(file);
    if (!format) {
        *text = (ag__segment){*file, .count = file->size_bytes / 2, .width = 2};
        if (file->size_bytes % 2 == 0) return AG_OK;
        return BAD_FILE(
            "its %zu bytes are no whole number of 16-bit tokens: the one at byte %zu is cut short",
            file->size_bytes, file->size_bytes - 1);
    }
    uint32_t words[3];
    if (file->size_bytes < LLMC_HEADER_BYTES) return check_size(file, LLMC_HEADER_BYTES);
    memcpy(words, file->data, sizeof words);
    if (words[1] != format->version)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "an llm.c token file of version %" PRIu32 ", not %" PRIu32,
                        words[1], format->version);
    *text = (ag__segment){*file, LLMC_HEADER_BYTES, words[2], .width = format->width};
    return check_size(file, LLMC_HEADER_BYTES + text->count * text->width);
}

static ag_status check_ids(const ag__token_file *contents, size_t vocab_size, const ag__caller *caller,
                           uint64_t hashes[AG__N_PARTS], uint64_t *checksum, int32_t *block) {
    for (size_t part = 0; part < AG__N_PARTS; part++) {
        const ag__segment *segment = &contents->parts[part];
        uint32_t           mask    = part == AG__EXAMPLE_PART ? ~(uint32_t)AG__EXAMPLE_FLAGS : UINT32_MAX;
        for (size_t start = 0; start < segment->count; start += BLOCK_TOKENS) {
            size_t count = ag__min(BLOCK_TOKENS, segment->count - start);
            AG__TRY(ag__check_cancelled(caller));
            ag__segment_read(segment, start, count, block);
            if (part == AG__EXAMPLE_PART && start == 0 && !(block[0] & AG__STARTS_EXAMPLE))
                return BAD_FILE("its first example has no start");
            for (size_t i = 0; i < count; i++)
                if (((uint32_t)block[i] & mask) >= vocab_size)
                    return BAD_FILE("the token at byte %zu is %" PRIu32 ", but the vocabulary has %zu ids",
                                    segment->offset_bytes + (start + i) * segment->width,
                                    (uint32_t)block[i] & mask, vocab_size);
            hashes[part] = ag__hash_ids(hashes[part], block, count);
            *checksum    = ag__hash_ids(*checksum, block, count);
        }
    }
    return AG_OK;
}

static ag_status read_contents(const ag__mapping *file, size_t vocab_size, const ag__caller *caller,
                               uint64_t hashes[AG__N_PARTS], ag__token_file *contents, int32_t *block) {
    uint64_t checksum = 0;
    if (!starts_with(file, magic, sizeof magic)) {
        AG__TRY(read_foreign_header(file, &contents->parts[AG__TEXT_PART]));
        return check_ids(contents, vocab_size, caller, hashes, &checksum, block);
    }
    AG__TRY(read_own_header(file, contents));
    checksum = ag__hash_bytes(0, file->data, sizeof(header));
    AG__TRY(check_ids(contents, vocab_size, caller, hashes, &checksum, block));
    if (memcmp(file->data + file->size_bytes - sizeof checksum, &checksum, sizeof checksum) == 0)
        return AG_OK;
    return BAD_FILE("it is damaged: its checksum does not match");
}

ag_status ag__token_file_read(const char *path, const ag__mapping *file, size_t vocab_size,
                              const ag__caller *caller, uint64_t hashes[AG__N_PARTS],
                              ag__token_file *contents) {
    *contents       = (ag__token_file){0};
    int32_t  *block = malloc(BLOCK_TOKENS * sizeof *block);
    ag_status status =
        block ? read_contents(file, vocab_size, caller, hashes, contents, block) : AG__NO_MEMORY();
    free(block);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", path);
}

static void write_contents(ag__writer *writer, const ag__token_store parts[AG__N_PARTS],
                           const size_t counts[AG__N_PARTS], uint64_t tokenizer, int32_t *block) {
    const ag__token_store *text = &parts[AG__TEXT_PART];
    header head = {.version = FORMAT_VERSION, .text_width = (uint32_t)text->width, .tokenizer = tokenizer};
    memcpy(head.magic, magic, sizeof magic);
    for (size_t i = 0; i < text->segments.count; i++)
        head.text_width = (uint32_t)ag__max(head.text_width, text->segments.items[i].width);
    for (size_t part = 0; part < AG__N_PARTS; part++)
        head.counts[part] = counts[part];
    ag__writer_write(writer, &head, sizeof head);

    uint64_t checksum = ag__hash_bytes(0, &head, sizeof head);
    for (size_t part = 0; part < AG__N_PARTS; part++) {
        size_t width = part == AG__TEXT_PART ? head.text_width : sizeof(int32_t);
        for (size_t start = 0; start < counts[part]; start += BLOCK_TOKENS) {
            size_t count = ag__min(BLOCK_TOKENS, counts[part] - start);
            ag__token_store_read(&parts[part], start, count, block);
            checksum = ag__hash_ids(checksum, block, count);
            ag__pack_ids(block + BLOCK_TOKENS, width, block, count);
            ag__writer_write(writer, block + BLOCK_TOKENS, count * width);
        }
    }
    ag__writer_write(writer, &checksum, sizeof checksum);
}

ag_status ag__token_file_write(const char *path, const ag__token_store parts[AG__N_PARTS],
                               const size_t counts[AG__N_PARTS], uint64_t tokenizer) {
    int32_t *block = malloc(sizeof *block * 2 * BLOCK_TOKENS); /* as read, then as packed */
    if (!block) return AG__NO_MEMORY();
    ag__writer writer;
    ag_status  status = ag__writer_open(&writer, path);
    if (status == AG_OK) {
        write_contents(&writer, parts, counts, tokenizer, block);
        status = ag__writer_commit(&writer);
    }
    free(block);
    return status;
}
