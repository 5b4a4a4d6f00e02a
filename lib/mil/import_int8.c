/* The MIL ops that make or expand int8. In the IR the integer q stands for q / 128, so a scale is 128 times
 * MIL's. Only symmetric forms, with a scale for the tensor or for each index of one axis, are taken. */
#include "mil/importer.h"

#include "mil/signature.h"

#define WRONG(im, ...) ag__func_fail((im)->func, AG_ERR_INVALID, __VA_ARGS__)
#define BEYOND_IR(im, ...) ag__func_fail((im)->func, AG_ERR_UNSUPPORTED, __VA_ARGS__)

/* The older constexpr_ ops have attributes in place of arguments. */
static const ag__mil_node *setting(const ag__importer *im, const char *key) {
    const ag__mil_node *argument = ag__mil_find(im->statement->arguments, key);
    return argument ? argument : ag__mil_find(im->statement->attributes, key);
}

static ag__id integers(ag__importer *im, const char *key) {
    ag__id values = ag__import_stored(im, setting(im, key), key);
    if (values && !ag__mil_is_tensor_of(ag__mil_type_of(setting(im, key)), "int8"))
        return BEYOND_IR(im, "%s must be int8", key);
    return values;
}

/* The shape in which a vector of scales is broadcast over `values`. */
static ag__shape along_axis(ag__importer *im, const ag__shape *values, size_t count) {
    ag__mil_integers axis  = {0};
    ag__shape        shape = {.rank = values->rank};
    int64_t          rank  = (int64_t)values->rank;
    if (!ag__mil_read_integers(setting(im, "axis"), &axis) || axis.at[0] < -rank || axis.at[0] >= rank)
        WRONG(im, "a vector of scales needs an axis, from 0 to %zu", values->rank - 1);
    for (int64_t i = 0; i < rank; i++)
        shape.dim[i] = i == axis.at[0] || i == axis.at[0] + rank ? count : 1;
    return shape;
}

/* A constant of the IR's scales, or of their inverses, shaped to be broadcast over `values`. */
static ag__id scales_for(ag__importer *im, ag__id values, bool inverted) {
    double zero_point = 0;
    if (setting(im, "offset") ||
        (setting(im, "zero_point") &&
         (!ag__mil_read_number(setting(im, "zero_point"), &zero_point) || zero_point != 0)))
        return BEYOND_IR(im, "there must be no offset, and no zero point but a scalar 0");
    ag__id    given  = ag__import_operand(im, setting(im, "scale"), "scale");
    ag__op    scales = *ag__op_at(im->func, given);
    ag__shape whole  = ag__shape_of(im->func, values);
    if (!given || !values) return 0;
    if (scales.code != AG__OP_CONST) return BEYOND_IR(im, "scale must be a constant");
    if (scales.shape.rank == 1 && whole.rank > 1) scales.shape = along_axis(im, &whole, scales.shape.dim[0]);
    for (size_t axis = 0; axis < ag__min(scales.shape.rank, whole.rank); axis++)
        if (scales.shape.dim[axis] != 1 && scales.shape.dim[axis] != whole.dim[axis])
            return BEYOND_IR(im, "there must be one scale for all of an axis, or one for each index");
    if (!scales.data) {
        double scale        = scales.attrs.number / AG__I8_UNIT;
        scales.attrs.number = inverted && im->values ? 1 / scale : scale;
        return ag__emit(im->func, scales);
    }
    size_t count   = ag__shape_size(&scales.shape);
    float *numbers = ag__arena_alloc(&im->func->arena, count, sizeof *numbers);
    if (!numbers) return ag__func_fail(im->func, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++) {
        float scale = ag__dtype_get(scales.data, scales.data_dtype, i) / AG__I8_UNIT;
        numbers[i]  = inverted ? 1 / scale : scale;
    }
    return ag__constant(im->func, scales.shape, numbers, AG__F32);
}

static ag__id scaled(ag__importer *im, ag__id values, bool inverted) {
    ag__id        scales = scales_for(im, values, inverted);
    const ag__op *made   = ag__op_at(im->func, scales);
    return scales && !made->data && made->attrs.number == 1 ? values : ag__mul(im->func, values, scales);
}

static ag__id import_quantize(ag__importer *im) {
    ag__id x    = scaled(im, ag__import_operand(im, setting(im, "input"), "input"), true);
    im->element = ag__mil_read_string(setting(im, "output_dtype"));
    if (!im->element || strcmp(im->element, "int8") != 0) return BEYOND_IR(im, "output_dtype must be int8");
    return ag__unary(im->func, AG__OP_ROUND_TO_INT8, x);
}

static ag__id import_buffer(ag__importer *im) {
    ag__id              values = ag__import_stored(im, setting(im, "input"), "input");
    const ag__mil_type *type   = ag__mil_type_of(setting(im, "input"));
    if (!values) return 0;
    im->element = type->name;
    return type->stride ? values : WRONG(im, "input is no tensor_buffer");
}

bool ag__import_int8_op(ag__importer *im) {
    static const char *const EXPANDERS[][2] = {{"dequantize", "input"},
                                               {"constexpr_blockwise_shift_scale", "data"},
                                               {"constexpr_affine_dequantize", "quantized_data"}};
    const char              *op             = im->statement->op;
    for (size_t i = 0; i < AG__COUNT(EXPANDERS); i++) {
        if (strcmp(op, EXPANDERS[i][0]) != 0) continue;
        ag__import_result(im, scaled(im, integers(im, EXPANDERS[i][1]), false));
        return true;
    }
    if (!ag__mil_is_one_of(op, "quantize tensor_buffer_to_tensor")) return false;
    ag__import_result(im, strcmp(op, "quantize") == 0 ? import_quantize(im) : import_buffer(im));
    return true;
}
