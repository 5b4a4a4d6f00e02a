/* Apple's system libraries by their paths: the parts of its Objective-C runtime that GNU's lacks,
 * Core Foundation, IOSurface, IOReport, Metal and sysctl. */
#import "standin/objects.h"

#include "base/file.h"

#include <objc/message.h>
#include <objc/runtime.h>

typedef uintptr_t word;
typedef word (*any_method)(id, SEL, word, word, word, word, word, word, word, word, word);
typedef void (*any_function)(void);

static __thread long        pool_depth;
static __thread const char *last_error;
static bool                 framework_is_open;

/* ---- The Objective-C runtime ---- */

static void *pool_push(void) {
    pool_depth++;
    count_add(COUNT_pools, 1);
    return [NSAutoreleasePool new];
}

static void pool_pop(void *pool) {
    [(NSAutoreleasePool *)pool drain];
    count_add(COUNT_pools, -1);
    pool_depth--;
}

/* Every argument and result in use is an integer or a pointer, so one prototype forwards them all. */
static word send_message(id receiver, SEL selector, word a, word b, word c, word d, word e, word f, word g,
                         word h, word i) {
    const char *name = sel_getName(selector);
    if (pool_depth == 0) misuse("%s is sent with no autorelease pool", name);
    if (!receiver) misuse("%s is sent to nil", name);
    if (!class_isMetaClass(object_getClass(receiver))) expect(receiver, [NSObject class], "the receiver");
    if (strcmp(name, settings.hide) == 0 || strcmp(name, settings.retype) == 0 ||
        ![receiver respondsToSelector:selector])
        misuse("%s does not know %s", object_getClassName(receiver), name);
    count_add(COUNT_retains, (strcmp(name, "retain") == 0) - (strcmp(name, "release") == 0));
    return ((any_method)(any_function)objc_msg_lookup(receiver, selector))(receiver, selector, a, b, c, d, e,
                                                                           f, g, h, i);
}

/* Only its address matters. */
static void stack_block_class(void) {
}

static Class find_class(const char *name) {
    if (strcmp(name, settings.hide) == 0 || (strncmp(name, "_ANE", 4) == 0 && !framework_is_open)) return Nil;
    return objc_lookUpClass(name);
}

static Method class_method(Class owner, SEL selector) {
    return strcmp(sel_getName(selector), settings.hide) == 0 ? NULL : class_getClassMethod(owner, selector);
}

static Method instance_method(Class owner, SEL selector) {
    return strcmp(sel_getName(selector), settings.hide) == 0 ? NULL
                                                             : class_getInstanceMethod(owner, selector);
}

static const char *encoding_of(Method method) {
    bool changed = strcmp(sel_getName(method_getName(method)), settings.retype) == 0;
    if (!changed && strcmp(sel_getName(method_getName(method)), "setCompletionHandler:") == 0)
        return "v24@0:8@?16"; /* this compiler has no blocks */
    return changed ? "v32@0:8Q16@?24" : method_getTypeEncoding(method);
}

/* ---- Foundation, Core Foundation and IOSurface ---- */

static NSString *temporary_folder(void) {
    if (ag__folder_make(standin_folder()) != AG_OK) return nil;
    return [NSString stringWithFormat:@"%s/", standin_folder()];
}

static id owned(id object) {
    count_add(COUNT_retains, 1);
    return [object retain];
}

static void cf_release(const void *object) {
    if (!object) misuse("CFRelease of NULL");
    if (surface_release(object)) return;
    count_add(COUNT_retains, -1);
    [(id)object release];
}

static size_t property(NSDictionary *properties, NSString *key) {
    return [expect([properties objectForKey:key], [NSNumber class], [key UTF8String]) unsignedLongValue];
}

static surface *create_surface(id properties) {
    expect(properties, [NSDictionary class], "a surface's properties");
    size_t size_bytes = property(properties, @"IOSurfaceAllocSize"),
           row        = property(properties, @"IOSurfaceBytesPerRow");
    if (row < property(properties, @"IOSurfaceWidth") * property(properties, @"IOSurfaceBytesPerElement") ||
        size_bytes < row * property(properties, @"IOSurfaceHeight") || size_bytes == 0)
        return NULL;
    surface *made = surface_create(size_bytes);
    if (made && property(properties, @"IOSurfacePixelFormat") == 0x4c303038)
        made->int8_pitch = row; /* 'L008' */
    return made;
}

static int read_sysctl(const char *name, void *value, size_t *length, void *new_value, size_t new_length) {
    (void)new_value, (void)new_length;
    if (strcmp(name, "machdep.cpu.brand_string") == 0)
        *length = (size_t)snprintf(value, *length, "Apple M%ld %s%s(stand-in)", settings.chip, settings.tier,
                                   settings.tier[0] ? " " : "") +
                  1;
    else if (strcmp(name, "kern.osproductversion") == 0)
        *length = (size_t)snprintf(value, *length, "%ld.0", settings.macos) + 1;
    else
        return -1;
    return 0;
}

/* ---- IOReport: a made-up millijoule for each evaluation ---- */

static id copy_channels(id group) {
    return [group isEqual:@"Energy Model"] ? owned([NSMutableDictionary dictionary]) : nil;
}

static id subscribe(void *allocator, id channels, id *subscribed) {
    (void)allocator;
    *subscribed = owned(expect(channels, [NSMutableDictionary class], "the channels"));
    return owned([Counted make]);
}

static id sample(id subscription) {
    expect(subscription, [Counted class], "the subscription");
    return owned(NUMBER_OF(count_add(COUNT_evaluations, 0)));
}

static id subtract(id before, id after) {
    NSNumber *used   = NUMBER_OF([after unsignedLongValue] - [before unsignedLongValue]);
    NSArray  *engine = [NSArray arrayWithObjects:settings.no_power ? @"GPU" : @"ANE0", used, nil];
    NSArray  *other  = [NSArray arrayWithObjects:@"ANE0 SRAM", NUMBER_OF(1000000), nil];
    return owned([NSDictionary dictionaryWithObject:[NSArray arrayWithObjects:other, engine, nil]
                                             forKey:@"IOReportChannels"]);
}

static id channel_name(id channel) {
    return [channel objectAtIndex:0];
}

static id channel_unit(void) {
    return @"mJ";
}

static int64_t channel_value(id channel) {
    return [[channel objectAtIndex:1] longLongValue];
}

/* ---- The loader ---- */

typedef struct library {
    const char *path;
    struct {
        const char  *name;
        any_function address;
    } symbols[9];
} library;

#define SYMBOL(name, function) \
    { name, (any_function)(function) }

static const library libraries[] = {
    {.path = "/System/Library/PrivateFrameworks/AppleNeuralEngine.framework/AppleNeuralEngine"},
    {"/usr/lib/libSystem.B.dylib",
     {SYMBOL("sysctlbyname", read_sysctl), SYMBOL("_NSConcreteStackBlock", stack_block_class)}},
    {"/usr/lib/libobjc.A.dylib",
     {SYMBOL("objc_getClass", find_class), SYMBOL("sel_registerName", sel_registerName),
      SYMBOL("class_getClassMethod", class_method), SYMBOL("class_getInstanceMethod", instance_method),
      SYMBOL("method_getTypeEncoding", encoding_of), SYMBOL("objc_msgSend", send_message),
      SYMBOL("objc_autoreleasePoolPush", pool_push), SYMBOL("objc_autoreleasePoolPop", pool_pop)}},
    {"/System/Library/Frameworks/Foundation.framework/Foundation",
     {SYMBOL("NSTemporaryDirectory", temporary_folder)}},
    {"/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation",
     {SYMBOL("CFRetain", surface_retain), SYMBOL("CFRelease", cf_release)}},
    {"/System/Library/Frameworks/IOSurface.framework/IOSurface",
     {SYMBOL("IOSurfaceCreate", create_surface), SYMBOL("IOSurfaceLock", surface_lock),
      SYMBOL("IOSurfaceUnlock", surface_unlock), SYMBOL("IOSurfaceGetBaseAddress", surface_address),
      SYMBOL("IOSurfaceGetAllocSize", surface_size)}},
    {"/System/Library/Frameworks/Metal.framework/Metal",
     {SYMBOL("MTLCreateSystemDefaultDevice", metal_device)}},
    {"/usr/lib/libIOReport.dylib",
     {SYMBOL("IOReportCopyChannelsInGroup", copy_channels), SYMBOL("IOReportCreateSubscription", subscribe),
      SYMBOL("IOReportCreateSamples", sample), SYMBOL("IOReportCreateSamplesDelta", subtract),
      SYMBOL("IOReportChannelGetChannelName", channel_name),
      SYMBOL("IOReportChannelGetUnitLabel", channel_unit),
      SYMBOL("IOReportSimpleGetIntegerValue", channel_value)}},
};

void *standin_dlopen(const char *path, int flags) {
    (void)flags;
    for (size_t i = settings.no_framework ? 1 : 0; i < AG__COUNT(libraries); i++) {
        if (strcmp(path, libraries[i].path) != 0) continue;
        framework_is_open |= i == 0;
        return (void *)&libraries[i];
    }
    last_error = "no such file, and not in the dyld cache";
    return NULL;
}

void *standin_dlsym(void *handle, const char *name) {
    const library *opened = handle;
    for (size_t i = 0; opened->symbols[i].name; i++)
        if (strcmp(opened->symbols[i].name, name) == 0) return (void *)opened->symbols[i].address;
    last_error = "symbol not found";
    return NULL;
}

char *standin_dlerror(void) {
    const char *text = last_error;
    last_error       = NULL;
    return (char *)text;
}
