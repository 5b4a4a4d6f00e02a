/* The private framework's classes. Methods return C's bool, which has the encoding of BOOL on arm64. */
#import "standin/objects.h"

#include "base/random.h"

static void *dead;

@implementation Counted
+ (id)make {
    Counted *object    = [[self alloc] init];
    object->references = 1;
    count_add(COUNT_objects, 1);
    return [object autorelease];
}
- (id)retain {
    if (__atomic_fetch_add(&references, 1, __ATOMIC_ACQ_REL) < 1) misuse("a released object is retained");
    return self;
}
- (oneway void)release {
    long left = __atomic_sub_fetch(&references, 1, __ATOMIC_ACQ_REL);
    if (left < 0) misuse("an object is released too often");
    if (left > 0) return;
    [self die];
    count_add(COUNT_objects, -1);
    nextDead = __atomic_exchange_n(&dead, (void *)self, __ATOMIC_ACQ_REL);
}
- (void)die {
}
@end

id expect(id object, Class kind, const char *what) {
    if (![object isKindOfClass:kind]) misuse("%s is not of class %s", what, class_getName(kind));
    if ([object isKindOfClass:[Counted class]] &&
        __atomic_load_n(&((Counted *)object)->references, __ATOMIC_ACQUIRE) < 1)
        misuse("%s is used after its release", what);
    return object;
}

static bool outcome(bool done, const failure *why, NSError **error) {
    if (done || settings.silent_errors || !error) return done;
    NSString *domain = why->code == 4097 ? @"NSCocoaErrorDomain" : @"com.apple.appleneuralengine";
    *error           = [NSError errorWithDomain:domain
                                 code:why->code
                             userInfo:[NSDictionary dictionaryWithObject:STRING_OF(why->text)
                                                                  forKey:NSLocalizedDescriptionKey]];
    return false;
}

static void check_call(unsigned qos, id options) {
    if (qos > 63) misuse("%u is no quality of service: are the arguments in the wrong order?", qos);
    expect(options, [NSDictionary class], "options");
}

/* ---- Requests ---- */

struct __IOSurface; /* opaque, as its type encoding has it */

@interface _ANEIOSurfaceObject : Counted {
  @public
    surface *memory; /* not retained */
}
@end

@implementation _ANEIOSurfaceObject
+ (id)objectWithIOSurface:(struct __IOSurface *)given {
    _ANEIOSurfaceObject *object = [self make];
    object->memory              = (surface *)given;
    surface_address(object->memory);
    return object;
}
@end

/* The start of a block, in clang's ABI. */
typedef struct block {
    void *isa;
    int   flags, reserved;
    void (*invoke)(struct block *self, bool succeeded, NSError *error);
    const struct { unsigned long reserved, size_bytes; } * descriptor;
} block;

@interface _ANERequest : Counted {
  @public
    request *work;
    id       events;
    block   *handler;
}
@end

static void read_direction(request *work, int direction, NSArray *wrappers, NSArray *symbols) {
    size_t count = [expect(wrappers, [NSArray class], "a list of surfaces") count];
    if (count != [expect(symbols, [NSArray class], "a list of indices") count] || count < 1 || count > 255)
        misuse("a request does not validate");
    work->count[direction] = count;
    for (size_t i = 0; i < count; i++) {
        _ANEIOSurfaceObject *wrapper =
            expect([wrappers objectAtIndex:i], [_ANEIOSurfaceObject class], "a surface");
        work->surfaces[direction][i] = wrapper->memory;
        work->symbols[direction][i] =
            [expect([symbols objectAtIndex:i], [NSNumber class], "an index") unsignedIntValue];
        if (work->symbols[direction][i] > 254) misuse("a request does not validate");
    }
}

@implementation _ANERequest
+ (id)requestWithInputs:(id)inputs
           inputIndices:(id)inputIndices
                outputs:(id)outputs
          outputIndices:(id)outputIndices
          weightsBuffer:(id)ignored
              perfStats:(id)neverFilled
         procedureIndex:(id)index {
    (void)ignored, (void)neverFilled;
    _ANERequest *object = [self make];
    object->work        = allocate(1, sizeof(request));
    read_direction(object->work, 0, inputs, inputIndices);
    read_direction(object->work, 1, outputs, outputIndices);
    object->work->procedure = [expect(index, [NSNumber class], "procedureIndex") unsignedIntValue];
    if (object->work->procedure > 128) misuse("a request does not validate");
    return object;
}
+ (id)requestWithInputs:(id)inputs
           inputIndices:(id)inputIndices
                outputs:(id)outputs
          outputIndices:(id)outputIndices
          weightsBuffer:(id)ignored
              perfStats:(id)neverFilled
         procedureIndex:(id)index
           sharedEvents:(id)given
      transactionHandle:(id)handle {
    (void)handle;
    _ANERequest *object = [self requestWithInputs:inputs
                                     inputIndices:inputIndices
                                          outputs:outputs
                                    outputIndices:outputIndices
                                    weightsBuffer:ignored
                                        perfStats:neverFilled
                                   procedureIndex:index];
    object->events      = [given retain];
    return object;
}
- (void)setCompletionHandler:(block *)given {
    if (!given->isa || given->descriptor->size_bytes < sizeof *given) misuse("the handler is not a block");
    free(handler);
    handler = memcpy(allocate(1, given->descriptor->size_bytes), given, given->descriptor->size_bytes);
}
- (void)die {
    [events release];
    free(handler);
    free(work);
}
@end

/* ---- The client path ---- */

@interface _ANEModel : Counted {
  @public
    char    *folder, *key;
    instance place;
}
+ (id)modelAtURL:(id)url key:(id)name;
- (id)modelAttributes;
- (bool)loadOrError:(NSError **)error;
- (bool)evaluate:(id)given error:(NSError **)error;
- (bool)unload;
@end

@implementation _ANEModel
+ (id)modelAtURL:(id)url key:(id)name {
    _ANEModel *model = [self make];
    model->folder    = strdup([[expect(url, [NSURL class], "the model's URL") path] UTF8String]);
    model->key       = strdup([expect(name, [NSString class], "the model's key") UTF8String]);
    return model;
}
- (id)modelAttributes {
    return attributes_of(place.program);
}
- (bool)loadOrError:(NSError **)error {
    failure why;
    return outcome(engine_load(key, &place, &why), &why, error);
}
- (bool)evaluate:(id)given error:(NSError **)error {
    _ANERequest *asked = expect(given, [_ANERequest class], "the request");
    failure      why;
    if (!asked->events) return outcome(engine_evaluate(&place, asked->work, &why), &why, error);

    /* The handler runs before this returns, which is one of the orders that a Mac has shown. */
    if (!asked->handler) misuse("a request has events and no completion handler");
    if (asked->work->has_run) misuse("a request with events is used twice");
    events_wait(asked->events);
    bool done = settings.fail_events ? fail(&why, 8, "Program Inference error")
                                     : engine_evaluate(&place, asked->work, &why);
    if (done) events_signal(asked->events);
    count_add(COUNT_event_evaluations, done);
    NSError *cause = nil;
    outcome(done, &why, &cause);
    asked->handler->invoke(asked->handler, done, cause);
    return true;
}
- (bool)unload {
    engine_unload(&place);
    if (settings.unload_removes) remove_folder(folder);
    return true;
}
- (void)die {
    engine_release(&place);
    free(folder);
    free(key);
}
@end

static _ANEModel *model_of(id given) {
    return expect(given, [_ANEModel class], "the model");
}

@interface _ANEClient : NSObject
@end

static _ANEClient *connection;

@implementation _ANEClient
+ (void)initialize {
    connection = [_ANEClient new];
}
+ (id)sharedConnection {
    return connection;
}
- (bool)compileModel:(id)given options:(id)options qos:(unsigned)qos error:(NSError **)error {
    check_call(qos, options);
    failure why;
    bool    is_mil = [[options objectForKey:@"kANEFModelType"] isEqual:@"kANEFModelMIL"] &&
                  [[options objectForKey:@"kANEFNetPlistFilenameKey"] isEqual:@"model.mil"];
    bool done = is_mil ? engine_compile(model_of(given)->key, model_of(given)->folder, true, &why)
                       : fail(&why, 16, "compileModel: net.plist not found");
    return outcome(done, &why, error);
}
- (bool)loadModel:(id)given options:(id)options qos:(unsigned)qos error:(NSError **)error {
    check_call(qos, options);
    return [model_of(given) loadOrError:error];
}
- (bool)unloadModel:(id)given options:(id)options qos:(unsigned)qos error:(NSError **)error {
    (void)error;
    check_call(qos, options);
    return [model_of(given) unload];
}
- (bool)evaluateWithModel:(id)given
                  options:(id)options
                  request:(id)asked
                      qos:(unsigned)qos
                    error:(NSError **)error {
    check_call(qos, options);
    return [model_of(given) evaluate:asked error:error];
}
- (bool)compiledModelExistsFor:(id)given {
    return engine_is_cached(model_of(given)->key);
}
- (void)purgeCompiledModel:(id)given {
    engine_purge(model_of(given)->key);
}
@end

/* ---- The in-memory path ---- */

@interface _ANEInMemoryModelDescriptor : Counted {
  @public
    NSData   *text;
    NSString *identifier;
}
@end

/* As long as a SHA-256 in hex. */
static NSString *digest(uint64_t hash) {
    NSString *part = [NSString stringWithFormat:@"%016llX", (unsigned long long)hash];
    return [NSString stringWithFormat:@"%@%@%@%@", part, part, part, part];
}

@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(id)given weights:(id)weights optionsPlist:(id)options {
    (void)options;
    expect(given, [NSData class], "the MIL text");
    if (!weights) return nil;
    NSArray *paths = [[expect(weights, [NSDictionary class], "weights") allKeys]
        sortedArrayUsingSelector:@selector(compare:)];
    uint64_t hash  = 0;
    for (NSUInteger i = 0; i < [paths count]; i++) {
        NSString     *path  = [paths objectAtIndex:i];
        NSDictionary *entry = expect([weights objectForKey:path], [NSDictionary class], "a weight's entry");
        if ([entry count] == 0) return nil;
        if (![path hasPrefix:@"@model_path/"]) misuse("a weight's key does not repeat its BLOBFILE path");
        expect([entry objectForKey:@"offset"], [NSNumber class], "a weight's offset");
        NSData *data = expect([entry objectForKey:@"data"], [NSData class], "a weight's data");
        hash         = ag__hash_bytes(hash, [data bytes], [data length]);
    }
    _ANEInMemoryModelDescriptor *descriptor = [self make];
    descriptor->text                        = [given retain];
    descriptor->identifier                  = [[NSString alloc]
        initWithFormat:@"%@_%@_%@", digest(ag__hash_bytes(0, [given bytes], [given length])), digest(hash),
                       digest(0)];
    return descriptor;
}
- (void)die {
    [text release];
    [identifier release];
}
@end

@interface _ANEInMemoryModel : Counted {
    _ANEInMemoryModelDescriptor *descriptor;
    _ANEModel                   *inner;
}
@end

@implementation _ANEInMemoryModel
+ (id)inMemoryModelWithDescriptor:(id)given {
    _ANEInMemoryModel *model = [self make];
    model->descriptor        = [expect(given, [_ANEInMemoryModelDescriptor class], "the descriptor") retain];
    NSString *name           = model->descriptor->identifier;
    NSURL    *url = [NSURL fileURLWithPath:[STRING_OF(standin_folder()) stringByAppendingPathComponent:name]];
    model->inner  = [[_ANEModel modelAtURL:url key:name] retain];
    return model;
}
- (id)hexStringIdentifier {
    return descriptor->identifier;
}
- (id)modelAttributes {
    return [inner modelAttributes];
}
- (bool)compiledModelExists {
    return engine_is_cached(inner->key);
}
/* The wrapper leaves files of its own in the folder, but the compiler reads the caller's. */
- (bool)compileWithQoS:(unsigned)qos options:(id)options error:(NSError **)error {
    check_call(qos, options);
    [descriptor->text writeToFile:[NSString stringWithFormat:@"%s/net.plist", inner->folder] atomically:NO];
    [[NSData data] writeToFile:[NSString stringWithFormat:@"%s/data", inner->folder] atomically:NO];
    failure why;
    return outcome(engine_compile(inner->key, inner->folder, false, &why), &why, error);
}
- (bool)loadWithQoS:(unsigned)qos options:(id)options error:(NSError **)error {
    check_call(qos, options);
    return [inner loadOrError:error];
}
- (bool)evaluateWithQoS:(unsigned)qos options:(id)options request:(id)asked error:(NSError **)error {
    check_call(qos, options);
    if (((_ANERequest *)expect(asked, [_ANERequest class], "the request"))->events)
        misuse("shared events crash on the in-memory path");
    return [inner evaluate:asked error:error];
}
- (bool)unloadWithQoS:(unsigned)qos error:(NSError **)error {
    (void)error;
    check_call(qos, [NSDictionary dictionary]);
    return [inner unload];
}
- (void)die {
    [inner release];
    [descriptor release];
}
@end

@interface _ANEDeviceInfo : NSObject
@end

@implementation _ANEDeviceInfo
+ (bool)hasANE {
    return !settings.no_engine && !settings.virtual_machine;
}
+ (bool)isVirtualMachine {
    return settings.virtual_machine;
}
+ (unsigned)numANECores {
    return 16;
}
+ (id)aneArchitectureType {
    return [NSString stringWithFormat:@"h%ldg (stand-in)", 12 + settings.chip];
}
@end
