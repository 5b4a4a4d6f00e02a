/* The engine's own use of events follows incoai/splash: the client path, a request for each evaluation, and a
 * completion handler. */
#include "ane/share.h"

#include "ane/ane.h"

#include <pthread.h>
#include <stdio.h>

typedef bool (*event_wait)(ag__object, void *, uint64_t value, uint64_t timeout_ms);
typedef void (*event_set)(ag__object, void *, uint64_t value);
typedef ag__object (*wait_factory)(ag__object, void *, uint64_t value, ag__object event, uint64_t type);
typedef ag__object (*signal_factory)(ag__object, void *, uint64_t value, uint32_t symbol, int64_t type,
                                     ag__object event);
typedef ag__object (*events_factory)(ag__object, void *, ag__object signals, ag__object waits);
typedef void (*takes_block)(ag__object, void *, const void *block);

static ag_status require_engine(const ag_device *device) {
    if (ag__ane_of(device)) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "surfaces and events need the Neural Engine, and the device is %s",
                    device->name);
}

ag_status ag__ane_import_surface(ag_device *device, void *surface, size_t size_bytes, ag__buffer *buffer) {
    AG__TRY(require_engine(device));
    return ag__surface_import(&ag__ane_of(device)->runtime, surface, size_bytes, buffer);
}

/* ---- Events on the host ---- */

ag_status ag__ane_require_events(ag_device *device, const ag__ane_events *events) {
    AG__TRY(require_engine(device));
    const ag__ane_runtime *runtime = &ag__ane_of(device)->runtime;
    if (events->wait && !ag__responds_to(runtime, events->wait, AG__MSG_EVENT_WAIT))
        return AG__FAIL(AG_ERR_INVALID, "the event to wait for is not an MTLSharedEvent");
    if (events->signal && !ag__responds_to(runtime, events->signal, AG__MSG_EVENT_SET))
        return AG__FAIL(AG_ERR_INVALID, "the event to signal is not an MTLSharedEvent");
    return AG_OK;
}

bool ag__ane_event_reaches(const ag__ane_runtime *runtime, void *event, uint64_t value, double timeout_s) {
    void *pool = runtime->pool_push();
    bool  reached =
        AG__SEND(runtime, event_wait, event, AG__MSG_EVENT_WAIT, value, (uint64_t)(1000 * timeout_s));
    runtime->pool_pop(pool);
    return reached;
}

void ag__ane_event_set(const ag__ane_runtime *runtime, void *event, uint64_t value) {
    void *pool = runtime->pool_push();
    AG__SEND(runtime, event_set, event, AG__MSG_EVENT_SET, value);
    runtime->pool_pop(pool);
}

static ag_status run_from_host(ag__ane *ane, ag__call *call, const ag__ane_events *events) {
    double timeout_s = ane->runtime.timeout_s, times[2];
    if (events->wait && !ag__ane_event_reaches(&ane->runtime, events->wait, events->wait_value, timeout_s))
        return AG__FAIL(AG_ERR_DEVICE, "the event did not reach %llu within %ld s",
                        (unsigned long long)events->wait_value, (long)timeout_s);
    AG__TRY(ane->device->ops->submit(ane->device, call, times));
    return ane->device->ops->wait(ane->device, call);
}

/* ---- Events on the engine ---- */

/* A block, laid out as clang's block ABI has it. The framework copies `size_bytes` of it. */
typedef struct block_descriptor {
    unsigned long reserved, size_bytes;
} block_descriptor;

typedef struct completion {
    const ag__ane_runtime *runtime;
    pthread_mutex_t        guard;
    pthread_cond_t         changed;
    bool                   is_done, succeeded;
    char                   message[AG__MESSAGE_BYTES];
} completion;

typedef struct handler_block {
    void *isa;
    int   flags, reserved;
    void (*invoke)(struct handler_block *self, bool succeeded, ag__object error);
    const block_descriptor *descriptor;
    completion             *done;
} handler_block;

/* On any thread, and perhaps before the evaluation has returned. */
static void complete(handler_block *block, bool succeeded, ag__object error) {
    completion *done = block->done;
    void       *pool = done->runtime->pool_push();
    if (!succeeded) ag__ns_error(done->runtime, error, "evaluating");
    done->runtime->pool_pop(pool);
    pthread_mutex_lock(&done->guard);
    if (!succeeded) snprintf(done->message, sizeof done->message, "%s", ag_last_error());
    done->succeeded = succeeded;
    done->is_done   = true;
    pthread_cond_signal(&done->changed);
    pthread_mutex_unlock(&done->guard);
}

static ag__object shared_events(const ag__ane_runtime *runtime, const ag__ane_events *events) {
    ag__object wait = NULL, signal = NULL;
    if (events->wait)
        wait = AG__SEND_CLASS(runtime, wait_factory, AG__MSG_WAIT_EVENT, events->wait_value, events->wait, 0);
    if (events->signal)
        signal = AG__SEND_CLASS(runtime, signal_factory, AG__MSG_SIGNAL_EVENT, events->signal_value, 0, 0,
                                events->signal);
    if (!wait != !events->wait || !signal != !events->signal) return NULL;
    return AG__SEND_CLASS(runtime, events_factory, AG__MSG_SHARED_EVENTS,
                          ag__ns_array(runtime, &signal, !!signal), ag__ns_array(runtime, &wait, !!wait));
}

/* On the worker, whose stack outlives a handler that comes late, since the job waits for it. */
static ag_status evaluate_between_events(void *subject) {
    static const block_descriptor DESCRIPTOR = {0, sizeof(handler_block)};
    const ag__ane_binding        *binding    = subject;
    const ag__ane_runtime        *runtime    = &binding->ane->runtime;
    completion                    done       = {
                                 .runtime = runtime, .guard = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    handler_block block = {runtime->stack_block_class, 0, 0, complete, &DESCRIPTOR, &done};

    void      *pool    = runtime->pool_push();
    ag__object events  = shared_events(runtime, &binding->events);
    ag__object request = events ? ag__ane_binding_request(binding, events) : NULL;
    ag_status status = request ? AG_OK : AG__FAIL(AG_ERR_DEVICE, "the framework gave no request with events");
    if (status == AG_OK) {
        AG__SEND(runtime, takes_block, request, AG__MSG_SET_HANDLER, &block);
        status = ag__ane_model_evaluate(runtime, &binding->program->model, request);
    }
    pthread_mutex_lock(&done.guard);
    while (status == AG_OK && !done.is_done)
        pthread_cond_wait(&done.changed, &done.guard);
    pthread_mutex_unlock(&done.guard);
    runtime->pool_pop(pool);
    pthread_cond_destroy(&done.changed);
    pthread_mutex_destroy(&done.guard);
    return status != AG_OK || done.succeeded ? status : AG__FAIL(AG_ERR_DEVICE, "%s", done.message);
}

const char *ag__ane_why_host_waits(const ag__ane *ane, const ag__call *call, const ag__ane_events *events) {
    static const ag__message NEEDED[] = {AG__MSG_REQUEST_WITH_EVENTS, AG__MSG_SET_HANDLER, AG__MSG_WAIT_EVENT,
                                         AG__MSG_SIGNAL_EVENT, AG__MSG_SHARED_EVENTS};
    const ag__ane_runtime   *runtime  = &ane->runtime;
    if (!ag__ane_runs_on_engine(ane, call)) return "the kernel runs on the CPU";
    if (call->checks_left) return "the kernel has yet to be checked on real data";
    if (ane->events_have_failed) return "a request with events has failed";
    if (call->binding->program->path != AG__CLIENT_PATH) return "events need the client path";
    for (size_t i = 0; i < AG__ANE_MAX_PORTS; i++)
        if (call->binding->staged[i]) return "a port is copied by the host";
    for (size_t i = 0; i < AG__COUNT(NEEDED); i++)
        if (!ag__can_send(runtime, NEEDED[i]) || !runtime->stack_block_class)
            return "the framework lacks a method";
    if ((events->wait && !ag__responds_to(runtime, events->wait, AG__MSG_EVENT_PORT)) ||
        (events->signal && !ag__responds_to(runtime, events->signal, AG__MSG_EVENT_PORT)))
        return "an event has no port, as under Metal's validation layer";
    return NULL;
}

/* Sets *has_run unless the host is to run the call after all. */
static ag_status run_from_engine(ag__ane *ane, ag__call *call, const ag__ane_events *events, bool *has_run) {
    AG__TRY(ag__ane_drain(ane));
    if (ag__ane_runs_on_engine(ane, call)) AG__TRY(ag__ane_binding_prepare(call->binding));
    if (ag__ane_why_host_waits(ane, call, events)) return AG_OK;
    call->binding->events = *events;
    ag_status status      = ag__ane_worker_run(
             &ane->worker, (ag__ane_job){evaluate_between_events, call->binding, ane->runtime.timeout_s, NULL});
    *has_run = status == AG_OK;
    if (status == AG_OK) return AG_OK;
    if (ane->worker.hung) { /* the request may still write to the caller's surfaces, so this run is lost */
        ag__ane_binding_abandon(call->binding);
        ag__prefix_error("waiting for an event and running");
        ag__ane_give_up(ane, call->kernel->func->name, status);
        return AG__FAIL(AG_ERR_DEVICE, "%s", ane->failure);
    }
    ane->events_have_failed = true;
    ag__notice(&ane->device->log, "the host waits for events from now on: %s", ag_last_error());
    return AG_OK;
}

ag_status ag__ane_run_between_events(ag_device *device, ag__call *call, const ag__ane_events *events) {
    ag__ane  *ane     = ag__ane_of(device);
    bool      has_run = false;
    ag_status status  = call ? run_from_engine(ane, call, events, &has_run) : AG_OK;
    if (has_run) return AG_OK;
    if (call && status == AG_OK) status = run_from_host(ane, call, events);
    if (events->signal) ag__ane_event_set(&ane->runtime, events->signal, events->signal_value);
    return status;
}
