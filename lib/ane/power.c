#include "ane/power.h"

#include "base/memory.h"

#include <string.h>

#define IO_REPORT "/usr/lib/libIOReport.dylib"

/* Core Foundation's strings, arrays and dictionaries are Foundation's too. */
typedef struct meter {
    ag__object (*copy_channels)(ag__object group, ag__object subgroup, uint64_t, uint64_t, uint64_t);
    ag__object (*subscribe)(void *, ag__object channels, ag__object *subscribed, uint64_t, ag__object);
    ag__object (*sample)(ag__object subscription, ag__object subscribed, ag__object);
    ag__object (*subtract)(ag__object before, ag__object after, ag__object);
    ag__object (*channel_name)(ag__object channel);
    ag__object (*channel_unit)(ag__object channel);
    int64_t (*channel_value)(ag__object channel, void *unused);
    ag__object channels, subscription, subscribed, before, after, change; /* owned */
} meter;

static ag_status no_counter(void) {
    return AG__FAIL(AG_ERR_UNAVAILABLE, "IOReport has no energy counter for the Neural Engine");
}

static ag_status start(const ag__ane_runtime *runtime, meter *self) {
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportCopyChannelsInGroup", &self->copy_channels));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportCreateSubscription", &self->subscribe));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportCreateSamples", &self->sample));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportCreateSamplesDelta", &self->subtract));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportChannelGetChannelName", &self->channel_name));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportChannelGetUnitLabel", &self->channel_unit));
    AG__TRY(ag__ane_runtime_find(IO_REPORT, "IOReportSimpleGetIntegerValue", &self->channel_value));
    self->channels = self->copy_channels(ag__ns_string(runtime, "Energy Model"), NULL, 0, 0, 0);
    if (self->channels)
        self->subscription = self->subscribe(NULL, self->channels, &self->subscribed, 0, NULL);
    if (self->subscription && self->subscribed)
        self->before = self->sample(self->subscription, self->subscribed, NULL);
    return self->before ? AG_OK : no_counter();
}

/* "ANE", "ANE0", or "ANE0_1" on an Ultra; not the channels that merely start that way. */
static bool is_engine(const char *name) {
    return name && strncmp(name, "ANE", 3) == 0 && name[3 + strspn(name + 3, "0123456789_")] == '\0';
}

static double joules_per(const char *unit) {
    if (unit && strncmp(unit, "uJ", 2) == 0) return 1e-6;
    if (unit && strncmp(unit, "nJ", 2) == 0) return 1e-9;
    return 1e-3;
}

static ag_status finish(const ag__ane_runtime *runtime, meter *self, double *joules) {
    self->after = self->sample(self->subscription, self->subscribed, NULL);
    if (self->after) self->change = self->subtract(self->before, self->after, NULL);
    ag__object channels = ag__ns_get(runtime, self->change, "IOReportChannels");
    *joules             = 0;
    for (size_t i = 0; i < ag__ns_count(runtime, channels); i++) {
        ag__object channel = ag__ns_at(runtime, channels, i);
        if (!is_engine(ag__ns_text(runtime, self->channel_name(channel)))) continue;
        double scale = joules_per(ag__ns_text(runtime, self->channel_unit(channel)));
        *joules += scale * (double)self->channel_value(channel, NULL);
    }
    return *joules > 0 ? AG_OK : no_counter();
}

ag_status ag__ane_energy(const ag__ane_runtime *runtime, ag_status (*work)(void *user), void *user,
                         double *joules) {
    meter     self   = {0};
    void     *pool   = runtime->pool_push();
    ag_status status = start(runtime, &self);
    if (status == AG_OK) status = work(user);
    if (status == AG_OK) status = finish(runtime, &self, joules);
    ag__object owned[] = {self.change,     self.after,        self.before,
                          self.subscribed, self.subscription, self.channels};
    for (size_t i = 0; i < AG__COUNT(owned); i++)
        if (owned[i]) runtime->cf_release(owned[i]);
    runtime->pool_pop(pool);
    return status;
}
