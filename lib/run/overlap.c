#include "run/overlap.h"

#include <anegrad/run.h>

#include "base/file.h"
#include "base/folder_save.h"
#include "base/string.h"
#include "run/folder.h"
#include "text/data/token_file.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 128 }; /* as deep as a data set is read */

typedef struct identity {
    dev_t device;
    ino_t inode;
} identity;

/* Something on the disk that an output would change. */
typedef struct target {
    identity id;
    enum {
        REPLACED,      /* a file or folder that is overwritten or deleted */
        OUTPUT_FOLDER, /* the output itself, which gains files */
        GAINS_A_FILE   /* the folder of a new file */
    } kind;
} target;

typedef struct search {
    const char *output, *input;
    AG__LIST(target) targets;
    bool     is_run;
    identity ancestors[MAX_DEPTH];
    size_t   depth;
    bool     replaces_tokens, has_other_files; /* of the input folder that is being walked */
} search;

static bool identify(const char *path, identity *id, bool *is_folder) {
    struct stat info;
    if (stat(path, &info) != 0) return false;
    *id = (identity){info.st_dev, info.st_ino};
    if (is_folder) *is_folder = S_ISDIR(info.st_mode);
    return true;
}

static bool is_same(identity a, identity b) {
    return a.device == b.device && a.inode == b.inode;
}

bool ag__is_same_file(const char *a, const char *b) {
    identity first, second;
    return identify(a, &first, NULL) && identify(b, &second, NULL) && is_same(first, second);
}

static const char *last_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static ag__path parent_of(const char *path) {
    ag__path parent;
    snprintf(parent.text, sizeof parent.text, "%.*s.", (int)(last_name(path) - path), path);
    return parent;
}

bool ag__is_entry_of(const char *path, const char *folder) {
    ag__path parent      = parent_of(path);
    size_t   length      = strlen(folder);
    bool     is_spelt_so = strncmp(path, folder, length) == 0 && last_name(path) == path + length + 1;
    return is_spelt_so || ag__is_same_file(parent.text, folder); /* the folder may not be there yet */
}

static bool has_entry(const char *folder, const char *name) {
    ag__path path;
    return snprintf(path.text, sizeof path.text, "%s/%s", folder, name) < PATH_MAX && ag__is_file(path.text);
}

typedef ag_status entry_fn(search *s, const char *path);

/* Hidden entries are neither read nor replaced. A folder that cannot be listed has no entries. */
static ag_status for_each_entry(search *s, const char *folder, entry_fn *visit) {
    DIR      *listing = opendir(folder);
    ag_status status  = AG_OK;
    for (const struct dirent *entry; listing && status == AG_OK && (entry = readdir(listing));) {
        if (entry->d_name[0] == '.') continue;
        char *path = ag__format("%s%s%s", folder, *last_name(folder) ? "/" : "", entry->d_name);
        status     = path ? visit(s, path) : AG__NO_MEMORY();
        free(path);
    }
    if (listing) closedir(listing);
    return status;
}

/* ---- What the output would change ---- */

static ag_status add_target(search *s, const char *path, int kind) {
    identity id;
    if (!identify(path, &id, NULL)) return AG_OK;
    target *added = AG__PUSH(&s->targets);
    if (added) *added = (target){id, kind};
    return added ? AG_OK : AG__NO_MEMORY();
}

static ag_status add_replaced(search *s, const char *path) {
    return add_target(s, path, REPLACED);
}

static bool is_run_entry(const char *name) {
    static const char *const names[] = {AG__RUN_METRICS, AG__RUN_REPORT, AG__RUN_BEST, AG__RUN_STALE_BEST,
                                        AG__RUN_CHECKPOINTS};
    for (size_t i = 0; i < AG__COUNT(names); i++)
        if (strcmp(name, names[i]) == 0) return true;
    return false;
}

static ag_status add_if_written(search *s, const char *path) {
    const char *name = last_name(path);
    if (!ag__model_file_kind(name) && !(s->is_run && is_run_entry(name))) return AG_OK;
    AG__TRY(add_replaced(s, path));
    return for_each_entry(s, path, add_replaced);
}

static ag_status add_output(search *s) {
    if (!ag__is_folder(s->output)) return add_replaced(s, s->output);
    AG__TRY(add_target(s, s->output, OUTPUT_FOLDER));
    return for_each_entry(s, s->output, add_if_written);
}

/* ---- What the inputs reach ---- */

static ag_status stop_at_entry(search *s, const char *path) {
    (void)s, (void)path;
    return AG_ERR_INVALID;
}

static bool is_token_file(const char *path) {
    ag__mapping file;
    if (ag__file_map(path, &file) != AG_OK) return false;
    bool has_header = ag__has_token_header(&file);
    ag__file_unmap(&file);
    return has_header;
}

static ag_status refuse_replacing(const search *s, const char *path) {
    return AG__FAIL(AG_ERR_INVALID, "writing %s would replace the input %s: choose another place", s->output,
                    path);
}

static ag_status judge(search *s, const char *path, const target *hit) {
    if (hit->kind == GAINS_A_FILE)
        return AG__FAIL(AG_ERR_INVALID, "%s would become part of the data in %s: choose another place",
                        s->output, s->input);
    if (hit->kind == OUTPUT_FOLDER && s->depth == 0)
        return AG__FAIL(AG_ERR_INVALID, "the output folder %s is also the input %s: choose another",
                        s->output, path);
    if (hit->kind == OUTPUT_FOLDER)
        return for_each_entry(s, path, stop_at_entry) == AG_OK
                   ? AG_OK
                   : AG__FAIL(AG_ERR_INVALID,
                              "the output folder %s holds files of the input %s: choose a new folder",
                              s->output, s->input);
    if (s->depth == 0 || s->is_run || !is_token_file(path)) return refuse_replacing(s, path);
    s->replaces_tokens = true;
    return AG_OK;
}

static ag_status visit_input(search *s, const char *path) {
    identity id;
    bool     is_folder;
    if (!identify(path, &id, &is_folder)) return AG_OK;
    if (is_folder && s->depth > 0 && has_entry(path, AG__RUN_LOCK)) return AG_OK; /* never read as data */
    for (size_t i = 0; i < s->targets.count; i++)
        if (is_same(id, s->targets.items[i].id)) return judge(s, path, &s->targets.items[i]);
    if (!is_folder) {
        if (s->depth > 0 && !s->has_other_files) s->has_other_files = !is_token_file(path);
        return AG_OK;
    }
    for (size_t i = 0; i < s->depth; i++)
        if (is_same(id, s->ancestors[i])) return AG_OK;
    if (s->depth == MAX_DEPTH) return AG_OK;
    s->ancestors[s->depth++] = id;
    ag_status status         = for_each_entry(s, path, visit_input);
    s->depth--;
    return status;
}

/* A token file that lies among text is not read, so a folder's text may be encoded into it again. */
static ag_status visit_inputs(search *s, ag__inputs inputs) {
    for (size_t i = 0; i < inputs.count && s->targets.count; i++) {
        s->input           = inputs.paths[i];
        s->replaces_tokens = s->has_other_files = false;
        if (s->input) AG__TRY(visit_input(s, s->input));
        if (s->replaces_tokens && !s->has_other_files) return refuse_replacing(s, s->input);
    }
    return AG_OK;
}

/* A file is written beside its place and then renamed, which would replace a pipe or a device. */
static ag_status check_place(const char *output) {
    struct stat info;
    if (stat(output, &info) == 0 && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode))
        return AG__FAIL(AG_ERR_INVALID, "%s is a pipe or a device: name a file or a folder to write", output);
    const char *name    = last_name(output);
    bool        is_best = strcmp(name, AG__RUN_BEST) == 0 || strcmp(name, AG__RUN_STALE_BEST) == 0;
    if (is_best && has_entry(parent_of(output).text, AG__RUN_METRICS) &&
        has_entry(parent_of(output).text, AG__RUN_LOCK))
        return AG__FAIL(AG_ERR_INVALID,
                        "%s is where a training run keeps its best model: choose another place", output);
    return AG_OK;
}

static ag_status check(const char *output, bool is_run, const char *gaining_folder, ag__inputs inputs) {
    AG__TRY(check_place(output));
    search    s      = {.output = output, .is_run = is_run};
    ag_status status = add_output(&s);
    if (status == AG_OK && gaining_folder && !s.targets.count)
        status = add_target(&s, gaining_folder, GAINS_A_FILE);
    if (status == AG_OK) status = visit_inputs(&s, inputs);
    free(s.targets.items);
    return status;
}

ag_status ag__check_run_outputs(const char *folder, const char *trace, ag__inputs inputs) {
    AG__TRY(check(folder, true, NULL, inputs));
    if (!trace) return AG_OK;
    const char *name      = last_name(trace);
    bool        is_in_run = ag__is_entry_of(trace, folder);
    ag__path    best;
    snprintf(best.text, sizeof best.text, "%s/" AG__RUN_BEST, folder);
    if (strcmp(trace, folder) == 0 || ag__is_entry_of(trace, best.text) ||
        (is_in_run && (ag__model_file_kind(name) || is_run_entry(name) || strcmp(name, AG__RUN_LOCK) == 0)))
        return AG__FAIL(AG_ERR_INVALID, "--trace %s would replace one of the run's own files", trace);
    bool joins_data = inputs.is_data && !is_in_run && *name != '.';
    return check(trace, true, joins_data ? parent_of(trace).text : NULL, inputs);
}

ag_status ag_output_check(const char *output, const char *const *inputs, size_t n_inputs) {
    if (!output || (n_inputs && !inputs))
        return AG__FAIL(AG_ERR_INVALID, "ag_output_check: the output or the inputs are NULL");
    AG__TRY(check(output, false, NULL, (ag__inputs){inputs, n_inputs, false}));
    if (!has_entry(output, AG__RUN_LOCK) || !has_entry(output, AG__RUN_METRICS)) return AG_OK;
    return AG__FAIL(AG_ERR_INVALID,
                    "%s holds a training run, which saves its own model there: choose another folder",
                    output);
}
