/* What the stand-in's Objective-C files share. */
#import <Foundation/Foundation.h>

#include "standin/internal.h"

/* The framework's objects are counted. A dead one keeps its memory, so that its next use is reported. */
@interface Counted : NSObject {
  @public
    long     references;
    Counted *nextDead;
}
+ (id)make; /* +0 */
- (void)die;
@end

/* Aborts unless the object is alive and of that class, as an uncaught exception would. */
id expect(id object, Class kind, const char *what);

#define NUMBER_OF(value) [NSNumber numberWithUnsignedLong:(value)]
#define STRING_OF(text) [NSString stringWithUTF8String:(text)]

/* ---- events.m ---- */

id   metal_device(void);     /* +1 */
void events_wait(id events); /* for all that an _ANESharedEvents waits on */
void events_signal(id events);

NSDictionary *attributes_of(const program *loaded); /* empty for NULL */
