/* Trains a model on given windows, and writes what PyTorch is to be compared with.
 *
 * usage: dump_training MODEL FOLDER STEPS WINDOWS SEQ [SETTING=VALUE]...
 * FOLDER/windows has int32 [STEPS][tokens, targets][WINDOWS][SEQ]. The first step's gradients go to
 * FOLDER/<name>.gradient and the last weights to FOLDER/<name>.weights, as fp32; the losses to stdout. */
#include <anegrad/anegrad.h>
#include <anegrad/kernel.h>

#include "base/file.h"
#include "base/string.h"
#include "device/device.h"
#include "ir/expand.h"

#include <stdio.h>
#include <stdlib.h>

extern const ag_node_type geglu_node; /* the example's, which a config may name */

static void check(ag_status status) {
    if (status == AG_OK) return;
    fprintf(stderr, "%s\n", ag_last_error());
    exit(1);
}

static const char *setting(char **words, const char *name, const char *fallback) {
    for (; *words; words++)
        if (strncmp(*words, name, strlen(name)) == 0 && (*words)[strlen(name)] == '=')
            return *words + strlen(name) + 1;
    return fallback;
}

static size_t number(const char *text) {
    return strtoul(text, NULL, 10);
}

/* The ANE's form of each kernel, in the CPU's exact arithmetic. The functions live until the program ends. */
enum { MAX_FUNCS = 64 };
static ag__device_ops plain_ops, expanding_ops;
static ag__func      *expanded[MAX_FUNCS];

static ag_status compile_expanded(ag_device *device, const ag__func *const *funcs, size_t count,
                                  ag__kernel **kernels) {
    for (size_t i = 0; i < count && i < MAX_FUNCS; i++)
        AG__TRY(ag__expand(funcs[i], &expanded[i]));
    return plain_ops.compile(device, (const ag__func *const *)expanded, ag__min(count, MAX_FUNCS), kernels);
}

static void expand_kernels(ag_device *device) {
    expanding_ops = plain_ops      = *device->ops;
    expanding_ops.compile          = compile_expanded;
    device->ops                    = &expanding_ops;
    device->traits.primitives_only = true;
}

/* With a trainer, the gradients. */
static void dump(const char *folder, const ag_model *model, const ag_trainer *trainer) {
    const char *name;
    for (size_t i = 0; (name = ag_model_param_name(model, i)); i++) {
        size_t    count  = ag_model_param_size(model, name);
        float    *values = malloc(count * sizeof *values);
        char     *path   = ag__format("%s/%s.%s", folder, name, trainer ? "gradient" : "weights");
        ag_status status = trainer ? ag_trainer_read_gradient(trainer, name, values, count)
                                   : ag_model_read_param(model, name, values, count);
        FILE     *file = status == AG_OK ? fopen(path, "wb") : NULL; /* a frozen parameter has no gradient */
        if (file) {
            fwrite(values, sizeof *values, count, file);
            fclose(file);
        }
        free(path);
        free(values);
    }
}

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    char **settings  = argv + 6;
    size_t n_windows = number(argv[4]), size_bytes;
    char  *windows, *path = ag__format("%s/windows", argv[2]);
    check(ag__file_read(path, 1 << 30, &windows, &size_bytes));
    free(path);

    ag_device_options  device_options = {.size      = sizeof device_options,
                                         .name      = "cpu",
                                         .precision = setting(settings, "precision", "fp32"),
                                         .isa       = setting(settings, "isa", NULL),
                                         .threads   = number(setting(settings, "threads", "2")),
                                         .dw        = setting(settings, "dw", NULL),
                                         .weights   = setting(settings, "weights", NULL),
                                         .norm      = setting(settings, "norm", NULL)};
    ag_model_options   model_options  = {.size    = sizeof model_options,
                                         .adapter = setting(settings, "adapter", NULL)};
    ag_trainer_options options        = {.size          = sizeof options,
                                         .seq           = number(argv[5]),
                                         .batch         = number(setting(settings, "batch", argv[4])),
                                         .steps         = number(argv[3]),
                                         .warmup        = 3,
                                         .learning_rate = 1e-3,
                                         .recompute     = number(setting(settings, "recompute", "0"))};
    ag_device         *device;
    ag_model          *model;
    ag_trainer        *trainer;
    check(ag_device_create(&device_options, &device));
    if (setting(settings, "expand", NULL)) expand_kernels(device);
    ag_registry *registry;
    check(ag_registry_create(&registry));
    check(ag_registry_add(registry, &geglu_node));
    model_options.registry = registry;
    check(ag_model_load(device, argv[1], &model_options, &model));
    ag_registry_destroy(registry);
    check(ag_trainer_create(model, &options, &trainer));
    for (size_t step = 0, count = n_windows * options.seq; step < options.steps; step++) {
        const int32_t *tokens = (const int32_t *)(void *)windows + 2 * step * count;
        ag_step_result result = AG_INIT(ag_step_result);
        check(ag_trainer_step(trainer, n_windows, tokens, tokens + count, &result));
        printf("%.9g\n", result.loss);
        if (step == 0) dump(argv[2], model, trainer);
    }
    dump(argv[2], model, NULL);
    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    free(windows);
    return 0;
}
