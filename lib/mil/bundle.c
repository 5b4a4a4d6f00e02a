/* A program's text and blob files, taken together. */
#include "mil/emit.h"

#include "mil/rewrite.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

ag_status ag__mil_emit_kernel(const ag__func *kernel, unsigned rewrites, ag__mil_bundle *out) {
    ag__func *expanded;
    *out = (ag__mil_bundle){0};
    AG__TRY(ag__expand_and_rewrite(kernel, rewrites, &expanded, NULL));
    ag__mil_emit_options options = {.affine_scales = rewrites & AG__INT8_BY_AFFINE};
    ag_status            status  = ag__mil_emit((const ag__func *[]){expanded}, 1, &options, out);
    ag__func_destroy(expanded);
    return status;
}

void ag__mil_bundle_free(ag__mil_bundle *bundle) {
    free(bundle->text);
    ag__mil_files_free(&bundle->files);
    *bundle = (ag__mil_bundle){0};
}

/* These files can be made again, so they are not synced: on a Mac that would flush the whole drive's cache.
 */
static ag_status write_unsynced(const char *path, const void *bytes, size_t size_bytes) {
    FILE *file = fopen(path, "wb");
    if (!file) return AG__FILE_ERROR(path, "create it", errno);
    bool is_whole = fwrite(bytes, 1, size_bytes, file) == size_bytes;
    if (fclose(file) == 0 && is_whole) return AG_OK;
    ag_status status = AG__FILE_ERROR(path, "write it", errno);
    remove(path);
    return status;
}

static ag_status write_under(const char *folder, const char *name, const void *bytes, size_t size_bytes) {
    char *path = ag__format("%s/%s", folder, name);
    if (!path) return AG__NO_MEMORY();
    char *slash      = strrchr(path, '/');
    *slash           = '\0';
    ag_status status = ag__folder_make(path);
    *slash           = '/';
    if (status == AG_OK) status = write_unsynced(path, bytes, size_bytes);
    free(path);
    return status;
}

ag_status ag__mil_bundle_write(const ag__mil_bundle *bundle, const char *folder) {
    for (size_t i = 0; i < bundle->files.list.count; i++) {
        const ag__mil_file *file = &bundle->files.list.items[i];
        AG__TRY(write_under(folder, file->path, file->contents.data, file->contents.length));
    }
    return write_under(folder, "model.mil", bundle->text, bundle->length);
}
