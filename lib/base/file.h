/* Reading whole files, and writing them so that a crash leaves the old contents or the new.
 * Every message names the file. */
#ifndef AG_BASE_FILE_H
#define AG_BASE_FILE_H

#include "base/error.h"
#include "base/memory.h"

#include <stdbool.h>
#include <string.h>

/* "<path>: cannot <doing>: <what the errno `number` means>" */
#define AG__FILE_ERROR(path, doing, number) \
    AG__FAIL(AG_ERR_FILE, "%s: cannot %s: %s", path, doing, strerror(number))

bool ag__is_file(const char *path);
bool ag__is_folder(const char *path);

/* Reads a file or pipe of at most limit_bytes. *data is NUL-terminated and freed with free(). */
ag_status ag__file_read(const char *path, size_t limit_bytes, char **data, size_t *size_bytes);

/* A read-only mapping. Zeroed is empty. */
typedef struct ag__mapping {
    const unsigned char *data;
    size_t               size_bytes;
} ag__mapping;

ag_status ag__file_map(const char *path, ag__mapping *mapping);
void      ag__file_unmap(ag__mapping *mapping);
/* Fails if the file has been written to since it was mapped, so that what was read from it cannot be
 * trusted. Deleting it, or renaming another over it, does no harm. It costs one stat. */
ag_status ag__mapping_check(const ag__mapping *mapping);
/* Lets the pages under a part of a mapping leave memory. They are read again if they are touched. */
void ag__mapped_pages_release(const void *data, size_t size_bytes);

typedef AG__LIST(char *) ag__names;

/* All of a folder's entries but the hidden ones, sorted. The caller frees each name and the list, even on
 * failure. */
ag_status ag__folder_list(const char *path, ag__names *names);
/* Makes a folder and its missing parents. */
ag_status ag__folder_make(const char *path);

/* Flushes a file or folder to the disk itself. Returns as fsync does. */
int ag__sync_descriptor(int descriptor);

#define AG__SAVING_FOLDER ".anegrad-saving" /* see base/folder_save.h */

/* Writes to "<path>.partial". The first error is kept for ag__writer_commit. */
typedef struct ag__writer {
    char *path, *partial_path;
    int   descriptor;
    int   error_number;
} ag__writer;

ag_status ag__writer_open(ag__writer *writer, const char *path);
void      ag__writer_write(ag__writer *writer, const void *bytes, size_t size_bytes); /* unbuffered */
/* Syncs the file and renames it into place. Either this or ag__writer_discard ends an open writer. */
ag_status ag__writer_commit(ag__writer *writer);
void      ag__writer_discard(ag__writer *writer);

/* Open, write and commit. */
ag_status ag__file_write(const char *path, const void *bytes, size_t size_bytes);

#endif
