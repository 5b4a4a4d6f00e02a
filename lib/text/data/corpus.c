#include "text/data/corpus.h"

#include "base/encoding.h"
#include "text/data/token_file.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

enum { CHUNK_BYTES = 1 << 16, MAX_FOLDER_DEPTH = 128, MAX_SKIPS_LISTED = 100 };

static ag_status stream_mapping(const char *path, const ag__mapping *file, ag__string *pending,
                                ag__text_fn take, void *user) {
    ag__text_decoder decoder = {.name = path};
    ag_status        status  = AG_OK;
    for (bool is_end = file->size_bytes == 0; !is_end && status == AG_OK;) {
        size_t fresh = pending->length, offset = decoder.offset, n_used, taken = 0;
        size_t size_bytes = ag__min(CHUNK_BYTES, file->size_bytes - offset);
        is_end            = offset + size_bytes == file->size_bytes;
        status = ag__text_decode(&decoder, file->data + offset, size_bytes, is_end, pending, &n_used);
        ag__mapping_release(file, offset, decoder.offset);
        if (status == AG_OK) status = take(user, ag__span_of_string(pending), fresh, is_end, &taken);
        pending->length -= taken;
        if (taken > 0) memmove(pending->data, pending->data + taken, pending->length);
    }
    ag__text_decoder_free(&decoder);
    return status;
}

ag_status ag__stream_text(const char *path, ag__text_fn take, void *user) {
    ag__mapping file;
    AG__TRY(ag__file_map(path, &file));
    ag__string pending = {0};
    ag_status  status  = stream_mapping(path, &file, &pending, take, user);
    free(pending.data);
    ag__file_unmap(&file);
    return status;
}

static ag_status take_all(void *user, ag__span text, size_t fresh, bool is_end, size_t *taken) {
    (void)user, (void)fresh, (void)is_end;
    *taken = text.length;
    return AG_OK;
}

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

/* A .json file that a user names is meant as rows; one that lies among source code is text. */
static ag_status classify(const char *path, bool is_named, ag__file_kind *kind) {
    ag__mapping file;
    AG__TRY(ag__file_map(path, &file));
    bool has_header = ag__has_token_header(&file);
    ag__file_unmap(&file);
    bool has_rows = has_extension(path, ".jsonl") || has_extension(path, ".ndjson") ||
                    (is_named && has_extension(path, ".json"));
    *kind = has_header || has_extension(path, ".bin") ? AG__TOKEN_FILE
            : has_rows                                ? AG__JSONL_FILE
                                                      : AG__TEXT_FILE;
    return AG_OK;
}

static ag_status add_file(ag__corpus *corpus, const char *path, ag__file_kind kind) {
    ag__corpus_file *file = AG__PUSH(&corpus->files);
    if (file) *file = (ag__corpus_file){ag__format("%s", path), kind};
    return file && file->path ? AG_OK : AG__NO_MEMORY();
}

typedef struct walk {
    ag__corpus    *corpus;
    const ag__log *log;
    struct stat    ancestors[MAX_FOLDER_DEPTH];
    size_t         depth;
} walk;

/* The thread's error message names the file and the reason. */
static void skip(walk *w) {
    if (w->corpus->n_skipped++ < MAX_SKIPS_LISTED) ag__notice(w->log, "skipped %s", ag_last_error());
}

static ag_status visit_file(walk *w, const char *path) {
    ag__file_kind kind;
    AG__TRY(classify(path, false, &kind));
    if (kind == AG__TEXT_FILE) AG__TRY(ag__stream_text(path, take_all, NULL));
    return add_file(w->corpus, path, kind);
}

static ag_status visit_folder(walk *w, const char *path);

static ag_status visit_entry(walk *w, const char *folder, const char *name) {
    char     *path = ag__format("%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", name);
    char     *mark = ag__format("%s/%s/.anegrad-run", folder, name);
    ag_status status;
    if (!path || !mark)
        status = AG__NO_MEMORY();
    else if (ag__is_file(mark))
        status = AG__FAIL(AG_ERR_FILE, "%s: the output of a training run", path);
    else
        status = ag__is_folder(path) ? visit_folder(w, path) : visit_file(w, path);
    if (status == AG_ERR_FILE) skip(w);
    free(path);
    free(mark);
    return status == AG_ERR_FILE ? AG_OK : status;
}

typedef AG__LIST(char *) name_list;

static int by_bytes(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* All but the hidden ones, sorted. */
static ag_status list_names(const char *path, name_list *names) {
    DIR *folder = opendir(path);
    if (!folder) return AG__FAIL(AG_ERR_FILE, "%s: cannot open: %s", path, strerror(errno));
    bool has_memory = true;
    for (const struct dirent *entry; has_memory && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.') continue;
        char **name = AG__PUSH(names);
        if (name) *name = ag__format("%s", entry->d_name);
        has_memory = name && *name;
    }
    closedir(folder);
    if (!has_memory) return AG__NO_MEMORY();
    if (names->count > 0) qsort(names->items, names->count, sizeof *names->items, by_bytes);
    return AG_OK;
}

static ag_status enter_folder(walk *w, const char *path) {
    if (w->depth == MAX_FOLDER_DEPTH)
        return AG__FAIL(AG_ERR_FILE, "%s: more than %d folders deep", path, MAX_FOLDER_DEPTH);
    struct stat *info = &w->ancestors[w->depth];
    if (stat(path, info) != 0) return AG__FAIL(AG_ERR_FILE, "%s: cannot open: %s", path, strerror(errno));
    for (size_t i = 0; i < w->depth; i++)
        if (w->ancestors[i].st_dev == info->st_dev && w->ancestors[i].st_ino == info->st_ino)
            return AG__FAIL(AG_ERR_FILE, "%s: a link to a folder that holds it", path);
    return AG_OK;
}

static ag_status visit_folder(walk *w, const char *path) {
    AG__TRY(enter_folder(w, path));
    name_list names  = {0};
    ag_status status = list_names(path, &names);
    w->depth++;
    for (size_t i = 0; i < names.count; i++) {
        if (status == AG_OK) status = visit_entry(w, path, names.items[i]);
        free(names.items[i]);
    }
    w->depth--;
    free(names.items);
    return status;
}

/* Beside text, a token file is most likely a copy of that text, and a .bin file anything at all. */
static void skip_token_files_among_text(walk *w, size_t first) {
    ag__corpus_file *files = w->corpus->files.items;
    size_t           count = w->corpus->files.count, n_kept = first;
    bool             has_text = false;
    for (size_t i = first; i < count; i++)
        has_text |= files[i].kind != AG__TOKEN_FILE;
    for (size_t i = first; i < count; i++) {
        if (!has_text || files[i].kind != AG__TOKEN_FILE) {
            files[n_kept++] = files[i];
            continue;
        }
        ag__set_error("%s: a binary file among text; name it to read it as tokens", files[i].path);
        skip(w);
        free(files[i].path);
    }
    w->corpus->files.count = n_kept;
}

static ag_status list_path(ag__corpus *corpus, const char *path, const ag__log *log) {
    if (!ag__is_folder(path)) {
        ag__file_kind kind;
        AG__TRY(classify(path, true, &kind));
        return add_file(corpus, path, kind);
    }
    walk   w     = {.corpus = corpus, .log = log};
    size_t first = corpus->files.count;
    AG__TRY(visit_folder(&w, path));
    skip_token_files_among_text(&w, first);
    if (corpus->files.count > first) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: the folder holds no text, JSONL or token files", path);
}

ag_status ag__corpus_list(ag__corpus *corpus, const char *const *paths, size_t n_paths, const ag__log *log) {
    if (n_paths == 0) return AG__FAIL(AG_ERR_INVALID, "no data was given");
    for (size_t i = 0; i < n_paths; i++)
        AG__TRY(list_path(corpus, paths[i], log));
    if (corpus->n_skipped > MAX_SKIPS_LISTED)
        ag__notice(log, "skipped %zu more files", corpus->n_skipped - MAX_SKIPS_LISTED);
    return AG_OK;
}

void ag__corpus_free(ag__corpus *corpus) {
    for (size_t i = 0; i < corpus->files.count; i++)
        free(corpus->files.items[i].path);
    free(corpus->files.items);
}
