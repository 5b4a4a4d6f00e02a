/* IOSurface. The record of a released surface stays, so that a later use can be reported. */
#include "standin/internal.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

enum { READ_ONLY = 1 };

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static surface        *all;

static void enter(const surface *self) {
    pthread_mutex_lock(&guard);
    if (!self || self->is_dead) misuse("a surface is used after its release");
}

surface *surface_create(size_t size_bytes) {
    long number = count_add(COUNT_surfaces_made, 1);
    if (settings.surface_limit && number >= settings.surface_limit) return NULL;
    int file = memfd_create("stand-in surface", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, (off_t)size_bytes) != 0)
        misuse("cannot make a surface of %zu bytes", size_bytes);
    surface *self      = allocate(1, sizeof *self);
    self->size_bytes   = size_bytes;
    self->n_references = 1;
    self->host         = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    self->engine       = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (self->host == MAP_FAILED || self->engine == MAP_FAILED) misuse("cannot map a surface");
    memset(self->host, 0x7b, size_bytes); /* 61280 in fp16 */
    count_add(COUNT_surfaces, 1);
    pthread_mutex_lock(&guard);
    self->next = all;
    all        = self;
    pthread_mutex_unlock(&guard);
    return self;
}

void *surface_retain(surface *self) {
    enter(self);
    self->n_references++;
    pthread_mutex_unlock(&guard);
    return self;
}

size_t surface_size(surface *self) {
    enter(self);
    pthread_mutex_unlock(&guard);
    return self->size_bytes;
}

bool surface_release(const void *object) {
    pthread_mutex_lock(&guard);
    surface *self = all;
    while (self && self != object)
        self = self->next;
    if (self && self->is_dead) misuse("a surface is released twice");
    if (self && --self->n_references == 0) {
        if (self->n_readers || self->n_writers) misuse("a surface is released while locked");
        self->is_dead = true;
        munmap(self->host, self->size_bytes);
        munmap(self->engine, self->size_bytes);
        count_add(COUNT_surfaces, -1);
    }
    pthread_mutex_unlock(&guard);
    return self != NULL;
}

int32_t surface_lock(surface *self, uint32_t options, uint32_t *seed) {
    enter(self);
    if (seed) *seed = 0;
    if (options & READ_ONLY) {
        self->n_readers++;
    } else {
        self->n_writers++;
        self->host_wrote = true;
        self->is_zero    = false;
        if (self->is_large) count_add(COUNT_large_writes, 1);
    }
    count_add(COUNT_locks, 1);
    pthread_mutex_unlock(&guard);
    return 0;
}

int32_t surface_unlock(surface *self, uint32_t options, uint32_t *seed) {
    enter(self);
    if (seed) *seed = 0;
    long *held = options & READ_ONLY ? &self->n_readers : &self->n_writers;
    if (--*held < 0) misuse("a surface is unlocked with options that it was not locked with");
    count_add(COUNT_locks, -1);
    pthread_mutex_unlock(&guard);
    return 0;
}

void *surface_address(surface *self) {
    enter(self);
    pthread_mutex_unlock(&guard);
    return self->host;
}

bool surface_use(surface *self, bool writes, size_t tensor_bytes) {
    enter(self);
    if (self->n_readers || self->n_writers) misuse("a surface is locked during an evaluation");
    bool host_wrote  = self->host_wrote;
    self->host_wrote = false;
    self->is_large |= !writes && settings.large && tensor_bytes >= (size_t)settings.large;
    pthread_mutex_unlock(&guard);
    return host_wrote;
}

void *standin_surface_create(size_t size_bytes, void **address) {
    surface *self = surface_create(size_bytes);
    *address      = self->host;
    return self;
}

void standin_surface_release(void *object) {
    surface_release(object);
}
