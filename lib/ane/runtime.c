/* Opens Apple's libraries, and checks each method against messages.def before anything is sent. */
#include "ane/runtime.h"

#include "base/memory.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Absolute paths. The files are in dyld's shared cache and not on disk, so only dlopen can see them. */
#define SYSTEM "/usr/lib/libSystem.B.dylib"
#define OBJC "/usr/lib/libobjc.A.dylib"
#define FOUNDATION "/System/Library/Frameworks/Foundation.framework/Foundation"
#define CORE_FOUNDATION "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"
#define IO_SURFACE "/System/Library/Frameworks/IOSurface.framework/IOSurface"
#define NEURAL_ENGINE "/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine"

enum { DEFAULT_TIMEOUT_S = 60, LONGEST_TIMEOUT_S = 86400 };

typedef struct reflection {
    ag__object (*find_class)(const char *name);
    void *(*find_selector)(const char *name);
    void *(*class_method)(ag__object class_object, void *selector);
    void *(*instance_method)(ag__object class_object, void *selector);
    const char *(*encoding)(void *method);
} reflection;

static ag_status open_library(const char *path, void **library) {
    *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (*library) return AG_OK;
    const char *cause = dlerror();
    return AG__FAIL(AG_ERR_UNAVAILABLE, "cannot load %s: %s", path, cause ? cause : "no reason given");
}

ag_status ag__ane_runtime_find(const char *library, const char *name, void *function) {
    void *handle;
    AG__TRY(open_library(library, &handle));
    void *address = dlsym(handle, name);
    if (!address) return AG__FAIL(AG_ERR_UNAVAILABLE, "%s has no %s", library, name);
    memcpy(function, &address, sizeof address);
    return AG_OK;
}

static ag_status find_functions(ag__ane_runtime *runtime, reflection *objc) {
    const struct {
        const char *library, *name;
        void       *function;
    } wanted[] = {
        {OBJC, "objc_getClass", &objc->find_class},
        {OBJC, "sel_registerName", &objc->find_selector},
        {OBJC, "class_getClassMethod", &objc->class_method},
        {OBJC, "class_getInstanceMethod", &objc->instance_method},
        {OBJC, "method_getTypeEncoding", &objc->encoding},
        {OBJC, "objc_msgSend", &runtime->send},
        {OBJC, "objc_autoreleasePoolPush", &runtime->pool_push},
        {OBJC, "objc_autoreleasePoolPop", &runtime->pool_pop},
        {FOUNDATION, "NSTemporaryDirectory", &runtime->temporary_folder},
        {CORE_FOUNDATION, "CFRetain", &runtime->cf_retain},
        {CORE_FOUNDATION, "CFRelease", &runtime->cf_release},
        {IO_SURFACE, "IOSurfaceCreate", &runtime->surface_create},
        {IO_SURFACE, "IOSurfaceLock", &runtime->surface_lock},
        {IO_SURFACE, "IOSurfaceUnlock", &runtime->surface_unlock},
        {IO_SURFACE, "IOSurfaceGetBaseAddress", &runtime->surface_address},
        {IO_SURFACE, "IOSurfaceGetAllocSize", &runtime->surface_size},
    };
    for (size_t i = 0; i < AG__COUNT(wanted); i++)
        AG__TRY(ag__ane_runtime_find(wanted[i].library, wanted[i].name, wanted[i].function));
    ag__ane_runtime_find(SYSTEM, "_NSConcreteStackBlock",
                         &runtime->stack_block_class); /* only events need it */
    return AG_OK;
}

static void read_system_text(const char *name, char *text, size_t capacity) {
    int (*sysctl)(const char *, void *, size_t *, void *, size_t);
    size_t length = capacity - 1;
    memset(text, 0, capacity);
    if (ag__ane_runtime_find(SYSTEM, "sysctlbyname", &sysctl) != AG_OK ||
        sysctl(name, text, &length, NULL, 0) != 0)
        snprintf(text, capacity, "unknown");
}

static void read_machine(ag__ane_machine *machine) {
    read_system_text("machdep.cpu.brand_string", machine->chip, sizeof machine->chip);
    read_system_text("kern.osproductversion", machine->macos, sizeof machine->macos);
    machine->model       = ag__chip_of_brand(machine->chip);
    machine->chips       = machine->model ? machine->model->generation : AG__ALL_CHIPS;
    machine->macos_major = strtol(machine->macos, NULL, 10);
    machine->risks_panic = strstr(machine->chip, " Ultra") && machine->macos_major < 27;
}

static ag_status read_timeout(double *timeout_s) {
    const char *text    = getenv("ANEGRAD_ANE_TIMEOUT");
    char       *end     = NULL;
    long        seconds = text ? strtol(text, &end, 10) : DEFAULT_TIMEOUT_S;
    if ((end && *end) || seconds < 1 || seconds > LONGEST_TIMEOUT_S)
        return AG__FAIL(AG_ERR_INVALID, "ANEGRAD_ANE_TIMEOUT is \"%s\"; it takes whole seconds, from 1 to %d",
                        text, LONGEST_TIMEOUT_S);
    *timeout_s = (double)seconds;
    return AG_OK;
}

static bool equal_but_for_digits(const char *actual, const char *expected) {
    for (; *actual; actual++)
        if ((*actual < '0' || *actual > '9') && *actual != *expected++) return false;
    return *expected == '\0';
}

static void inspect_method(const reflection *objc, ag__method *method) {
    method->selector     = objc->find_selector(method->name + 1);
    method->class_object = objc->find_class(method->class_name);
    if (!method->class_object) {
        snprintf(method->problem, sizeof method->problem, "its class is missing");
        return;
    }
    if (!method->encoding) return;
    void       *found    = method->name[0] == '+' ? objc->class_method(method->class_object, method->selector)
                                                  : objc->instance_method(method->class_object, method->selector);
    const char *encoding = found ? objc->encoding(found) : NULL;
    if (!encoding)
        snprintf(method->problem, sizeof method->problem, "the method is missing");
    else if (!equal_but_for_digits(encoding, method->encoding))
        snprintf(method->problem, sizeof method->problem, "its type is %.64s, not %s", encoding,
                 method->encoding);
}

ag_status ag__ane_runtime_open(ag__ane_runtime *runtime) {
    *runtime = (ag__ane_runtime){.methods = {
#define AG_MESSAGE(id, needed, owner, selector, type) \
    {.class_name = (owner), .name = (selector), .encoding = (type), .need = (needed)},
#include "ane/messages.def"
#undef AG_MESSAGE
                                 }};
    read_machine(&runtime->machine);
#if defined(__APPLE__) && !defined(__aarch64__)
    return AG__FAIL(AG_ERR_UNAVAILABLE, "this program is built for Intel processors");
#endif
    AG__TRY(read_timeout(&runtime->timeout_s));
    reflection objc;
    AG__TRY(find_functions(runtime, &objc));
    void     *pool   = runtime->pool_push(), *framework;
    ag_status status = open_library(NEURAL_ENGINE, &framework);
    for (size_t i = 0; status == AG_OK && i < AG__N_MESSAGES; i++)
        inspect_method(&objc, &runtime->methods[i]);
    runtime->pool_pop(pool);
    return status;
}

static bool ask(const ag__ane_runtime *runtime, ag__message question, bool otherwise) {
    if (!ag__can_send(runtime, question)) return otherwise;
    void *pool   = runtime->pool_push();
    bool  answer = AG__SEND_CLASS(runtime, ag__gives_flag, question);
    runtime->pool_pop(pool);
    return answer;
}

ag_status ag__ane_runtime_require(const ag__ane_runtime *runtime, ag__ane_path path) {
    if (!ask(runtime, AG__MSG_HAS_ENGINE, true))
        return AG__FAIL(AG_ERR_UNAVAILABLE, "this %s has no Neural Engine",
                        ask(runtime, AG__MSG_IS_VIRTUAL, false) ? "virtual machine" : "Mac");
    for (size_t i = 0; i < AG__N_MESSAGES; i++) {
        const ag__method *method = &runtime->methods[i];
        if (method->problem[0] && (method->need == AG__NEED_ALWAYS || method->need == (ag__need)path))
            return AG__FAIL(AG_ERR_UNAVAILABLE, "cannot call %c[%s %s]: %s", method->name[0],
                            method->class_name, method->name + 1, method->problem);
    }
    return AG_OK;
}

const char *ag__ane_path_name(ag__ane_path path) {
    return path == AG__CLIENT_PATH ? "client" : "memory";
}

void ag__ane_runtime_pause(const ag__ane_runtime *runtime, double seconds) {
    seconds *= runtime->timeout_s / DEFAULT_TIMEOUT_S;
    struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}
