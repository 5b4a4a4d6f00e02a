/* The compiler: reads a folder, applies the chip's rules, captures the weights and lays out the ports. */
#include "standin/internal.h"

#include "base/random.h"
#include "mil/check.h"
#include "mil/cost.h"
#include "mil/import.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_KERNELS = 1024, MOST_PROCEDURES = 128, MOST_SYMBOLS = 255 };

static uint64_t kernels_seen[MOST_KERNELS];
static size_t   n_kernels_seen;

bool fail(failure *why, long code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why->text, sizeof why->text, format, arguments);
    va_end(arguments);
    why->code = code;
    return false;
}

/* Apple's compiler gives no reason. This one does, to help whoever reads a failed test. */
static bool refuse(failure *why, const char *reason) {
    return fail(why, 1,
                "_ANECompiler : ANECCompile() FAILED, err=(\n    CompilationFailure\n) [stand-in: %s]",
                reason);
}

void compiler_reset(void) {
    n_kernels_seen = 0;
}

static long kernel_number(const ag__func *func) {
    uint64_t kind = 0;
    for (size_t i = 0; i < func->inputs.count; i++)
        kind = ag__hash_bytes(kind, &ag__op_at(func, func->inputs.items[i].value)->shape, sizeof(ag__shape));
    size_t index = 0;
    while (index < n_kernels_seen && kernels_seen[index] != kind)
        index++;
    if (index == n_kernels_seen && index < MOST_KERNELS) kernels_seen[n_kernels_seen++] = kind;
    return (long)index + 1;
}

static tensor lay_out(const ag__func *func, const ag__port *port, const char *suffix) {
    ag__shape shape = ag__shape_of(func, port->value);
    tensor    out   = {.element_bytes = ag__dtype_bytes(port->dtype), .width = ag__shape_width(&shape)};
    snprintf(out.name, sizeof out.name, "%s%s", port->name, suffix);
    out.height       = shape.rank >= 2 ? shape.dim[shape.rank - 2] : 1;
    out.channels     = shape.rank >= 3 ? shape.dim[shape.rank - 3] : 1;
    out.batches      = ag__shape_rows(&shape) / (out.height * out.channels);
    out.row_stride   = ag__round_up(out.element_bytes * out.width, 64);
    out.plane_stride = out.height * out.row_stride + (settings.pad_planes ? 192 : 0);
    out.batch_stride = out.channels * out.plane_stride;
    return out;
}

/* Symbols follow the byte order of the names, and run on through the whole program. */
static void number_symbols(tensor *tensors, size_t count, size_t *n_symbols) {
    for (size_t i = 0; i < count; i++) {
        size_t rank = 0;
        for (size_t other = 0; other < count; other++)
            rank += strcmp(tensors[other].name, tensors[i].name) < 0;
        tensors[i].symbol = *n_symbols + (settings.shuffle ? count - 1 - rank : rank);
    }
    *n_symbols += count;
}

static bool finish_procedure(program *self, procedure *made, failure *why) {
    const ag__func *func     = made->func;
    size_t          n_inputs = func->inputs.count, n_outputs = func->outputs.count;
    long            number = kernel_number(func);
    if (number == settings.reject_kernel) return refuse(why, "this kernel is rejected");
    if (settings.one_output && n_outputs > 1) return refuse(why, "several outputs");
    long n_matmuls = 0;
    for (ag__id id = 1; id < func->ops.count; id++)
        n_matmuls += ag__op_at(func, id)->code == AG__OP_MATMUL;
    if (settings.reject_matmuls && n_matmuls >= settings.reject_matmuls)
        return refuse(why, "too many matmuls");
    for (ag__id id = 1; settings.unsigned_int8 && id < func->ops.count; id++) {
        const ag__op *op = ag__op_at(func, id);
        for (size_t i = 0; op->data && op->data_dtype == AG__I8 && i < ag__shape_size(&op->shape); i++)
            ((unsigned char *)op->data)[i] ^= 0x80;
    }
    made->is_corrupt = number == settings.corrupt_kernel;
    made->tensors    = allocate(n_inputs + n_outputs, sizeof(tensor));
    for (size_t i = 0; i < n_inputs; i++)
        made->tensors[i] = lay_out(func, &func->inputs.items[i], "");
    for (size_t i = 0; i < n_outputs; i++)
        made->tensors[n_inputs + i] = lay_out(func, &func->outputs.items[i], "@output");
    number_symbols(made->tensors, n_inputs, &self->n_symbols[0]);
    number_symbols(made->tensors + n_inputs, n_outputs, &self->n_symbols[1]);
    if (ag__max(self->n_symbols[0], self->n_symbols[1]) > MOST_SYMBOLS)
        return refuse(why, "too many symbols");
    return true;
}

static bool check_files(program *self, const ag__mil_files *files, failure *why) {
    if (settings.macos >= 27 && files->list.count > 1)
        return fail(why, 10, "verifyBundleAtPath: invalid model");
    for (size_t i = 0; i < files->list.count; i++) {
        const ag__mapping *file = &files->list.items[i].mapping;
        uint32_t           n_records;
        memcpy(&n_records, file->data, sizeof n_records);
        if (settings.macos >= 27 && file->size_bytes > UINT32_MAX)
            return fail(why, 10, "verifyBundleAtPath: invalid model");
        if ((settings.one_tensor_per_file ||
             (settings.disputed && settings.chip == 1 && settings.macos < 27)) &&
            n_records > 1)
            return refuse(why, "several tensors in a file");
        self->weight_bytes += file->size_bytes;
    }
    return true;
}

static bool translate(program *self, const ag__mil_program *parsed, ag__mil_files *files, failure *why) {
    if (settings.macos < 15 && strcmp(parsed->version, "1.0") != 0) return refuse(why, "InvalidMILProgram");
    if (ag__mil_require_rules(parsed, files, 1u << (settings.chip - 1)) != AG_OK)
        return refuse(why, ag_last_error());
    size_t count = 0, index = 0;
    for (const ag__mil_function *function = parsed->functions; function; function = function->next)
        count++;
    if (count > (settings.one_function ? 1 : MOST_PROCEDURES)) return refuse(why, "too many functions");
    self->procedures   = allocate(count, sizeof(procedure));
    self->n_procedures = count;
    for (const ag__mil_function *function = parsed->functions; function; function = function->next, index++) {
        procedure *made = &self->procedures[settings.shuffle ? count - 1 - index : index];
        snprintf(made->name, sizeof made->name, "%s", function->name);
        if (compile_refusal(function)) return refuse(why, compile_refusal(function));
        ag__cost cost;
        if (ag__mil_import(function, files, &made->func) != AG_OK ||
            ag__mil_cost(function, chip_model(), &cost) != AG_OK)
            return refuse(why, ag_last_error());
        made->modelled_ms       = ag__cost_ms(&cost, chip_model()->step_call_ms);
        made->fails_to_evaluate = evaluation_refusal(function) != NULL;
    }
    for (size_t i = 0; i < count; i++)
        if (!finish_procedure(self, &self->procedures[i], why)) return false;
    return check_files(self, files, why);
}

program *program_compile(const char *folder, failure *why) {
    program         *self = allocate(1, sizeof *self);
    char            *path = ag__format("%s/model.mil", folder), *text = NULL;
    ag__mil_program *parsed = NULL;
    ag__mil_files    files  = {.folder = folder};
    size_t           length;
    bool             done = path && ag__file_read(path, AG__MIL_MAX_TEXT_BYTES, &text, &length) == AG_OK &&
                ag__mil_parse(text, length, &parsed) == AG_OK;
    done = done ? translate(self, parsed, &files, why) : refuse(why, ag_last_error());
    ag__mil_program_destroy(parsed);
    ag__mil_files_free(&files);
    free(text);
    free(path);
    self->n_references = 1;
    if (done) return self;
    program_release(self);
    return NULL;
}

void program_release(program *self) {
    if (!self || --self->n_references > 0) return;
    for (size_t i = 0; i < self->n_procedures; i++) {
        ag__emulator_kernel_destroy(self->procedures[i].kernel);
        ag__func_destroy(self->procedures[i].func);
        free(self->procedures[i].tensors);
    }
    free(self->procedures);
    free(self->key);
    free(self);
}
