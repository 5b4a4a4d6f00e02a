/* Apple's libraries, reached from plain C through dlopen and the Objective-C runtime.
 *
 * An exception cannot be caught in C, so no message is sent before its method and type encoding are
 * seen to be right, no argument is nil unless it may be, and what comes back has its class checked.
 * Objects live until the pool around them is popped, unless they are retained. */
#ifndef AG_ANE_RUNTIME_H
#define AG_ANE_RUNTIME_H

#include "base/error.h"
#include "mil/chip.h"

#include <stdbool.h>

typedef void *ag__object; /* an Objective-C object or class */

/* The two ways to compile and run a program. Each is the other's fallback. */
typedef enum ag__ane_path { AG__CLIENT_PATH, AG__MEMORY_PATH, AG__N_PATHS } ag__ane_path;

typedef enum ag__need {
    AG__NEED_CLIENT = AG__CLIENT_PATH,
    AG__NEED_MEMORY = AG__MEMORY_PATH,
    AG__NEED_ALWAYS,
    AG__OPTIONAL
} ag__need;

typedef enum ag__message {
#define AG_MESSAGE(id, need, class_name, selector, encoding) AG__MSG_##id,
#include "ane/messages.def"
#undef AG_MESSAGE
    AG__N_MESSAGES
} ag__message;

typedef struct ag__method {
    const char *class_name, *name, *encoding; /* as in messages.def */
    ag__need    need;
    ag__object  class_object;
    void       *selector;
    char        problem[128]; /* empty if the message may be sent */
} ag__method;

/* Seen by loading-awesome/MiniMax-H3-Swift on one M3 Ultra, when work arrived while the engine powered down.
 */
#define AG__ANE_PANIC_RISK \
    "on an Ultra chip before macOS 27, the Neural Engine is reported to cause kernel panics"

typedef struct ag__ane_machine {
    char            chip[64];  /* "Apple M4 Pro" */
    char            macos[32]; /* "26.3" */
    unsigned        chips;     /* the checker's bit for this chip, or all of them if it is not known */
    long            macos_major;
    const ag__chip *model; /* NULL if it is not known */
    bool            risks_panic;
} ag__ane_machine;

/* Read-only once open, so any thread may use it. */
typedef struct ag__ane_runtime {
    ag__ane_machine machine;
    ag__method      methods[AG__N_MESSAGES];
    double          timeout_s; /* for one evaluation; every other wait is a share or a multiple of it */

    void (*send)(void); /* objc_msgSend */
    void *(*pool_push)(void);
    void (*pool_pop)(void *pool);
    ag__object (*temporary_folder)(void);
    const void *(*cf_retain)(const void *object);
    void (*cf_release)(const void *object);
    void *(*surface_create)(ag__object properties);
    int32_t (*surface_lock)(void *surface, uint32_t options, uint32_t *seed);
    int32_t (*surface_unlock)(void *surface, uint32_t options, uint32_t *seed);
    void *(*surface_address)(void *surface);
    size_t (*surface_size)(void *surface);
    void *stack_block_class; /* NULL if it was not found */
} ag__ane_runtime;

/* Fails only if a library cannot be used at all; `machine` is filled in even then. There is nothing
 * to close, because Objective-C classes cannot be unloaded. */
ag_status ag__ane_runtime_open(ag__ane_runtime *runtime);
/* Whether this Mac has an engine, and every method that the path needs. */
ag_status   ag__ane_runtime_require(const ag__ane_runtime *runtime, ag__ane_path path);
const char *ag__ane_path_name(ag__ane_path path); /* "client" or "memory" */

/* Stores the address of a system library's function in the pointer that `function` points to. */
ag_status ag__ane_runtime_find(const char *library, const char *name, void *function);

/* Sleeps for what would be `seconds` at the default timeout. */
void ag__ane_runtime_pause(const ag__ane_runtime *runtime, double seconds);

static inline bool ag__can_send(const ag__ane_runtime *runtime, ag__message message) {
    return runtime->methods[message].problem[0] == '\0';
}

static inline ag__object ag__class_of(const ag__ane_runtime *runtime, ag__message message) {
    return runtime->methods[message].class_object;
}

/* `prototype` is the exact type of the method, since arm64 passes variadic arguments differently. */
#define AG__SEND(runtime, prototype, receiver, message, ...) \
    ((prototype)(runtime)->send)(receiver, (runtime)->methods[message].selector, ##__VA_ARGS__)
#define AG__SEND_CLASS(runtime, prototype, message, ...) \
    AG__SEND(runtime, prototype, ag__class_of(runtime, message), message, ##__VA_ARGS__)

typedef ag__object (*ag__gives_object)(ag__object, void *);
typedef ag__object (*ag__maps_object)(ag__object, void *, const void *);
typedef bool (*ag__gives_flag)(ag__object, void *);
typedef bool (*ag__tests_object)(ag__object, void *, ag__object);

/* ---- Foundation. Readers give NULL, 0 or false for nil and for an object of another class. ---- */

ag__object ag__retain(const ag__ane_runtime *runtime, ag__object object);
void       ag__release(const ag__ane_runtime *runtime, ag__object object);

/* For the methods of a protocol, which no class in messages.def vouches for. */
bool ag__responds_to(const ag__ane_runtime *runtime, ag__object object, ag__message message);

ag__object ag__ns_string(const ag__ane_runtime *runtime, const char *text); /* nil unless it is UTF-8 */
ag__object ag__ns_data(const ag__ane_runtime *runtime, const void *bytes, size_t size_bytes);
ag__object ag__ns_number(const ag__ane_runtime *runtime, size_t value);
ag__object ag__ns_array(const ag__ane_runtime *runtime, const ag__object *items, size_t count);
ag__object ag__ns_dictionary(const ag__ane_runtime *runtime);
void ag__ns_set(const ag__ane_runtime *runtime, ag__object dictionary, const char *key, ag__object value);

const char *ag__ns_text(const ag__ane_runtime *runtime, ag__object string);
bool        ag__ns_size(const ag__ane_runtime *runtime, ag__object number, size_t *out); /* is not negative */
size_t      ag__ns_count(const ag__ane_runtime *runtime, ag__object array);
ag__object  ag__ns_at(const ag__ane_runtime *runtime, ag__object array, size_t index);
ag__object  ag__ns_get(const ag__ane_runtime *runtime, ag__object dictionary, const char *key);

/* Makes "<what>: <the error's full description>" the thread's message, and returns its code. */
long ag__ns_error(const ag__ane_runtime *runtime, ag__object error, const char *what);

/* A path in the user's temporary folder, to be freed with free(). */
ag_status ag__temporary_path(const ag__ane_runtime *runtime, const char *name, char **out);

#endif
