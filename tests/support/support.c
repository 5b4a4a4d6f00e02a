#include "support/support.h"

#include "base/file.h"
#include "base/memory.h"

#include <ftw.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static ag__arena paths;
static char     *scratch_folder;
static pid_t     scratch_owner;

void fail_at(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprint_error(format, arguments);
    va_end(arguments);
    print_error("\n");
    _fail(file, line);
    abort();
}

void check_failure(const char *file, int line, ag_status actual, ag_status expected,
                   const char *const *words) {
    if (actual != expected)
        fail_at(file, line, "status %d, expected %d (last error: %s)", actual, expected, ag_last_error());
    for (; *words; words++)
        if (!strstr(ag_last_error(), *words))
            fail_at(file, line, "\"%s\" is not in the message: %s", *words, ag_last_error());
}

double relative_error(const float *actual, const float *expected, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        double difference = (double)actual[i] - expected[i];
        error += difference * difference;
        size += (double)expected[i] * expected[i];
    }
    if (!isfinite(error)) return INFINITY;
    return error == 0 ? 0 : sqrt(error / size);
}

static char *join(const char *folder, const char *name) {
    size_t size_bytes = strlen(folder) + strlen(name) + 2;
    char  *path       = ag__arena_alloc(&paths, size_bytes, 1);
    REQUIRE(path);
    snprintf(path, size_bytes, "%s/%s", folder, name);
    return path;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch(void) {
    if (getpid() == scratch_owner) nftw(scratch_folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *name) {
    if (!scratch_folder) {
        const char *temporary = getenv("TMPDIR");
        scratch_folder        = mkdtemp(join(temporary ? temporary : "/tmp", "anegrad-test-XXXXXX"));
        REQUIRE(scratch_folder);
        scratch_owner = getpid();
        atexit(remove_scratch);
    }
    return join(scratch_folder, name);
}

const char *scratch_file(const char *name, const void *bytes, size_t size_bytes) {
    char *path = (char *)scratch_path(name), *slash = strrchr(path, '/');
    *slash = '\0';
    assert_ok(ag__folder_make(path));
    *slash     = '/';
    FILE *file = fopen(path, "wb");
    REQUIRE(file);
    size_t written = fwrite(bytes, 1, size_bytes, file);
    REQUIRE(fclose(file) == 0 && written == size_bytes);
    return path;
}

const char *scratch_text(const char *name, const char *text) {
    return scratch_file(name, text, strlen(text));
}

const char *reference_path(const char *name) {
    const char *folder = getenv("ANEGRAD_REFERENCE_DATA");
    const char *path   = join(folder ? folder : TEST_SOURCE_DIR "/../shared", name);
    return access(path, R_OK) == 0 ? path : NULL;
}

void use_decimal_comma(void) {
    if (!setlocale(LC_NUMERIC, "de_DE.UTF-8")) skip();
    assert_string_equal(localeconv()->decimal_point, ",");
}
