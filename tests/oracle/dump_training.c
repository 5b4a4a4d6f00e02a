/* Trains a model on given windows, and writes what PyTorch is to be compared with.
 *
 * usage: dump_training MODEL FOLDER STEPS WINDOWS SEQ [SETTING=VALUE]...
 * FOLDER/windows has int32 [STEPS][tokens, targets][WINDOWS][SEQ]. The first step's gradients go to
 * FOLDER/<name>.gradient and the last weights to FOLDER/<name>.weights, as fp32; the losses to stdout.
 *
 * With open=N, the windows go through the open step as N batches of trimmed examples, with the weights in
 * FOLDER/weights. The forward pass's results then go to FOLDER/forward.*. Under MPI, the ranks share the
 * windows. */
#include <anegrad/anegrad.h>
#include <anegrad/kernel.h>

#include "base/file.h"
#include "base/string.h"
#include "device/device.h"
#include "dump.h"
#include "ir/expand.h"
#include "model/model.h"

#ifdef WITH_MPI
#include <anegrad/mpi.h>
#endif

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
enum { MAX_FUNCS = 256 };
static ag__device_ops plain_ops, expanding_ops;
static ag__func      *expanded[MAX_FUNCS];
static size_t         n_expanded;

static ag_status compile_expanded(ag_device *device, const ag__func *const *funcs, size_t count,
                                  ag__kernel **kernels) {
    if (n_expanded + count > MAX_FUNCS) abort();
    for (size_t i = 0; i < count; i++)
        AG__TRY(ag__expand(funcs[i], &expanded[n_expanded++]));
    return plain_ops.compile(device, (const ag__func *const *)expanded + n_expanded - count, count, kernels);
}

static void expand_kernels(ag_device *device) {
    expanding_ops = plain_ops      = *device->ops;
    expanding_ops.compile          = compile_expanded;
    device->ops                    = &expanding_ops;
    device->traits.primitives_only = true;
}

static void *read_file(const char *folder, const char *name) {
    size_t size_bytes;
    char  *data, *path = ag__format("%s/%s", folder, name);
    check(ag__file_read(path, 1 << 30, &data, &size_bytes));
    free(path);
    return data;
}

static void dump_forward(const char *folder, ag_model *model, const ag_batch *batch, size_t n_tokens) {
    size_t             vocab_size = ag_model_vocab_size(model), hidden_size = model->graph->hidden_size;
    float             *all = calloc((n_tokens + 1) * (1 + vocab_size + hidden_size), sizeof *all);
    ag_forward_options out = {sizeof out,         all,
                              all + n_tokens,     all + n_tokens * (1 + vocab_size),
                              .hidden_layers = 1, .max_tokens = 100};
    check(ag_model_forward(model, batch, &out));
    dump_floats(folder, "forward", "log_probs", out.log_probs, n_tokens);
    dump_floats(folder, "forward", "logits", out.logits, n_tokens * vocab_size);
    dump_floats(folder, "forward", "hidden", out.hidden, n_tokens * hidden_size);
    free(all);
}

/* Some windows, as [n_windows][seq]. */
typedef struct windows {
    size_t   n_windows, seq;
    int32_t *tokens, *targets;
    float   *weights;
} windows;

static windows part_of(windows all, size_t index, size_t n_parts) {
    size_t first = all.n_windows * index / n_parts, end = all.n_windows * (index + 1) / n_parts,
           at = first * all.seq;
    return (windows){end - first, all.seq, all.tokens + at, all.targets + at,
                     all.weights ? all.weights + at : NULL};
}

/* Closes up the padding in place. */
static void backward(const char *folder, ag_model *model, ag_trainer *trainer, windows w) {
    size_t *lengths = calloc(w.n_windows + 1, sizeof *lengths), n_tokens = 0;
    for (size_t row = 0; row < w.n_windows; n_tokens += lengths[row++]) {
        for (size_t i = 0; i < w.seq; i++)
            if (w.targets[row * w.seq + i] != AG_NO_TARGET) lengths[row] = i + 1;
        memmove(w.tokens + n_tokens, w.tokens + row * w.seq, lengths[row] * sizeof(int32_t));
        memmove(w.targets + n_tokens, w.targets + row * w.seq, lengths[row] * sizeof(int32_t));
        if (w.weights) memmove(w.weights + n_tokens, w.weights + row * w.seq, lengths[row] * sizeof(float));
    }
    ag_batch batch = {sizeof batch, w.n_windows, lengths, w.tokens, w.targets, .weights = w.weights};
    dump_forward(folder, model, &batch, n_tokens);
    check(ag_trainer_backward(trainer, &batch));
    free(lengths);
}

static void train(char **argv, ag_model *model, ag_trainer *trainer, size_t rank, size_t n_ranks) {
    size_t n_windows = number(argv[4]), seq = number(argv[5]),
           n_batches = number(setting(argv + 6, "open", "0"));
    int32_t *ids     = read_file(argv[2], "windows");
    float   *weights = n_batches ? read_file(argv[2], "weights") : NULL;
    for (size_t step = 0, count = n_windows * seq; step < number(argv[3]); step++) {
        windows own =
            part_of((windows){n_windows, seq, ids + 2 * step * count, ids + (2 * step + 1) * count, weights},
                    rank, n_ranks);
        ag_step_result result = AG_INIT(ag_step_result);
        for (size_t i = 0; i < n_batches; i++)
            backward(argv[2], model, trainer, part_of(own, i, n_batches));
        check(n_batches ? ag_trainer_update(trainer, &result)
                        : ag_trainer_step(trainer, own.n_windows, own.tokens, own.targets, &result));
        if (rank == 0) printf("%.9g\n", result.loss);
        if (rank == 0 && step == 0) dump_params(argv[2], model, trainer);
    }
    if (rank == 0) dump_params(argv[2], model, NULL);
    free(ids);
    free(weights);
}

static void train_on_all_ranks(char **argv, ag_model *model, ag_trainer *trainer) {
#ifdef WITH_MPI
    int     provided;
    ag_mpi *mpi;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    check(ag_mpi_create(MPI_COMM_WORLD, NULL, &mpi));
    check(ag_trainer_join(trainer, ag_mpi_exchange(mpi)));
    train(argv, model, trainer, ag_mpi_exchange(mpi)->rank, ag_mpi_exchange(mpi)->n_ranks);
    check(ag_mpi_destroy(mpi));
    MPI_Finalize();
#else
    train(argv, model, trainer, 0, 1);
#endif
}

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    char **settings = argv + 6;

    ag_device_options  device_options = {.size      = sizeof device_options,
                                         .name      = setting(settings, "device", "cpu"),
                                         .precision = setting(settings, "precision", "fp32"),
                                         .isa       = setting(settings, "isa", NULL),
                                         .threads   = number(setting(settings, "threads", "2")),
                                         .dw        = setting(settings, "dw", NULL),
                                         .weights   = setting(settings, "weights", NULL),
                                         .norm      = setting(settings, "norm", NULL)};
    ag_model_options   model_options  = {.size     = sizeof model_options,
                                         .adapter  = setting(settings, "adapter", NULL),
                                         .quantize = setting(settings, "quantize", NULL)};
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
    train_on_all_ranks(argv, model, trainer);
    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    return 0;
}
