/* The builder's RMSNorm and LayerNorm. */
#include "graph/builder.h"

#include <math.h>

static ag__id normalise(ag_builder *b, const char *name, ag__id x, ag__id gain, ag__attrs attrs) {
    ag__op op = {.code = AG__OP_RMS_NORM, .n_operands = 2, .operands = {x, gain}, .attrs = attrs};
    return name ? ag__emit_named(b, name, op) : ag__emit(b->func, op);
}

/* A bias that is shorter than the token is added to each run of channels. */
static ag__id add_bias(ag__func *func, ag__id y, ag__id bias) {
    ag__shape shape = ag__shape_of(func, y);
    size_t    group = ag__shape_of(func, bias).dim[1];
    if (group == shape.dim[1]) return ag__add(func, y, bias);
    y    = ag__reshape(func, y, ag__shape4(1, shape.dim[1] / group, group, shape.dim[3]));
    bias = ag__reshape(func, bias, ag__shape4(1, 1, group, 1));
    return ag__reshape(func, ag__add(func, y, bias), shape);
}

ag_val ag_norm(ag_builder *b, const char *name, ag_val x, const ag_norm_options *given) {
    ag_norm_options options;
    if (!ag__builder_options(b, given, &options, sizeof options, "ag_norm_options")) return (ag_val){0};
    if (name && options.gain.id)
        ag__func_fail(b->func, AG_ERR_INVALID, "ag_norm: give a name or a gain, not both");
    if (!isfinite(options.gain_offset))
        ag__func_fail(b->func, AG_ERR_INVALID, "ag_norm: the gain's offset must be finite");

    ag__id gain = name ? ag__required_param(b, "ag_norm", name, ".weight", x.id) : options.gain.id;
    if (!gain) {
        ag__shape shape = ag__shape4(1, ag_dim(b, x, 1), 1, 1);
        gain = ag__emit(b->func, (ag__op){.code = AG__OP_CONST, .shape = shape, .attrs.number = 1});
    }
    double    epsilon = options.epsilon == 0 ? 1e-6 : options.epsilon == AG_ZERO ? 0 : options.epsilon;
    ag__attrs attrs   = {
          .number = epsilon, .centered = options.is_centered != 0, .gain_offset = options.gain_offset};
    ag__id y    = normalise(b, name, x.id, gain, attrs);
    ag__id bias = y && name ? ag__optional_param(b, name, ".bias") : 0;
    return (ag_val){bias ? add_bias(b->func, y, bias) : y};
}

ag_val ag_rms_norm(ag_builder *b, const char *name, ag_val x, double epsilon) {
    ag__id gain = ag__required_param(b, "ag_rms_norm", name, ".weight", x.id);
    return (ag_val){normalise(b, name, x.id, gain, (ag__attrs){.number = epsilon})};
}

ag_val ag_layer_norm(ag_builder *b, const char *name, ag_val x, double epsilon) {
    if (epsilon < 0) ag__func_fail(b->func, AG_ERR_INVALID, "ag_layer_norm: epsilon must not be negative");
    ag_norm_options options = {sizeof options, epsilon == 0 ? AG_ZERO : epsilon, .is_centered = 1};
    return ag_norm(b, name, x, &options);
}
