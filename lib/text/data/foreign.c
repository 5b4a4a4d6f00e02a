#include "text/data/foreign.h"

#include "base/memory.h"

#include <stdlib.h>
#include <strings.h>

#define MAGIC(literal) \
    { literal, sizeof(literal) - 1 }

static const struct format {
    ag__span    magic;
    size_t      offset;
    const char *name, *advice;
    const char *module, *read; /* in place of advice: the Python that reads it as a pyarrow table */
    bool        is_document;
} formats[] = {
    {MAGIC("PAR1\x15"), 0, "a Parquet file", .module = "parquet", .read = "read_table(sys.argv[1])"},
    {MAGIC("ARROW1\0\0"), 0, "an Arrow file", .module = "ipc", .read = "open_file(sys.argv[1]).read_all()"},
    {MAGIC("\xff\xff\xff\xff"), 0, "an Arrow stream", .module = "ipc",
     .read = "open_stream(sys.argv[1]).read_all()"},
    {MAGIC("PK\3\4"), 0, "a zip archive", .advice = "unpack it first"},
    {MAGIC("ustar\0"), 257, "a tar archive", .advice = "unpack it first"},
    {MAGIC("ustar  \0"), 257, "a tar archive", .advice = "unpack it first"},
    {MAGIC("\x28\xb5\x2f\xfd"), 0, "compressed with zstd",
     .advice = "pipe it through zstd -dc into --data -"},
    {MAGIC("\xfd\x37zXZ\0"), 0, "compressed with xz", .advice = "pipe it through xz -dc into --data -"},
    {MAGIC("1AY&SY"), 4, "compressed with bzip2", .advice = "pipe it through bzip2 -dc into --data -"},
    {MAGIC("\x1f\x8b\x08"), 0, "gzip data, in memory or packed twice", .advice = "unpack it first"},
    {MAGIC("SQLite format 3\0"), 0, "an SQLite database", .advice = "export a table as CSV"},
    {MAGIC("%PDF-"), 0, "a PDF document", .advice = "save its text first", .is_document = true},
};

static const char *const spreadsheets[] = {".xlsx", ".xls", ".ods", ".numbers"};

static void append_shell_word(ag__string *command, ag__span word, const char *suffix) {
    ag__string_printf(command, " '");
    ag__span_replace(command, word, ag__span_of("'"), ag__span_of("'\\''"));
    ag__string_printf(command, "%s'", suffix);
}

/* The new file keeps the name, and so its split. */
static ag_status refuse_with_conversion(const char *path, const struct format *format) {
    const char *dot     = strrchr(path, '.');
    ag__string  command = {0};
    ag__string_printf(&command,
                      "python3 -c \"import sys, json, pyarrow.%s as p; "
                      "[print(json.dumps(row, default=str)) for row in p.%s.to_pylist()]\"",
                      format->module, format->read);
    append_shell_word(&command, ag__span_of(path), "");
    ag__string_printf(&command, " >");
    append_shell_word(&command,
                      dot && !strchr(dot, '/') ? (ag__span){path, (size_t)(dot - path)} : ag__span_of(path),
                      dot && strcasecmp(dot, ".jsonl") == 0 ? "-rows.jsonl" : ".jsonl");
    ag_status status = command.failed ? AG__NO_MEMORY()
                                      : AG__FAIL(AG_ERR_FILE,
                                                 "%s: this is %s, which anegrad does not read; with pyarrow "
                                                 "installed, this converts it: %s",
                                                 path, format->name, command.data);
    free(command.data);
    return status;
}

ag_status ag__refuse_foreign(const char *path, ag__span start, bool *is_data) {
    const char *extension = strrchr(path, '.');
    bool        is_binary = memchr(start.data, '\0', start.length);
    for (size_t i = 0; extension && is_binary && i < AG__COUNT(spreadsheets); i++) {
        *is_data = strcasecmp(extension, spreadsheets[i]) == 0;
        if (*is_data) return AG__FAIL(AG_ERR_FILE, "%s: this is a spreadsheet; save it as CSV UTF-8", path);
    }
    for (const struct format *format = formats; format < formats + AG__COUNT(formats); format++) {
        if (start.length < format->offset ||
            !ag__span_starts_with(ag__span_slice(start, format->offset, start.length), format->magic))
            continue;
        *is_data = !format->is_document;
        if (format->module) return refuse_with_conversion(path, format);
        return AG__FAIL(AG_ERR_FILE, "%s: this is %s; %s", path, format->name, format->advice);
    }
    if (!ag__span_starts_with(start, ag__span_of("version https://git-lfs."))) return AG_OK;
    *is_data = true;
    return AG__FAIL(AG_ERR_FILE, "%s: this is a Git LFS pointer, not the data; run git lfs pull", path);
}
