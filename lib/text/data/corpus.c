#include "text/data/corpus.h"

#include "base/file.h"
#include "text/data/version_1.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_FOLDER_DEPTH = 128, MAX_SKIPS_LISTED = 100, MAX_FILES_NAMED = 3 };

/* `message` names the file and the reason. */
static void log_skip(const ag__file_group *group, const char *message) {
    if (group->corpus->n_skipped++ < MAX_SKIPS_LISTED) ag__notice(group->log, "skipped %s", message);
}

/* A skipped file leaves a zeroed entry, which ag__corpus_list removes at its end. */
void ag__group_skip(const ag__file_group *group, ag__data_file *file, const char *reason) {
    if (reason) ag__set_error("%s: %s", file->path, reason);
    log_skip(group, reason ? ag_last_error() : file->problem ? file->problem : file->no_layout);
    ag__data_file_free(file);
    *file = (ag__data_file){0};
}

ag__data_file *ag__group_next(const ag__file_group *group, const ag__data_file *file) {
    ag__data_file *files = group->corpus->files.items;
    for (size_t i = file ? (size_t)(file - files) + 1 : group->first; i < group->corpus->files.count; i++)
        if (files[i].path && (group->folder || files[i].folder_length == 0)) return &files[i];
    return NULL;
}

static ag_status add_file(ag__corpus *corpus, const char *path, ag__data_file model,
                          ag__read_context *context) {
    ag__data_file *file = AG__PUSH(&corpus->files);
    if (!file) return AG__NO_MEMORY();
    *file      = model;
    file->path = ag__format("%s", path);
    return file->path ? ag__data_file_identify(file, context) : AG__NO_MEMORY();
}

typedef struct walk {
    ag__file_group    group;
    ag__read_context *context;
    struct stat       ancestors[MAX_FOLDER_DEPTH];
    size_t            depth;
} walk;

static ag_status visit_file(walk *w, const char *path) {
    return add_file(w->group.corpus, path, (ag__data_file){.folder_length = strlen(w->group.folder)},
                    w->context);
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
    if (status == AG_ERR_FILE) log_skip(&w->group, ag_last_error());
    free(path);
    free(mark);
    return status == AG_ERR_FILE ? AG_OK : status;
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
    ag__names names  = {0};
    ag_status status = ag__folder_list(path, &names);
    w->depth++;
    for (size_t i = 0; i < names.count; i++) {
        if (status == AG_OK) status = visit_entry(w, path, names.items[i]);
        free(names.items[i]);
    }
    w->depth--;
    free(names.items);
    return status;
}

static ag_status list_folder(ag__file_group group, const ag__split_choice *choice,
                             ag__read_context *context) {
    walk w = {.group = group, .context = context};
    AG__TRY(visit_folder(&w, group.folder));
    AG__TRY(context->is_version_1 ? ag__version_1_select(&group) : ag__group_select(&group, choice));
    if (ag__group_next(&group, NULL)) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: the folder holds no text, rows or token files", group.folder);
}

static bool has_standard_input(const ag__corpus *corpus) {
    for (size_t i = 0; i < corpus->files.count; i++)
        if (corpus->files.items[i].path && strcmp(corpus->files.items[i].path, "-") == 0) return true;
    return false;
}

static ag_status check_problems(const ag__file_group *named) {
    EACH_FILE (file, named)
        if (file->problem && file->use != AG__UNUSED) return AG__FAIL(AG_ERR_FILE, "%s", file->problem);
    return AG_OK;
}

static void remove_skipped(ag__corpus *corpus) {
    size_t n_kept = 0;
    for (size_t i = 0; i < corpus->files.count; i++)
        if (corpus->files.items[i].path) corpus->files.items[n_kept++] = corpus->files.items[i];
    corpus->files.count = n_kept;
}

ag_status ag__corpus_list(ag__corpus *corpus, const char *const *paths, size_t n_paths,
                          const ag__split_choice *choice, ag__read_context *context) {
    if (n_paths == 0) return AG__FAIL(AG_ERR_INVALID, "no data was given");
    const ag__file_group named    = {corpus, corpus->files.count, .log = &context->caller.log};
    size_t               n_listed = ag__max(corpus->n_skipped, MAX_SKIPS_LISTED);
    for (size_t i = 0; i < n_paths; i++) {
        bool is_input = strcmp(paths[i], "-") == 0;
        if (is_input && has_standard_input(corpus))
            return AG__FAIL(AG_ERR_INVALID, "standard input can be read only once");
        if (!is_input && ag__is_folder(paths[i]))
            AG__TRY(list_folder((ag__file_group){corpus, corpus->files.count, paths[i], named.log}, choice,
                                context));
        else
            AG__TRY(add_file(corpus, paths[i], (ag__data_file){0}, context));
    }
    if (!context->is_version_1) AG__TRY(ag__group_select(&named, choice));
    AG__TRY(check_problems(&named));
    if (corpus->n_skipped > n_listed)
        ag__notice(named.log, "skipped %zu more files", corpus->n_skipped - n_listed);
    remove_skipped(corpus);
    return AG_OK;
}

ag_status ag__corpus_add_memory(ag__corpus *corpus, const char *name, ag__span memory,
                                ag__read_context *context) {
    const ag__file_group named = {corpus, corpus->files.count, .log = &context->caller.log};
    AG__TRY(add_file(corpus, name, (ag__data_file){.memory = memory}, context));
    AG__TRY(ag__group_select(&named, &(ag__split_choice){0}));
    return check_problems(&named);
}

size_t ag__corpus_describe(const ag__corpus *corpus, unsigned use, ag__string *words) {
    size_t count = 0;
    for (size_t i = 0; i < corpus->files.count; i++)
        if (corpus->files.items[i].use == use && count++ < MAX_FILES_NAMED)
            ag__string_printf(words, "%s%s", count > 1 ? ", " : "",
                              ag__data_file_name(&corpus->files.items[i]));
    if (count > MAX_FILES_NAMED)
        ag__string_printf(words, " and %zu more file%s", AG__COUNTED(count - MAX_FILES_NAMED));
    return count;
}

void ag__corpus_free(ag__corpus *corpus) {
    for (size_t i = 0; i < corpus->files.count; i++)
        ag__data_file_free(&corpus->files.items[i]);
    free(corpus->files.items);
}
