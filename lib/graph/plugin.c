/* Plug-ins: shared libraries that add node types and families to a registry. */
#include "graph/registry.h"

#include "base/file.h"
#include "base/string.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Every symbol is bound now, so that a plug-in for a later release fails here and not in a training step. */
static ag_status open_library(const char *path, void **library) {
    if (!ag__is_file(path))
        return AG__FAIL(AG_ERR_FILE, "%s: the plug-in %s", path,
                        ag__is_folder(path) ? "is a folder" : "does not exist");
    char *explicit =
        ag__format("%s%s", strchr(path, '/') ? "" : "./", path); /* no search of system folders */
    if (!explicit) return AG__NO_MEMORY();
    *library = dlopen(explicit, RTLD_NOW | RTLD_LOCAL);
    free(explicit);
    return *library ? AG_OK : AG__FAIL(AG_ERR_FILE, "%s: cannot be loaded as a plug-in: %s", path, dlerror());
}

ag_status ag_registry_load_plugin(ag_registry *registry, const char *path) {
    if (!registry || !path)
        return AG__FAIL(AG_ERR_INVALID, "ag_registry_load_plugin: the registry or the path is NULL");
    void *library;
    AG__TRY(open_library(path, &library));
    void *symbol = dlsym(library, "ag_plugin_register");
    if (!symbol) {
        dlclose(library);
        return AG__FAIL(AG_ERR_FILE,
                        "%s: is no plug-in: it does not export ag_status ag_plugin_register(ag_registry *)",
                        path);
    }
    ag_status (*add_all)(ag_registry *);
    memcpy((void *)&add_all, (const void *)&symbol, sizeof add_all);

    /* The library is never closed, since models keep its callbacks after the registry has gone. */
    size_t n_types = registry->types.count, n_families = registry->families.count;
    ag__set_error("it gave no reason");
    ag_status status = add_all(registry);
    if (status != AG_OK) {
        registry->types.count    = n_types;
        registry->families.count = n_families;
        return AG__CONTEXT(status, "%s: the plug-in's ag_plugin_register failed", path);
    }
    if (registry->types.count > n_types || registry->families.count > n_families) return AG_OK;
    return AG__FAIL(AG_ERR_FILE, "%s: the plug-in adds no node type and no family", path);
}
