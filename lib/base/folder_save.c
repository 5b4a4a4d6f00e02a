#include "base/folder_save.h"

#include "base/file.h"
#include "base/string.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Renaming the first of these subfolders to the second is the moment at which a save counts. In them, an
 * empty file NAME.stale asks for the folder's NAME to be set aside. */
#define UNFINISHED AG__SAVING_FOLDER
#define FINISHED ".anegrad-saved"
#define STALE ".stale"

/* A folder is a model only while it has one of these, so they go first and come back last. */
static const char *const configs[] = {"config.json", "adapter_config.json"};

static const struct {
    const char *pattern;
    unsigned    kind;
} model_files[] = {
    {"config.json", AG__WEIGHT_FILES},
    {"model*.safetensors", AG__WEIGHT_FILES},
    {"model.safetensors.index.json", AG__WEIGHT_FILES},
    {"pytorch_model*.bin", AG__WEIGHT_FILES},
    {"pytorch_model.bin.index.json", AG__WEIGHT_FILES},
    {"adapter_config.json", AG__WEIGHT_FILES},
    {"adapter_model.safetensors", AG__WEIGHT_FILES},
    {"adapter_model.bin", AG__WEIGHT_FILES},
    {"adapters.safetensors", AG__WEIGHT_FILES},
    {"tokenizer.json", AG__TOKENIZER_FILES},
    {"tokenizer.model", AG__TOKENIZER_FILES},
    {"tokenizer_config.json", AG__TOKENIZER_FILES},
    {"special_tokens_map.json", AG__TOKENIZER_FILES},
    {"added_tokens.json", AG__TOKENIZER_FILES},
    {"vocab.json", AG__TOKENIZER_FILES},
    {"vocab.txt", AG__TOKENIZER_FILES},
    {"merges.txt", AG__TOKENIZER_FILES},
    {"chat_template.jinja", AG__TOKENIZER_FILES},
    {"chat_template.json", AG__TOKENIZER_FILES},
    {"additional_chat_templates", AG__TOKENIZER_FILES},
    {"generation_config.json", AG__SETTINGS_FILES},
};

unsigned ag__model_file_kind(const char *name) {
    for (size_t i = 0; i < AG__COUNT(model_files); i++)
        if (fnmatch(model_files[i].pattern, name, 0) == 0) return model_files[i].kind;
    return 0;
}

static bool is_config(const char *name) {
    return strcmp(name, configs[0]) == 0 || strcmp(name, configs[1]) == 0;
}

/* ---- Folders by descriptor, so that a save never strays into a new folder of the same name ---- */

static int open_folder(int parent, const char *name) {
    return openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static bool has_entry(int folder, const char *name) {
    struct stat info;
    return fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0;
}

/* Returns 0 or an errno. An entry that it deletes or renames does not disturb the listing. */
typedef int entry_fn(int folder, const char *name, const void *user);

/* Stops at the first errno, and returns it. */
static int for_each_entry(int folder, entry_fn *visit, const void *user) {
    int  own     = open_folder(folder, ".");
    DIR *listing = own < 0 ? NULL : fdopendir(own);
    int  number  = listing ? 0 : errno;
    if (!listing && own >= 0) close(own);
    for (const struct dirent *entry; listing && !number && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            number = visit(folder, entry->d_name, user);
    if (listing) closedir(listing);
    return number;
}

static int delete_entry(int folder, const char *name, const void *user) {
    (void)user;
    return unlinkat(folder, name, 0) == 0 || errno == ENOENT ? 0 : errno;
}

static void delete_subfolder(int folder, const char *name) {
    int subfolder = openat(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (subfolder < 0) return;
    for_each_entry(subfolder, delete_entry, NULL);
    close(subfolder);
    unlinkat(folder, name, AT_REMOVEDIR);
}

/* ---- Moving a finished save into place. Each step can be repeated after a crash. ---- */

static int set_aside(int folder, const char *name) {
    char aside[NAME_MAX + 32];
    snprintf(aside, sizeof aside, "%s" STALE, name);
    for (unsigned n = 2; has_entry(folder, aside); n++)
        snprintf(aside, sizeof aside, "%s" STALE "%u", name, n);
    return renameat(folder, name, folder, aside) == 0 || errno == ENOENT ? 0 : errno;
}

/* Carries out one entry of the subfolder. */
static int apply_entry(int subfolder, const char *name, int folder) {
    size_t length = strlen(name), suffix_length = strlen(STALE);
    if (length <= suffix_length || strcmp(name + length - suffix_length, STALE) != 0)
        return renameat(subfolder, name, folder, name) == 0 ? 0 : errno;
    char stale[NAME_MAX + 1];
    snprintf(stale, sizeof stale, "%.*s", (int)(length - suffix_length), name);
    int number = set_aside(folder, stale);
    return number ? number : delete_entry(subfolder, name, NULL);
}

static int apply_unless_config(int subfolder, const char *name, const void *folder) {
    return is_config(name) ? 0 : apply_entry(subfolder, name, *(const int *)folder);
}

static int apply_entries(int subfolder, int folder) {
    int number = 0;
    for (size_t i = 0; i < AG__COUNT(configs) && !number; i++) {
        char request[64];
        snprintf(request, sizeof request, "%s" STALE, configs[i]);
        if (has_entry(subfolder, request)) number = apply_entry(subfolder, request, folder);
        if (!number && has_entry(subfolder, configs[i])) number = delete_entry(folder, configs[i], NULL);
    }
    ag__sync_descriptor(folder);
    if (!number) number = for_each_entry(subfolder, apply_unless_config, &folder);
    ag__sync_descriptor(folder);
    for (size_t i = 0; i < AG__COUNT(configs) && !number; i++)
        if (has_entry(subfolder, configs[i])) number = apply_entry(subfolder, configs[i], folder);
    return number;
}

static int move_into_place(int folder) {
    int subfolder = openat(folder, FINISHED, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (subfolder < 0) return errno == ENOENT ? 0 : errno;
    int number = apply_entries(subfolder, folder);
    close(subfolder);
    if (!number) unlinkat(folder, FINISHED, AT_REMOVEDIR);
    ag__sync_descriptor(folder);
    return number;
}

void ag__folder_save_recover(const char *path) {
    int folder = open_folder(AT_FDCWD, path);
    if (folder < 0) return;
    if (has_entry(folder, FINISHED)) {
        flock(folder, LOCK_EX); /* a live save is about to finish by itself */
        move_into_place(folder);
    }
    close(folder);
}

/* ---- What is in the way ---- */

static ag__saved_file *find_file(const ag__folder_save *save, const char *name) {
    for (size_t i = 0; i < save->files.count; i++)
        if (strcmp(save->files.items[i].name, name) == 0) return &save->files.items[i];
    return NULL;
}

static bool is_stale(const ag__folder_save *save, const char *name) {
    return (ag__model_file_kind(name) & save->kinds) && !find_file(save, name);
}

static bool is_unchanged(int folder, const ag__saved_file *file) {
    int descriptor = file->text ? openat(folder, file->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (descriptor < 0) return false;
    char    piece[16384];
    size_t  length = strlen(file->text), at = 0;
    ssize_t got;
    while ((got = read(descriptor, piece, sizeof piece)) > 0 && (size_t)got <= length - at &&
           memcmp(piece, file->text + at, (size_t)got) == 0)
        at += (size_t)got;
    close(descriptor);
    return got == 0 && at == length;
}

/* -1, with the thread's message set, for an entry that stops the save. */
static int refuse_entry(int folder, const char *name, const void *user) {
    const ag__folder_save *save = user;
    const ag__saved_file  *ours = find_file(save, name);
    struct stat            info;
    if (ours && fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(info.st_mode))
        return AG__FAIL(-1, "%s/%s: cannot write: %s", save->folder, name, strerror(EISDIR));
    if (ours && !save->overwrites && !is_unchanged(folder, ours))
        return AG__FAIL(-1, "%s/%s is there already, and would be overwritten: choose a new folder",
                        save->folder, name);
    if (!save->sets_aside && is_stale(save, name))
        return AG__FAIL(-1,
                        "%s/%s is there already, and would be read as part of what is saved: remove it, or "
                        "choose a new folder",
                        save->folder, name);
    return 0;
}

static ag_status check_folder(const ag__folder_save *save, int folder) {
    int number = for_each_entry(folder, refuse_entry, save);
    return number == 0 ? AG_OK : number < 0 ? AG_ERR_FILE : AG__FILE_ERROR(save->folder, "read", number);
}

ag_status ag__folder_save_check(const ag__folder_save *save) {
    int folder = open_folder(AT_FDCWD, save->folder);
    if (folder < 0) return errno == ENOENT ? AG_OK : AG__FILE_ERROR(save->folder, "open the folder", errno);
    ag_status status = check_folder(save, folder);
    close(folder);
    return status;
}

/* ---- Saving ---- */

ag_status ag__folder_save_add(ag__folder_save *save, const char *name, const char *text) {
    ag__saved_file copy = {ag__arena_string(&save->arena, name, strlen(name)),
                           text ? ag__arena_string(&save->arena, text, strlen(text)) : NULL};
    if (!copy.name || (text && !copy.text)) return AG__NO_MEMORY();
    ag__saved_file *file = find_file(save, name);
    if (!file) file = AG__PUSH(&save->files);
    if (!file) return AG__NO_MEMORY();
    *file = copy;
    return AG_OK;
}

const char *ag__folder_save_path(ag__folder_save *save, const char *name) {
    char       *path = ag__format("%s/" UNFINISHED "/%s", save->folder, name);
    const char *kept = path ? ag__arena_string(&save->arena, path, strlen(path)) : NULL;
    free(path);
    return kept;
}

static ag_status open_and_lock(ag__folder_save *save) {
    save->made_folder = !ag__is_folder(save->folder);
    AG__TRY(ag__folder_make(save->folder));
    save->descriptor = open_folder(AT_FDCWD, save->folder);
    if (save->descriptor < 0) return AG__FILE_ERROR(save->folder, "open the folder", errno);
    save->is_open = flock(save->descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
    if (save->is_open) return AG_OK;
    close(save->descriptor);
    return AG__FAIL(AG_ERR_UNAVAILABLE, "%s is locked: another process is saving there", save->folder);
}

static int find_stale(int folder, const char *name, const void *save) {
    (void)folder;
    return is_stale(save, name) ? EEXIST : 0;
}

ag_status ag__folder_save_begin(ag__folder_save *save) {
    AG__TRY(open_and_lock(save));
    int folder = save->descriptor, number = move_into_place(folder);
    delete_subfolder(folder, UNFINISHED);
    if (!number) AG__TRY(check_folder(save, folder));
    if (!number && mkdirat(folder, UNFINISHED, 0777) != 0) number = errno;
    if (number) return AG__FILE_ERROR(save->folder, "write", number);

    /* Where the weights alone differ, as between two saves of one run, a single rename is all that it takes
     * and readers never miss the config. */
    size_t n_changed = for_each_entry(folder, find_stale, save) != 0;
    for (size_t i = 0; i < save->files.count; i++)
        n_changed += !is_unchanged(folder, &save->files.items[i]);
    for (size_t i = 0; i < save->files.count; i++) {
        const ag__saved_file *file = &save->files.items[i];
        if (!file->text || (is_unchanged(folder, file) && (n_changed <= 1 || !is_config(file->name))))
            continue;
        const char *path = ag__folder_save_path(save, file->name);
        if (!path) return AG__NO_MEMORY();
        AG__TRY(ag__file_write(path, file->text, strlen(file->text)));
    }
    return AG_OK;
}

static int ask_to_set_aside(int folder, const char *name, const void *user) {
    const ag__folder_save *save = user;
    if (!is_stale(save, name)) return 0;
    char request[sizeof UNFINISHED + NAME_MAX + sizeof STALE];
    snprintf(request, sizeof request, UNFINISHED "/%s" STALE, name);
    int descriptor = openat(folder, request, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) return errno;
    close(descriptor);
    ag__notice(save->log, "%s/%s is no part of the model that is saved there, so it gets the ending " STALE,
               save->folder, name);
    return 0;
}

ag_status ag__folder_save_commit(ag__folder_save *save) {
    int folder = save->descriptor;
    AG__TRY(check_folder(save, folder)); /* again, since writing the weights takes a while */
    int number = for_each_entry(folder, ask_to_set_aside, save);
    if (!number && renameat(folder, UNFINISHED, folder, FINISHED) != 0) number = errno;
    if (!number) number = move_into_place(folder);
    return number ? AG__FILE_ERROR(save->folder, "write", number) : AG_OK;
}

void ag__folder_save_end(ag__folder_save *save) {
    if (save->is_open) {
        bool has_failed = has_entry(save->descriptor, UNFINISHED);
        delete_subfolder(save->descriptor, UNFINISHED);
        close(save->descriptor);
        if (has_failed && save->made_folder) rmdir(save->folder);
    }
    free(save->files.items);
    ag__arena_free(&save->arena);
    *save = (ag__folder_save){0};
}

/* ---- Deleting ---- */

static int delete_model_file(int folder, const char *name, const void *user) {
    return ag__model_file_kind(name) ? delete_entry(folder, name, user) : 0;
}

ag_status ag__saved_model_remove(const char *path) {
    int folder = open_folder(AT_FDCWD, path), number = 0;
    if (folder < 0) return errno == ENOENT ? AG_OK : AG__FILE_ERROR(path, "open the folder", errno);
    for (size_t i = 0; i < AG__COUNT(configs) && !number; i++)
        number = delete_entry(folder, configs[i], NULL);
    delete_subfolder(folder, UNFINISHED);
    delete_subfolder(folder, FINISHED);
    if (!number) number = for_each_entry(folder, delete_model_file, NULL);
    close(folder);
    rmdir(path);
    return number ? AG__FILE_ERROR(path, "delete the model", number) : AG_OK;
}
