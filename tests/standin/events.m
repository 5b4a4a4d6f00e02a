/* As much of Metal as sharing needs, and the framework's classes for shared events. */
#import "standin/objects.h"

#include "base/clock.h"

#include <unistd.h>

/* Metal's `new` methods hand over a reference, which the device later releases. */
static id handed_over(id object) {
    count_add(COUNT_retains, 1);
    return [object retain];
}

@interface SharedEvent : Counted {
  @public
    uint64_t value;
}
- (bool)waitUntilSignaledValue:(uint64_t)wanted timeoutMS:(uint64_t)milliseconds;
- (void)setSignaledValue:(uint64_t)given;
@end

@implementation SharedEvent
- (BOOL)respondsToSelector:(SEL)selector {
    if (strcmp(sel_getName(selector), "eventPort") == 0) return !settings.no_event_port;
    return [super respondsToSelector:selector];
}
- (bool)waitUntilSignaledValue:(uint64_t)wanted timeoutMS:(uint64_t)milliseconds {
    for (double began = ag__now(); __atomic_load_n(&value, __ATOMIC_ACQUIRE) < wanted; usleep(200))
        if (1e3 * (ag__now() - began) >= (double)milliseconds) return false;
    return true;
}
- (void)setSignaledValue:(uint64_t)given {
    __atomic_store_n(&value, given, __ATOMIC_RELEASE);
}
@end

@interface MetalDevice : Counted
@end

@implementation MetalDevice
- (id)newSharedEvent {
    return handed_over([SharedEvent make]);
}
- (id)newBufferWithBytesNoCopy:(void *)bytes
                        length:(unsigned long)length
                       options:(unsigned long)options
                   deallocator:(id)block {
    (void)options, (void)block;
    return (uintptr_t)bytes % 4096 == 0 && length % 16384 == 0 ? handed_over([Counted make]) : nil;
}
@end

id metal_device(void) {
    return handed_over([MetalDevice make]);
}

/* ---- The framework's side ---- */

@interface EventUse : Counted {
  @public
    SharedEvent *event; /* not retained */
    uint64_t     value;
}
+ (id)useOf:(id)given value:(uint64_t)wanted;
@end

@implementation EventUse
+ (id)useOf:(id)given value:(uint64_t)wanted {
    if (settings.no_event_port) misuse("a shared event does not know eventPort");
    EventUse *use = [self make];
    use->event    = expect(given, [SharedEvent class], "a shared event");
    use->value    = wanted;
    return use;
}
@end

@interface _ANESharedWaitEvent : EventUse
@end

@implementation _ANESharedWaitEvent
+ (id)waitEventWithValue:(unsigned long long)wanted sharedEvent:(id)given eventType:(unsigned long long)type {
    if (type != 0) misuse("only event type 0 is known to work");
    return [self useOf:given value:wanted];
}
@end

@interface _ANESharedSignalEvent : EventUse
@end

@implementation _ANESharedSignalEvent
+ (id)signalEventWithValue:(unsigned long long)wanted
               symbolIndex:(unsigned)symbol
                 eventType:(long long)type
               sharedEvent:(id)given {
    if (type != 0 || symbol != 0) misuse("only event type 0 and symbol 0 are known to work");
    return [self useOf:given value:wanted];
}
@end

@interface _ANESharedEvents : Counted {
  @public
    NSArray *signals, *waits;
}
@end

@implementation _ANESharedEvents
+ (id)sharedEventsWithSignalEvents:(id)toSignal waitEvents:(id)toWaitFor {
    _ANESharedEvents *events = [self make];
    events->signals          = [expect(toSignal, [NSArray class], "the events to signal") retain];
    events->waits            = [expect(toWaitFor, [NSArray class], "the events to wait for") retain];
    return events;
}
- (void)die {
    [signals release];
    [waits release];
}
@end

void events_wait(id given) {
    _ANESharedEvents *events = expect(given, [_ANESharedEvents class], "a request's events");
    for (NSUInteger i = 0; i < [events->waits count]; i++) {
        EventUse *use = expect([events->waits objectAtIndex:i], [_ANESharedWaitEvent class], "a wait event");
        [use->event waitUntilSignaledValue:use->value timeoutMS:UINT32_MAX];
    }
}

void events_signal(id given) {
    _ANESharedEvents *events = given;
    for (NSUInteger i = 0; i < [events->signals count]; i++) {
        EventUse *use =
            expect([events->signals objectAtIndex:i], [_ANESharedSignalEvent class], "a signal event");
        [use->event setSignaledValue:use->value];
    }
}

/* ---- For the tests ---- */

void *standin_event_create(void) {
    NSAutoreleasePool *pool  = [NSAutoreleasePool new];
    id                 event = [[SharedEvent make] retain];
    [pool drain];
    return event;
}

void standin_event_set(void *event, uint64_t value) {
    __atomic_store_n(&((SharedEvent *)event)->value, value, __ATOMIC_RELEASE);
}

uint64_t standin_event_value(void *event) {
    return __atomic_load_n(&((SharedEvent *)event)->value, __ATOMIC_ACQUIRE);
}

void standin_event_release(void *event) {
    [(id)event release];
}
