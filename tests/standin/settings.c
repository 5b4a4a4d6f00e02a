/* Settings, counts, hangs, and the stand-in's own start and end. */
#include "standin/internal.h"

#include <ftw.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

standin_settings settings;

static const struct {
    const char *name;
    bool        is_event;
} count_names[] = {
#define EVENT(name) {#name, true},
#define LEVEL(name) {#name, false},
#include "standin/counts.def"
};
static atomic_long counts[N_COUNTS], rests;

static pthread_mutex_t    guard   = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t     changed = PTHREAD_COND_INITIALIZER;
static bool               is_hanging, may_go_on;
static _Thread_local bool this_thread_hung;
static char               own_folder[512];
static pid_t              folder_owner;

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count ? count : 1, item_bytes);
    if (!memory) misuse("out of memory");
    return memory;
}

static void apply(const char *key, const char *value) {
#define NUMBER(name, initial) \
    if (strcmp(key, #name) == 0) return (void)(settings.name = strtol(value, NULL, 10));
#define TEXT(name) \
    if (strcmp(key, #name) == 0) return (void)snprintf(settings.name, sizeof settings.name, "%s", value);
#include "standin/settings.def"
#undef NUMBER
#undef TEXT
    misuse("there is no setting \"%s\"", key);
}

void standin_configure(const char *text) {
    engine_reset();
    settings = (standin_settings){
#define NUMBER(name, initial) .name = (initial),
#define TEXT(name)
#include "standin/settings.def"
    };
    char copy[2048], *rest = NULL;
    snprintf(copy, sizeof copy, "%s", text);
    for (char *item = strtok_r(copy, ",", &rest); item; item = strtok_r(NULL, ",", &rest)) {
        char *equals = strchr(item, '=');
        if (equals) *equals = '\0';
        apply(item, equals ? equals + 1 : "1");
    }
    for (size_t i = 0; i < N_COUNTS; i++)
        if (count_names[i].is_event) counts[i] = 0;
}

const ag__chip *chip_model(void) {
    char brand[sizeof settings.tier + 32];
    snprintf(brand, sizeof brand, "Apple M%ld %s", settings.chip > 5 ? 5 : settings.chip, settings.tier);
    return ag__chip_of_brand(brand);
}

unsigned chip_faults(void) {
    return (unsigned)settings.faults | (settings.hardware_errors ? ag__chip_faults(chip_model()) : 0);
}

/* The waits for the lock, of 0.1 s, are real, since they are for another process. */
int standin_nanosleep(const struct timespec *wait, struct timespec *left) {
    if (wait->tv_sec == 0 && wait->tv_nsec < 200000000) return nanosleep(wait, left);
    rests++;
    return 0;
}

long n_rests(void) {
    return rests;
}

long count_add(count_id which, long amount) {
    return atomic_fetch_add(&counts[which], amount) + amount;
}

long standin_count(const char *name) {
    for (size_t i = 0; i < N_COUNTS; i++)
        if (strcmp(count_names[i].name, name) == 0) return counts[i];
    misuse("there is no count \"%s\"", name);
}

void hang_if(bool hangs) {
    if (!hangs) return;
    pthread_mutex_lock(&guard);
    is_hanging = this_thread_hung = true;
    while (!may_go_on)
        pthread_cond_wait(&changed, &guard);
    pthread_mutex_unlock(&guard);
}

void hang_is_over(void) {
    if (!this_thread_hung) return;
    pthread_mutex_lock(&guard);
    is_hanging = this_thread_hung = may_go_on = false;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&guard);
}

void standin_end_hang(void) {
    pthread_mutex_lock(&guard);
    may_go_on = is_hanging;
    pthread_cond_broadcast(&changed);
    while (is_hanging)
        pthread_cond_wait(&changed, &guard);
    pthread_mutex_unlock(&guard);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void remove_folder(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *standin_folder(void) {
    return settings.folder[0] ? settings.folder : own_folder;
}

/* The folder is named by the process, so an exec() finds it again. */
__attribute__((constructor)) static void start(void) {
    const char *text = getenv("ANEGRAD_STANDIN"), *temporary = getenv("TMPDIR");
    fputs("stand-in: this build runs against a stand-in for the Neural Engine, not Apple hardware\n", stderr);
    standin_configure(text ? text : "");
    folder_owner = getpid();
    snprintf(own_folder, sizeof own_folder, "%s/anegrad-stand-in-%ld", temporary ? temporary : "/tmp",
             (long)folder_owner);
}

__attribute__((destructor)) static void end(void) {
    if (getpid() != folder_owner) return;
    remove_folder(own_folder);
    for (size_t i = 0; i < N_COUNTS; i++)
        if (!count_names[i].is_event && counts[i])
            fprintf(stderr, "stand-in: left at exit: %ld %s\n", (long)counts[i], count_names[i].name);
    FILE *file = settings.report[0] ? fopen(settings.report, "w") : NULL;
    if (!file) return;
    fputs("{\"source\": \"stand-in\"", file);
    for (size_t i = 0; i < N_COUNTS; i++)
        fprintf(file, ", \"%s\": %ld", count_names[i].name, (long)counts[i]);
    fputs("}\n", file);
    fclose(file);
}
