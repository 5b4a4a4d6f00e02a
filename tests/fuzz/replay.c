/* Runs a fuzz target on each file of a folder, for builds that have no libFuzzer. */
#include "fuzz.h"

#include "base/file.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static bool replay(const char *folder, const char *name) {
    char   path[PATH_MAX], *data;
    size_t size_bytes;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    puts(path);
    fflush(stdout);
    if (ag__file_read(path, SIZE_MAX, &data, &size_bytes) != AG_OK) return false;
    LLVMFuzzerTestOneInput((const uint8_t *)data, size_bytes);
    free(data);
    return true;
}

int main(int argc, char **argv) {
    DIR   *folder  = argc == 2 ? opendir(argv[1]) : NULL;
    size_t n_seeds = 0, n_replayed = 0;
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.') continue;
        n_seeds++;
        n_replayed += replay(argv[1], entry->d_name);
    }
    if (folder) closedir(folder);
    printf("%zu of %zu seeds replayed\n", n_replayed, n_seeds);
    return n_seeds && n_replayed == n_seeds ? EXIT_SUCCESS : EXIT_FAILURE;
}
