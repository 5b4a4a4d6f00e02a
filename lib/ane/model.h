/* One MIL program in the framework's hands, by either path. Every function here may block, or hang,
 * so they belong on the worker. Each retries what is known to pass by itself. */
#ifndef AG_ANE_MODEL_H
#define AG_ANE_MODEL_H

#include "ane/runtime.h"
#include "mil/emit.h"

/* Zeroed is empty. */
typedef struct ag__ane_model {
    ag__ane_path path;
    ag__object   object, client;
    char        *folder;
    bool         loaded;
} ag__ane_model;

/* Compiles, unless the system's cache has these very bytes, and loads. AG_ERR_UNSUPPORTED is a
 * program that the compiler refused, and AG_ERR_UNAVAILABLE a full pool of programs. After a failure
 * the model is empty. */
ag_status ag__ane_model_load(const ag__ane_runtime *runtime, ag__ane_path path, const ag__mil_bundle *bundle,
                             ag__ane_model *model);
/* Unloads, releases and removes the files, since a place in the pool needs the first two. */
void ag__ane_model_unload(const ag__ane_runtime *runtime, ag__ane_model *model);

ag_status  ag__ane_model_evaluate(const ag__ane_runtime *runtime, const ag__ane_model *model,
                                  ag__object request);
ag__object ag__ane_model_attributes(const ag__ane_runtime *runtime,
                                    const ag__ane_model   *model); /* in a pool */

#endif
