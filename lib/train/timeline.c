#include "base/clock.h"
#include "base/file.h"
#include "base/options.h"
#include "base/string.h"
#include "train/trainer.h"

#include <inttypes.h>
#include <stdlib.h>

void ag__timeline_note(ag__executable *exe, const char *name, double began) {
    if (exe->events.count < exe->events.capacity)
        exe->events.items[exe->events.count++] = (ag__event){name, AG__LANE_HOST, .span = {began, ag__now()}};
}

void ag__timeline_add(ag__timeline *timeline, const ag__executable *exe) {
    for (size_t i = 0; i < exe->events.count; i++) {
        const ag__event *event = &exe->events.items[i];
        size_t           index = 0;
        while (index < timeline->n_totals && strcmp(timeline->totals[index].name, event->name) != 0)
            index++;
        if (index == AG__MAX_TIMINGS) continue;
        if (index == timeline->n_totals)
            timeline->totals[timeline->n_totals++] = (ag_timing){
                .size = sizeof(ag_timing), .name = event->name, .lane = ag__lane_name(event->lane)};
        timeline->totals[index].calls++;
        timeline->totals[index].seconds += event->span[1] - event->span[0];
    }
}

int ag_trainer_timing(const ag_trainer *trainer, size_t index, ag_timing *timing) {
    if (!trainer || index >= trainer->timeline.n_totals) return 0;
    ag__result_write(timing, &trainer->timeline.totals[index], sizeof *timing);
    return 1;
}

/* Microseconds, with a dot in any locale. */
static void append_time(ag__string *text, const char *key, double seconds) {
    uint64_t nanoseconds = seconds > 0 ? (uint64_t)(seconds * 1e9) : 0;
    ag__string_printf(text, ",\"%s\":%" PRIu64 ".%03" PRIu64, key, nanoseconds / 1000, nanoseconds % 1000);
}

/* Kernel names are identifiers, so they need no escapes. */
ag_status ag_trainer_write_trace(const ag_trainer *trainer, const char *path) {
    static const char *const TRACKS[] = {"device lane", "host lane", "host lane: cblas queue"};
    if (!trainer || !path) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_write_trace: an argument is NULL");
    const ag__executable *exe  = trainer->exe;
    ag__string            text = {0};
    ag__string_printf(&text, "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[");
    for (size_t i = 0; i < AG__COUNT(TRACKS); i++)
        ag__string_printf(
            &text,
            "%s\n{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":1,\"tid\":%zu,\"args\":{\"name\":\"%s\"}}",
            i ? "," : "", i + 1, TRACKS[i]);
    for (size_t i = 0; i < exe->events.count; i++) {
        const ag__event *event = &exe->events.items[i];
        int              track = event->lane == AG__LANE_QUEUE ? 3 : event->lane == AG__LANE_HOST ? 2 : 1;
        ag__string_printf(&text, ",\n{\"name\":\"%s\",\"cat\":\"%s\",\"ph\":\"X\",\"pid\":1,\"tid\":%d",
                          event->name, ag__lane_name(event->lane), track);
        append_time(&text, "ts", event->span[0] - exe->events.items[0].span[0]);
        append_time(&text, "dur", event->span[1] - event->span[0]);
        ag__string_printf(&text, "}");
    }
    ag__string_printf(&text, "\n]}\n");
    ag_status status = text.failed ? AG__NO_MEMORY() : ag__file_write(path, text.data, text.length);
    free(text.data);
    return status;
}
