#include "ane/model.h"

#include "ane/process.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { QOS_DEFAULT = 21, SERVICE_REST_S = 15 };
enum { CODE_CANCELLED = 34, CODE_NO_RESOURCES = 54, CODE_SERVICE_DIED = 4097 };
enum { COMPILE_TRIES = 2, LOAD_TRIES = 8, EVALUATE_TRIES = 9 };

/* The client takes the quality of service after the options, and the in-memory model before them. */
typedef bool (*client_step)(ag__object, void *, ag__object model, ag__object options, uint32_t, ag__object *);
typedef bool (*client_run)(ag__object, void *, ag__object model, ag__object options, ag__object request,
                           uint32_t, ag__object *);
typedef void (*client_purge)(ag__object, void *, ag__object model);
typedef bool (*memory_step)(ag__object, void *, uint32_t, ag__object options, ag__object *);
typedef bool (*memory_run)(ag__object, void *, uint32_t, ag__object options, ag__object request,
                           ag__object *);
typedef bool (*memory_unload)(ag__object, void *, uint32_t, ag__object *);
typedef ag__object (*url_factory)(ag__object, void *, ag__object path, bool is_folder);
typedef ag__object (*model_factory)(ag__object, void *, ag__object url, ag__object key);
typedef ag__object (*descriptor_factory)(ag__object, void *, ag__object text, ag__object weights, ag__object);

/* ---- Making the model object and its folder ---- */

/* The cache goes by the key alone, so the key covers every byte. */
static uint64_t hash_bundle(uint64_t hash, const ag__mil_bundle *bundle) {
    hash = ag__hash_bytes(hash, bundle->text, bundle->length);
    for (size_t i = 0; i < bundle->files.list.count; i++) {
        const ag__string *contents = &bundle->files.list.items[i].contents;
        hash                       = ag__hash_bytes(hash, contents->data, contents->length);
    }
    return hash;
}

static ag_status make_client_model(const ag__ane_runtime *runtime, const ag__mil_bundle *bundle,
                                   ag__ane_model *model) {
    char key[33], name[sizeof AG__ANE_PROGRAMS_FOLDER + sizeof key];
    snprintf(key, sizeof key, "%016" PRIx64 "%016" PRIx64, hash_bundle(1, bundle), hash_bundle(2, bundle));
    snprintf(name, sizeof name, AG__ANE_PROGRAMS_FOLDER "/%s", key);
    AG__TRY(ag__temporary_path(runtime, name, &model->folder));
    AG__TRY(ag__mil_bundle_write(bundle, model->folder));
    ag__object folder = ag__ns_string(runtime, model->folder);
    ag__object url    = folder ? AG__SEND_CLASS(runtime, url_factory, AG__MSG_URL, folder, true) : NULL;
    model->client     = ag__retain(runtime, AG__SEND_CLASS(runtime, ag__gives_object, AG__MSG_CLIENT));
    if (url && model->client)
        model->object = ag__retain(runtime, AG__SEND_CLASS(runtime, model_factory, AG__MSG_CLIENT_MODEL, url,
                                                           ag__ns_string(runtime, key)));
    return model->object ? AG_OK : AG__FAIL(AG_ERR_DEVICE, "the framework gave no client or no model");
}

/* {"@model_path/<file>": {"offset": 0, "data": <the whole file>}}, and empty rather than nil. */
static ag__object weights_dictionary(const ag__ane_runtime *runtime, const ag__mil_bundle *bundle) {
    ag__object weights = ag__ns_dictionary(runtime);
    for (size_t i = 0; i < bundle->files.list.count; i++) {
        const ag__mil_file *file  = &bundle->files.list.items[i];
        ag__object          entry = ag__ns_dictionary(runtime);
        ag__object          data  = ag__ns_data(runtime, file->contents.data, file->contents.length);
        if (!data) return NULL;
        char key[256];
        snprintf(key, sizeof key, AG__MIL_PATH_PREFIX "%s", file->path);
        ag__ns_set(runtime, entry, "offset", ag__ns_number(runtime, 0));
        ag__ns_set(runtime, entry, "data", data);
        ag__ns_set(runtime, weights, key, entry);
    }
    return weights;
}

/* Despite its name, this class compiles from files, in a folder named by its identifier. */
static ag_status make_memory_model(const ag__ane_runtime *runtime, const ag__mil_bundle *bundle,
                                   ag__ane_model *model) {
    ag__object text    = ag__ns_data(runtime, bundle->text, bundle->length);
    ag__object weights = weights_dictionary(runtime, bundle);
    if (!text || !weights) return AG__NO_MEMORY();
    ag__object descriptor =
        AG__SEND_CLASS(runtime, descriptor_factory, AG__MSG_MEMORY_DESCRIPTOR, text, weights, NULL);
    if (descriptor)
        model->object =
            ag__retain(runtime, AG__SEND_CLASS(runtime, ag__maps_object, AG__MSG_MEMORY_MODEL, descriptor));
    if (!model->object) return AG__FAIL(AG_ERR_DEVICE, "the framework gave no descriptor or no model");
    const char *name =
        ag__ns_text(runtime, AG__SEND(runtime, ag__gives_object, model->object, AG__MSG_MEMORY_IDENTIFIER));
    /* The folder is removed later, so its name must not lead anywhere else. */
    if (!name || strlen(name) < 16 || strpbrk(name, "/."))
        return AG__FAIL(AG_ERR_DEVICE, "the model's identifier is not a hash");
    AG__TRY(ag__temporary_path(runtime, name, &model->folder));
    return ag__mil_bundle_write(bundle, model->folder);
}

/* ---- Compiling and loading ---- */

static bool is_cached(const ag__ane_runtime *runtime, const ag__ane_model *model) {
    if (model->path == AG__MEMORY_PATH)
        return ag__can_send(runtime, AG__MSG_MEMORY_IS_CACHED) &&
               AG__SEND(runtime, ag__gives_flag, model->object, AG__MSG_MEMORY_IS_CACHED);
    return ag__can_send(runtime, AG__MSG_CLIENT_IS_CACHED) &&
           AG__SEND(runtime, ag__tests_object, model->client, AG__MSG_CLIENT_IS_CACHED, model->object);
}

static bool send_compile(const ag__ane_runtime *runtime, const ag__ane_model *model, ag__object *error) {
    ag__object options = ag__ns_dictionary(runtime);
    if (model->path == AG__MEMORY_PATH)
        return AG__SEND(runtime, memory_step, model->object, AG__MSG_MEMORY_COMPILE, QOS_DEFAULT, options,
                        error);
    ag__ns_set(runtime, options, "kANEFModelType", ag__ns_string(runtime, "kANEFModelMIL"));
    ag__ns_set(runtime, options, "kANEFNetPlistFilenameKey", ag__ns_string(runtime, "model.mil"));
    return AG__SEND(runtime, client_step, model->client, AG__MSG_CLIENT_COMPILE, model->object, options,
                    QOS_DEFAULT, error);
}

static bool send_load(const ag__ane_runtime *runtime, const ag__ane_model *model, ag__object *error) {
    ag__object options = ag__ns_dictionary(runtime);
    if (model->path == AG__MEMORY_PATH)
        return AG__SEND(runtime, memory_step, model->object, AG__MSG_MEMORY_LOAD, QOS_DEFAULT, options,
                        error);
    return AG__SEND(runtime, client_step, model->client, AG__MSG_CLIENT_LOAD, model->object, options,
                    QOS_DEFAULT, error);
}

/* A failed compile can take the compiler's service down, which then needs about 15 s. Failures that come
 * closer together than that stall the service for the whole machine. */
static ag_status compile(const ag__ane_runtime *runtime, const ag__ane_model *model) {
    for (int try = 1;; try++) {
        ag__object error = NULL;
        if (send_compile(runtime, model, &error)) return AG_OK;
        bool has_died = ag__ns_error(runtime, error, "compiling") == CODE_SERVICE_DIED;
        if (ag__ane_record_failed_compile() < 2 * SERVICE_REST_S || has_died)
            ag__ane_runtime_pause(runtime, SERVICE_REST_S);
        if (!has_died || try == COMPILE_TRIES) return AG_ERR_UNSUPPORTED;
    }
}

/* The pool is the whole machine's, and a process that has ended keeps its places for up to 7 s. */
static ag_status load(const ag__ane_runtime *runtime, ag__ane_model *model) {
    for (int try = 1;; try++) {
        ag__object error = NULL;
        model->loaded    = send_load(runtime, model, &error);
        if (model->loaded) return AG_OK;
        bool is_full = ag__ns_error(runtime, error, "loading") == CODE_NO_RESOURCES ||
                       strstr(ag_last_error(), "0x50004") || strstr(ag_last_error(), "no ANE resources");
        if (!is_full) return AG_ERR_DEVICE;
        if (try == LOAD_TRIES)
            return AG__CONTEXT(AG_ERR_UNAVAILABLE, "the machine's pool of programs is full");
        ag__ane_runtime_pause(runtime, 0.05 * (1 << try));
    }
}

static ag_status compile_and_load(const ag__ane_runtime *runtime, ag__ane_model *model) {
    if (is_cached(runtime, model)) {
        ag_status status = load(runtime, model);
        if (status != AG_ERR_DEVICE) return status;
        if (model->path == AG__CLIENT_PATH && ag__can_send(runtime, AG__MSG_CLIENT_PURGE))
            AG__SEND(runtime, client_purge, model->client, AG__MSG_CLIENT_PURGE, model->object);
    }
    AG__TRY(compile(runtime, model));
    return load(runtime, model);
}

ag_status ag__ane_model_load(const ag__ane_runtime *runtime, ag__ane_path path, const ag__mil_bundle *bundle,
                             ag__ane_model *model) {
    *model           = (ag__ane_model){.path = path};
    void     *pool   = runtime->pool_push();
    ag_status status = path == AG__CLIENT_PATH ? make_client_model(runtime, bundle, model)
                                               : make_memory_model(runtime, bundle, model);
    if (status == AG_OK) status = compile_and_load(runtime, model);
    runtime->pool_pop(pool);
    if (status != AG_OK) ag__ane_model_unload(runtime, model);
    return status;
}

void ag__ane_model_unload(const ag__ane_runtime *runtime, ag__ane_model *model) {
    void      *pool  = runtime->pool_push();
    ag__object error = NULL;
    if (model->loaded && model->path == AG__MEMORY_PATH)
        AG__SEND(runtime, memory_unload, model->object, AG__MSG_MEMORY_UNLOAD, QOS_DEFAULT, &error);
    else if (model->loaded)
        AG__SEND(runtime, client_step, model->client, AG__MSG_CLIENT_UNLOAD, model->object,
                 ag__ns_dictionary(runtime), QOS_DEFAULT, &error);
    runtime->pool_pop(pool);
    ag__release(runtime, model->object);
    ag__release(runtime, model->client);
    if (model->folder) ag__ane_remove_folder(model->folder);
    free(model->folder);
    *model = (ag__ane_model){0};
}

/* ---- Running ---- */

static bool send_evaluate(const ag__ane_runtime *runtime, const ag__ane_model *model, ag__object request,
                          ag__object *error) {
    ag__object options = ag__ns_dictionary(runtime);
    if (model->path == AG__MEMORY_PATH)
        return AG__SEND(runtime, memory_run, model->object, AG__MSG_MEMORY_EVALUATE, QOS_DEFAULT, options,
                        request, error);
    return AG__SEND(runtime, client_run, model->client, AG__MSG_CLIENT_EVALUATE, model->object, options,
                    request, QOS_DEFAULT, error);
}

/* A request that arrives while the engine powers up or down is cancelled without having run. */
ag_status ag__ane_model_evaluate(const ag__ane_runtime *runtime, const ag__ane_model *model,
                                 ag__object request) {
    for (int try = 1;; try++) {
        void      *pool      = runtime->pool_push();
        ag__object error     = NULL;
        bool       done      = send_evaluate(runtime, model, request, &error);
        bool       cancelled = !done && (ag__ns_error(runtime, error, "evaluating") == CODE_CANCELLED ||
                                   strstr(ag_last_error(), "cancelled"));
        runtime->pool_pop(pool);
        if (done) return AG_OK;
        if (!cancelled || try == EVALUATE_TRIES) return AG_ERR_DEVICE;
        ag__ane_runtime_pause(runtime, 0.003 * try);
    }
}

ag__object ag__ane_model_attributes(const ag__ane_runtime *runtime, const ag__ane_model *model) {
    ag__message getter =
        model->path == AG__MEMORY_PATH ? AG__MSG_MEMORY_ATTRIBUTES : AG__MSG_CLIENT_ATTRIBUTES;
    return AG__SEND(runtime, ag__gives_object, model->object, getter);
}
