#include "mil/compiled.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/string.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define HWX_MAGIC 0xbeeffaceu

enum { HEADER_BYTES = 32, SEGMENT_COMMAND = 0x19, SEGMENT_BYTES = 72, MAX_DEPTH = 8, MAX_FILES = 1000 };

/* ---- .hwx, which is shaped like 64-bit Mach-O ---- */

static uint64_t little_endian(const unsigned char *bytes, size_t count) {
    uint64_t value = 0;
    while (count-- > 0)
        value = value << 8 | bytes[count];
    return value;
}

static const char *chip_of_subtype(uint64_t subtype) {
    static const char *const NAMES[] = {[4] = "M1", [5] = "M2", [6] = "M3", [7] = "M4", [9] = "M5"};
    return subtype < AG__COUNT(NAMES) && NAMES[subtype] ? NAMES[subtype] : "an unknown chip";
}

static void describe_segment(const unsigned char *command, const ag__report *report) {
    char name[32];
    snprintf(name, sizeof name, "segment %.16s", (const char *)command + 8);
    for (char *c = name; *c; c++)
        if (*c < ' ' || *c > '~') *c = '?';
    const char *role = strcmp(name, "segment __TEXT") == 0        ? "task descriptors"
                       : strncmp(name, "segment __KERN", 14) == 0 ? "weights"
                                                                  : NULL;
    ag__report_number(report, name, (double)little_endian(command + 32, 8), "bytes", role);
}

ag_status ag__hwx_describe(const unsigned char *bytes, size_t size_bytes, const ag__report *report) {
    if (size_bytes < HEADER_BYTES || little_endian(bytes, 4) != HWX_MAGIC)
        return AG__FAIL(AG_ERR_FILE, "it does not start with the header of a .hwx file");
    size_t n_commands = little_endian(bytes + 16, 4), end = HEADER_BYTES + little_endian(bytes + 20, 4);
    if (end > size_bytes) return AG__FAIL(AG_ERR_FILE, "it ends inside its load commands");
    ag__report_text(report, "compiled for", chip_of_subtype(little_endian(bytes + 8, 4)), false);
    for (size_t i = 0, at = HEADER_BYTES; i < n_commands; i++) {
        size_t length     = end - at >= 8 ? little_endian(bytes + at + 4, 4) : 0;
        bool   is_segment = length && little_endian(bytes + at, 4) == SEGMENT_COMMAND;
        if (length < (is_segment ? SEGMENT_BYTES : 8) || length > end - at)
            return AG__FAIL(AG_ERR_FILE, "load command %zu, at byte %zu, has a wrong size", i + 1, at);
        if (is_segment) describe_segment(bytes + at, report);
        at += length;
    }
    return AG_OK;
}

/* ---- Folders ---- */

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static const char *role_of(const char *path) {
    static const char *const ROLES[][2] = {
        {".hwx", "the engine's binary"},
        {".e5", "a FlatBuffer that refers to the daemon's binary"},
        {".anehash", "the key of the daemon's binary"},
        {".milhash", "a hash of the program's text"},
        {".mil", "the program's text"},
        {"net.plist", "a copy of the program's text"},
        {".bin", "weights"},
    };
    for (size_t i = 0; i < AG__COUNT(ROLES); i++)
        if (ends_with(path, ROLES[i][0])) return ROLES[i][1];
    return NULL;
}

static ag_status describe_binary(const char *path, const ag__report *report) {
    ag__mapping file;
    AG__TRY(ag__file_map(path, &file));
    ag_status status = ag__hwx_describe(file.data, file.size_bytes, report);
    ag__file_unmap(&file);
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", path);
}

typedef struct walk {
    const ag__report *report;
    size_t            prefix_length, n_files;
} walk;

/* Links below the top are not followed. */
static ag_status describe(walk *self, const char *path, size_t depth) {
    struct stat info;
    if ((depth ? lstat : stat)(path, &info) != 0) return AG__FILE_ERROR(path, "read it", errno);
    if (++self->n_files > MAX_FILES || depth > MAX_DEPTH)
        return AG__FAIL(AG_ERR_FILE, "%s: a compiled bundle has at most %d files, in folders %d deep", path,
                        MAX_FILES, MAX_DEPTH);
    if (S_ISREG(info.st_mode)) {
        ag__report_number(self->report, depth ? path + self->prefix_length : path, (double)info.st_size,
                          "bytes", role_of(path));
        return ends_with(path, ".hwx") ? describe_binary(path, self->report) : AG_OK;
    }
    if (!S_ISDIR(info.st_mode)) return AG_OK;
    struct dirent **entries;
    int             count = scandir(path, &entries, NULL, alphasort);
    if (count < 0) return AG__FILE_ERROR(path, "list it", errno);
    ag_status status = AG_OK;
    for (int i = 0; i < count; i++) {
        if (status == AG_OK && entries[i]->d_name[0] != '.') {
            char *below = ag__format("%s/%s", path, entries[i]->d_name);
            status      = below ? describe(self, below, depth + 1) : AG__NO_MEMORY();
            free(below);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

ag_status ag__compiled_describe(const char *path, const ag__report *report) {
    return describe(&(walk){report, strlen(path) + 1, 0}, path, 0);
}
