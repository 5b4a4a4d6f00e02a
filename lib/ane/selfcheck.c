/* Wrong bindings give wrong numbers and no error, so nothing is trusted until it agrees with the CPU.
 *
 * The inputs must suit the function: ones that overflow, or that saturate a softmax, would fail a
 * good engine. So when the engine is off, the emulator gets the same inputs. If its known arithmetic
 * itself is off there, the trial proves nothing and the next distribution is tried. */
#include "ane/ane.h"

#include "base/random.h"
#include "cpu/emulator.h"
#include "ir/int8.h"
#include "mil/patterns.h"

#include <stdlib.h>

typedef struct distribution {
    double scale; /* of the activations */
    bool   positive;
} distribution;

static const distribution distributions[] = {{1, false}, {0.125, false}, {0.25, true}, {8, false}};

/* Inputs are shared. Each of the three runs has outputs of its own. */
typedef struct trial {
    ag__ane           *ane;
    ag__ane_procedure *procedure;
    size_t             n_inputs, n_ports;
    ag__buffer        *buffers;
    void             **engine, **cpu, **emulated; /* the ports' addresses */
    ag__arena          arena;
    ag__ane_binding   *binding;
    ag__cpu_kernel    *reference;
} trial;

/* ---- Inputs ---- */

/* The factor that keeps a matmul's result near the size of its other operand, or 1 if the input is in none.
 */
static double matmul_scale(const ag__func *func, ag__id input, bool *is_weight) {
    for (size_t i = 1; i < func->ops.count; i++) {
        const ag__op *op = ag__op_at(func, (ag__id)i);
        if (op->n_operands != 2) continue;
        ag__shape x      = ag__shape_of(func, op->operands[0]);
        bool      first  = ag__behind_views(func, op->operands[0]) == input;
        bool      second = ag__behind_views(func, op->operands[1]) == input;
        *is_weight       = (first && (op->code == AG__OP_LINEAR || op->code == AG__OP_LINEAR_DX)) ||
                     (second && op->code == AG__OP_CONV);
        if (*is_weight) return sqrt(3.0 / (double)x.dim[op->code == AG__OP_LINEAR ? 3 : 1]);
        if (op->code == AG__OP_MATMUL && (first || second))
            return pow((double)x.dim[x.rank - 1 - op->attrs.transpose_x] / 9, -0.25);
    }
    return 1;
}

/* For the row scales of an int8 weight, the factor that does the same. Otherwise 1. */
static double int8_scale(const ag__func *func, ag__id input) {
    for (ag__id id = 1; id < func->ops.count; id++)
        if (ag__int8_input_of(func, id) && ag__behind_views(func, ag__op_at(func, id)->operands[1]) == input)
            return sqrt(3.0 / (double)ag__shape_of(func, id).dim[3]);
    return 1;
}

static void randomize_input(const trial *self, size_t index, const distribution *how, uint64_t seed) {
    const ag__func *source    = self->procedure->source;
    ag__id          input     = source->inputs.items[index].value;
    ag__shape       shape     = ag__shape_of(source, input);
    bool            is_weight = false;
    double          high      = matmul_scale(source, input, &is_weight) * (is_weight ? 1 : how->scale);
    double          low       = how->positive && !is_weight ? high / 4 : -high;
    if (!is_weight && (ag__shape_rows(&shape) == 1 || ag__shape_width(&shape) == 1)) { /* a gain or a scale */
        low  = 0.5 * int8_scale(source, input);
        high = 3 * low;
    }
    ag__dtype dtype = source->inputs.items[index].dtype;
    if (dtype == AG__I8) {
        low  = -1;
        high = 1;
    }
    uint64_t state = ag__hash_word(seed, index);
    for (size_t i = 0, count = ag__ane_port_size(source, index); i < count; i++)
        ag__dtype_set(self->engine[index], dtype, i,
                      (float)(low + (high - low) * ag__random_uniform(&state)));
}

/* ---- Comparing ---- */

double ag__ane_relative_error(const uint16_t *actual, const uint16_t *expected, size_t count) {
    double error = 0, size = (double)count * 0x1p-28;
    for (size_t i = 0; i < count; i++) {
        double value = ag__f16_to_float(expected[i]), difference = ag__f16_to_float(actual[i]) - value;
        error += difference * difference;
        size += value * value;
    }
    return isfinite(error) ? sqrt(error / size) : INFINITY;
}

double ag__ane_worst_error(const ag__func *func, void *const *actual, void *const *expected, size_t *worst) {
    double largest = 0;
    for (size_t port = func->inputs.count; port < ag__ane_n_ports(func); port++) {
        double error = ag__ane_relative_error(actual[port], expected[port], ag__ane_port_size(func, port));
        if (error <= largest) continue;
        largest = error;
        if (worst) *worst = port - func->inputs.count;
    }
    return largest;
}

static ag_status emulate(trial *self, unsigned faults, bool *overflowed) {
    for (size_t i = 0; i < self->n_ports; i++) {
        if (self->emulated[i]) continue;
        self->emulated[i] = i < self->n_inputs
                                ? self->engine[i]
                                : ag__arena_alloc(&self->arena, self->buffers[i].size_bytes, 1);
        if (!self->emulated[i]) return AG__NO_MEMORY();
    }
    ag__emulator        *emulator;
    ag__emulator_kernel *kernel;
    AG__TRY(ag__emulator_create(self->ane->device->host, faults, &emulator));
    ag_status status = ag__emulator_compile(emulator, self->procedure->expanded, &kernel);
    if (status == AG_OK) {
        *overflowed = ag__emulator_run(kernel, self->emulated) != NULL;
        ag__emulator_kernel_destroy(kernel);
    }
    ag__emulator_destroy(emulator);
    return status;
}

/* Sets *conclusive unless the inputs are to blame. Past the last distribution, only what any fp16 device
 * would lose is excused, and not the hardware's own errors. */
static ag_status compare_with_cpu(trial *self, bool is_last, bool *conclusive) {
    size_t worst = 0;
    ag__cpu_run(self->reference, self->cpu, NULL);
    double error = ag__ane_worst_error(self->procedure->expanded, self->engine, self->cpu, &worst);
    if (error > AG__ANE_TOLERANCE && !self->binding->program->is_probe) {
        bool overflowed = false;
        AG__TRY(emulate(self, is_last ? 0 : AG__FAULT_ROUNDING | AG__FAULT_FIXED_POINT, &overflowed));
        bool suits = !overflowed && ag__ane_worst_error(self->procedure->expanded, self->emulated, self->cpu,
                                                        NULL) <= AG__ANE_TOLERANCE / 5;
        if (!suits && !is_last) return AG_OK;
        if (!suits)
            error = ag__ane_worst_error(self->procedure->expanded, self->engine, self->emulated, &worst);
    }
    *conclusive            = true;
    self->procedure->error = error;
    if (error <= AG__ANE_TOLERANCE) return AG_OK;
    const char *name = self->procedure->source->outputs.items[worst].name;
    if (isinf(error)) return AG__FAIL(AG_ERR_DEVICE, "in the self-check, output %s is not finite", name);
    return AG__FAIL(AG_ERR_DEVICE, "in the self-check, output %s is %.0f%% away from the CPU's", name,
                    100 * error);
}

/* ---- A trial ---- */

static void unlock_all(const trial *self, size_t n_locked) {
    for (size_t i = 0; i < n_locked; i++)
        ag__surface_unlock(&self->ane->runtime, &self->buffers[i], true);
}

static ag_status lock_all(const trial *self) {
    for (size_t i = 0; i < self->n_ports; i++) {
        ag_status status = ag__surface_lock(&self->ane->runtime, &self->buffers[i], true);
        if (status == AG_OK) continue;
        unlock_all(self, i);
        return status;
    }
    return AG_OK;
}

/* On success the buffers are locked. */
static ag_status run_on_engine(trial *self, size_t round) {
    AG__TRY(lock_all(self));
    for (size_t i = 0; i < self->n_inputs; i++)
        randomize_input(self, i, &distributions[round % AG__COUNT(distributions)], round);
    unlock_all(self, self->n_ports);
    ag_status status = ag__ane_worker_run(&self->ane->worker, ag__ane_binding_job(self->binding, NULL));
    if (self->ane->worker.hung) ag__ane_binding_abandon(self->binding);
    return status == AG_OK ? lock_all(self) : status;
}

static ag_status run_round(trial *self, size_t round, bool *conclusive) {
    AG__TRY(run_on_engine(self, round));
    ag_status status = compare_with_cpu(self, round == AG__COUNT(distributions), conclusive);
    unlock_all(self, self->n_ports);
    return status;
}

static ag_status set_up(trial *self, ag__ane_program *program, size_t index) {
    const ag__func *func = program->procedures[index].expanded;
    *self                = (trial){.ane       = program->ane,
                                   .procedure = &program->procedures[index],
                                   .n_inputs  = func->inputs.count,
                                   .n_ports   = ag__ane_n_ports(func)};
    self->buffers        = ag__arena_alloc(&self->arena, self->n_ports, sizeof *self->buffers);
    self->engine         = ag__arena_alloc(&self->arena, 3 * self->n_ports, sizeof *self->engine);
    if (!self->buffers || !self->engine) return AG__NO_MEMORY();
    self->cpu      = self->engine + self->n_ports;
    self->emulated = self->cpu + self->n_ports;
    for (size_t i = 0; i < self->n_ports; i++) {
        const ag__port *port       = ag__port_at(func, i);
        size_t          size_bytes = ag__port_bytes(func, port);
        AG__TRY(ag__surface_create_as(&self->ane->runtime, size_bytes,
                                      port->dtype == AG__I8 ? port->pitch : 0, &self->buffers[i]));
        self->engine[i] = self->buffers[i].data;
        self->cpu[i]    = i < self->n_inputs ? self->engine[i] : ag__arena_alloc(&self->arena, size_bytes, 1);
        if (!self->cpu[i]) return AG__NO_MEMORY();
    }
    AG__TRY(ag__cpu_compile(self->ane->device->host, func, AG__CPU_EXACT, &self->reference));
    AG__TRY(ag__ane_binding_create(program, index, self->buffers, &self->binding));
    return ag__ane_binding_prepare(self->binding);
}

static void take_down(trial *self) {
    ag__ane_binding_destroy(self->binding);
    ag__cpu_kernel_destroy(self->reference);
    for (size_t i = 0; self->buffers && i < self->n_ports; i++)
        ag__surface_destroy(&self->ane->runtime, &self->buffers[i]);
    ag__arena_free(&self->arena);
}

static ag_status check_function(ag__ane_program *program, size_t index) {
    trial     self;
    ag_status status     = set_up(&self, program, index);
    bool      conclusive = false;
    for (size_t round = 0; status == AG_OK && !conclusive; round++)
        status = run_round(&self, round, &conclusive);
    take_down(&self);
    return status;
}

ag_status ag__ane_sample(ag__ane_program *program, uint16_t *engine, uint16_t *cpu) {
    trial     self;
    ag_status status = set_up(&self, program, 0);
    if (status == AG_OK) status = run_on_engine(&self, 0);
    if (status == AG_OK) {
        ag__cpu_run(self.reference, self.cpu, NULL);
        memcpy(engine, self.engine[self.n_inputs], self.buffers[self.n_inputs].size_bytes);
        memcpy(cpu, self.cpu[self.n_inputs], self.buffers[self.n_inputs].size_bytes);
        unlock_all(&self, self.n_ports);
    }
    take_down(&self);
    return status;
}

ag_status ag__ane_self_check(ag__ane_program *program) {
    for (size_t i = 0; i < program->n_procedures; i++)
        AG__TRY(check_function(program, i));
    return AG_OK;
}
