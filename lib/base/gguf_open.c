#include "base/gguf_open.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <strings.h>

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define SPLIT_END "-00001-of-00001.gguf"

enum { MOST_PARTS = 256, MOST_LISTED = 8 };

static bool ends_with(const char *name, const char *end) {
    return strlen(name) >= strlen(end) && strcasecmp(name + strlen(name) - strlen(end), end) == 0;
}

/* llama-gguf-split calls the parts NAME-00001-of-00003.gguf and so on. This is the length of NAME. */
static size_t split_stem_length(const char *path) {
    bool is_split = fnmatch("*-" FIVE_DIGITS "-of-" FIVE_DIGITS ".gguf", path, 0) == 0;
    return is_split ? strlen(path) - strlen(SPLIT_END) : SIZE_MAX;
}

/* ---- Folders ---- */

/* Published folders also hold image encoders and importance matrices in this format. */
static bool starts_a_model(const char *name) {
    size_t stem = split_stem_length(name);
    return ends_with(name, ".gguf") && !strstr(name, "mmproj") &&
           strncmp(name, "imatrix", strlen("imatrix")) != 0 && !ends_with(name, "imatrix.gguf") &&
           (stem == SIZE_MAX || strncmp(name + stem, SPLIT_END, strlen("-00001")) == 0);
}

static ag_status choose_in_folder(const char *folder, const ag__names *entries, char **found) {
    size_t count = 0;
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        if (ends_with(name, ".safetensors") || ends_with(name, ".safetensors.index.json")) return AG_OK;
        count += starts_a_model(name);
    }
    if (count > 1) ag__set_error("%s holds %zu GGUF models, so name one of them:", folder, count);
    for (size_t i = 0, n_seen = 0; i < entries->count && n_seen < MOST_LISTED; i++) {
        if (!starts_a_model(entries->items[i])) continue;
        if (count == 1)
            return (*found = ag__format("%s/%s", folder, entries->items[i])) ? AG_OK : AG__NO_MEMORY();
        n_seen++;
        ag__set_error("%s %s%s", ag_last_error(), entries->items[i],
                      n_seen == count         ? ""
                      : n_seen == MOST_LISTED ? ", ..."
                                              : ",");
    }
    return count ? AG_ERR_FILE : AG_OK;
}

/* A folder that cannot be listed may still have readable files of the usual names. */
static ag_status find_in_folder(const char *folder, char **found) {
    ag__names entries = {0};
    ag_status status  = ag__folder_list(folder, &entries);
    if (status == AG_OK)
        status = choose_in_folder(folder, &entries, found);
    else if (status == AG_ERR_FILE)
        status = AG_OK;
    for (size_t i = 0; i < entries.count; i++)
        free(entries.items[i]);
    free(entries.items);
    return status;
}

/* Ollama keeps its files under their checksums, with no extension. */
static bool is_gguf(const char *path) {
    ag__mapping mapping;
    if (ends_with(path, ".gguf")) return true;
    if (!ag__is_file(path) || ag__file_map(path, &mapping) != AG_OK) return false;
    bool has_magic = ag__gguf_has_magic(mapping.data, mapping.size_bytes);
    ag__file_unmap(&mapping);
    return has_magic;
}

/* ---- Parts ---- */

static ag_status keep_mapping(ag__gguf *file, ag__mapping *mapping) {
    ag__mapping *slot = AG__PUSH(&file->mappings);
    if (!slot) return AG__NO_MEMORY();
    *slot    = *mapping;
    *mapping = (ag__mapping){0};
    return AG_OK;
}

/* The first part has the metadata. Each of the others adds its tensors. */
static ag_status open_part(const char *path, size_t index, size_t n_parts, ag__gguf *file) {
    ag__mapping mapping;
    ag__gguf    later = {0}, *part = index ? &later : file;
    double      number = 0, count = 1;
    AG__TRY(ag__file_map(path, &mapping));
    ag_status status = ag__gguf_parse(path, mapping.data, mapping.size_bytes, part);
    if (status == AG_OK) {
        status = ag__gguf_number(part, "split", "no", &number);
        if (status == AG_OK) status = ag__gguf_number(part, "split", "count", &count);
        if (status == AG_OK && (number != (double)index || (count > 1 ? count : 1) != (double)n_parts))
            status = AG__FAIL(AG_ERR_FILE,
                              "it is part %.0f of %.0f, but its name does not say so. The parts of a split "
                              "file must keep their names, such as model-00001-of-00003.gguf",
                              number + 1, count);
        if (status == AG_OK && index) status = ag__gguf_join(file, part);
        if (status != AG_OK) ag__prefix_error("%s", path);
    }
    if (status == AG_OK) status = keep_mapping(file, &mapping);
    ag__gguf_close(&later);
    ag__file_unmap(&mapping);
    return status;
}

static ag_status open_parts(const char *path, ag__gguf *file) {
    size_t stem = split_stem_length(path);
    if (stem == SIZE_MAX) return open_part(path, 0, 1, file);
    size_t n_parts = strtoul(path + stem + strlen("-00001-of-"), NULL, 10);
    if (n_parts < 1 || n_parts > MOST_PARTS)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "%s: a split file must have from 1 to %d parts", path,
                        MOST_PARTS);
    for (size_t i = 0; i < n_parts; i++) {
        char     *part   = ag__format("%.*s-%05zu-of-%05zu.gguf", (int)stem, path, i + 1, n_parts);
        ag_status status = part ? open_part(part, i, n_parts, file) : AG__NO_MEMORY();
        free(part);
        AG__TRY(status);
    }
    return AG_OK;
}

ag_status ag__gguf_open(const char *path, ag__gguf *file) {
    char *found = NULL;
    *file       = (ag__gguf){0};
    if (ag__is_folder(path)) {
        AG__TRY(find_in_folder(path, &found));
        if (!found) return AG_OK;
    } else if (!is_gguf(path)) {
        return AG_OK;
    }
    ag_status status = open_parts(found ? found : path, file);
    if (status != AG_OK) ag__gguf_close(file);
    free(found);
    return status;
}
