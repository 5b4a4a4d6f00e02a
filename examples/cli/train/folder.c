/* The --out folder: its name, its lock, and the rule that nothing in it is overwritten unasked. */
#include "run.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define RUNS "runs"
#define LOCK ".anegrad-run" /* which also keeps the folder out of a data set that contains it */

train_path train_file(const train_run *run, const char *name) {
    train_path path;
    snprintf(path.text, sizeof path.text, "%s/%.100s", run->out, name);
    return path;
}

train_path train_checkpoint_path(const train_run *run, size_t step) {
    train_path path;
    snprintf(path.text, sizeof path.text, "%s/checkpoints/step-%09zu.safetensors", run->out, step);
    return path;
}

/* Whether `name` is the prefix, a number of up to nine digits, and the suffix. */
static bool is_numbered(const char *name, const char *prefix, const char *suffix, size_t *number) {
    if (strncmp(name, prefix, strlen(prefix)) != 0) return false;
    const char *digits   = name + strlen(prefix);
    size_t      n_digits = strspn(digits, "0123456789");
    *number              = strtoul(digits, NULL, 10);
    return n_digits >= 1 && n_digits <= 9 && strcmp(digits + n_digits, suffix) == 0;
}

static int compare_sizes(const void *a, const void *b) {
    return (*(const size_t *)a > *(const size_t *)b) - (*(const size_t *)a < *(const size_t *)b);
}

/* The numbers in a folder's names, in order. A missing folder has none. */
static int list_numbered(const char *folder, const char *prefix, const char *suffix, train_saves *found) {
    *found = (train_saves){0};
    struct dirent **entries;
    int             n_entries = scandir(folder, &entries, NULL, NULL);
    if (n_entries < 0 && (errno == ENOENT || errno == ENOTDIR)) return CLI_DONE;
    if (n_entries < 0) return cli_fail("%s: cannot read: %s", folder, strerror(errno));
    found->steps = calloc((size_t)n_entries + 1, sizeof *found->steps);
    for (int i = 0; i < n_entries; i++) {
        if (found->steps)
            found->count += is_numbered(entries[i]->d_name, prefix, suffix, &found->steps[found->count]);
        free(entries[i]);
    }
    free(entries);
    if (!found->steps) return cli_fail("out of memory");
    qsort(found->steps, found->count, sizeof *found->steps, compare_sizes);
    return CLI_DONE;
}

int train_list_checkpoints(const train_run *run, train_saves *saves) {
    return list_numbered(train_file(run, "checkpoints").text, "step-", ".safetensors", saves);
}

/* A process that is killed while it saves leaves one of these. */
static void delete_partial_checkpoints(const train_run *run) {
    train_saves partial;
    list_numbered(train_file(run, "checkpoints").text, "step-", ".safetensors.partial", &partial);
    for (size_t i = 0; i < partial.count; i++) {
        char path[PATH_MAX + 16];
        snprintf(path, sizeof path, "%s.partial", train_checkpoint_path(run, partial.steps[i]).text);
        unlink(path);
    }
    free(partial.steps);
}

/* -1 if there is no such file. */
static off_t file_size(const train_run *run, const char *name) {
    struct stat info;
    return stat(train_file(run, name).text, &info) == 0 ? info.st_size : -1;
}

static bool holds_model(const train_run *run) {
    return file_size(run, "model.safetensors") >= 0 || file_size(run, "model.safetensors.index.json") >= 0 ||
           file_size(run, "adapter_model.safetensors") >= 0 || file_size(run, "pytorch_model.bin") >= 0;
}

/* Whether a step is on record: it tells a run from what `--steps 0` or a failed start leaves. */
static bool logs_steps(const train_run *run) {
    char  line[256] = "";
    FILE *file      = fopen(train_file(run, "metrics.jsonl").text, "r");
    if (!file) return false;
    bool has_step = fgets(line, sizeof line, file) && !strstr(line, "\"step\": 0,");
    fclose(file);
    return has_step;
}

static int check_contents(const train_run *run) {
    train_saves saves;
    if (train_list_checkpoints(run, &saves) != CLI_DONE) return CLI_FAILED;
    free(saves.steps);
    bool is_untrained = file_size(run, "metrics.jsonl") >= 0 && !logs_steps(run);
    if (holds_model(run) && !saves.count && !(run->options.resume && is_untrained))
        return cli_fail("%s already holds a model, and no checkpoint to --resume from: choose another --out",
                        run->out);
    if (!run->options.resume && (saves.count || logs_steps(run)))
        return cli_fail("%s already holds a run: add --resume to continue it, or choose another --out",
                        run->out);
    return CLI_DONE;
}

/* The kernel drops the lock when the process ends, however it ends, so none is ever stale. */
static int lock_folder(train_run *run) {
    run->lock = open(train_file(run, LOCK).text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (run->lock < 0) return cli_fail("%s: cannot write: %s", run->out, strerror(errno));
    if (flock(run->lock, LOCK_EX | LOCK_NB) == 0) return CLI_DONE;
    if (errno == EWOULDBLOCK) return cli_fail("%s is locked: another process is training there", run->out);
    train_say(run, "%s cannot be locked (%s), so start no second run there", run->out, strerror(errno));
    return CLI_DONE;
}

/* A folder that was never ours is checked first, so that a refusal leaves nothing in it. */
static int claim(train_run *run) {
    if (file_size(run, LOCK) < 0 && check_contents(run) != CLI_DONE) return CLI_FAILED;
    if (lock_folder(run) != CLI_DONE || check_contents(run) != CLI_DONE) return CLI_FAILED;
    delete_partial_checkpoints(run);
    return CLI_DONE;
}

/* The next of runs/001, runs/002 and so on, or with --resume the last. */
static int name_default_folder(train_run *run) {
    train_saves runs;
    if (list_numbered(RUNS, "", "", &runs) != CLI_DONE) return CLI_FAILED;
    size_t number = runs.count ? runs.steps[runs.count - 1] + !run->options.resume : 1;
    free(runs.steps);
    snprintf(run->out, sizeof run->out, RUNS "/%03zu", number);
    return CLI_DONE;
}

int train_find_folder(train_run *run) {
    const char *out = run->options.out;
    if (!out && name_default_folder(run) != CLI_DONE) return CLI_FAILED;
    if (out && (size_t)snprintf(run->out, sizeof run->out, "%s", out) >= sizeof run->out)
        return cli_usage_error(run->call, "--out is longer than %zu bytes", sizeof run->out - 1);
    for (size_t end = strlen(run->out); end > 1 && run->out[end - 1] == '/'; end--)
        run->out[end - 1] = '\0';

    struct stat info;
    if (run->options.dry_run || stat(run->out, &info) != 0) return CLI_DONE;
    return S_ISDIR(info.st_mode) ? claim(run) : cli_fail("%s: is a file, but --out names a folder", run->out);
}

static int make_with_parents(train_path path) {
    for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat info;
        if (stat(path.text, &info) != 0 && mkdir(path.text, 0777) != 0 && errno != EEXIST)
            return cli_fail("%s: cannot make the folder: %s", path.text, strerror(errno));
        *slash = '/';
    }
    return CLI_DONE;
}

/* Runs that start together get a folder each, since only one mkdir of a name succeeds. */
static int make_default_folder(train_run *run) {
    mkdir(RUNS, 0777);
    while (name_default_folder(run) == CLI_DONE) {
        if (mkdir(run->out, 0777) == 0) return CLI_DONE;
        if (errno != EEXIST) return cli_fail("%s: cannot make the folder: %s", run->out, strerror(errno));
    }
    return CLI_FAILED;
}

int train_make_folder(train_run *run) {
    if (run->lock < 0) {
        bool is_named = run->options.out || run->options.resume;
        int  status   = is_named ? make_with_parents(train_file(run, "")) : make_default_folder(run);
        if (status != CLI_DONE || claim(run) != CLI_DONE) return CLI_FAILED;
    }
    return make_with_parents(train_file(run, "checkpoints/"));
}
