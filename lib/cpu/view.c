#include "cpu/compiler.h"

ag__view ag__view_dense(ag__shape shape, ag__dtype dtype) {
    ag__view view = {.shape = shape, .dtype = dtype};
    for (size_t axis = shape.rank, stride = 1; axis-- > 0; stride *= shape.dim[axis])
        view.stride[axis] = stride;
    return view;
}

bool ag__view_is_dense(const ag__view *view) {
    ag__view dense = ag__view_dense(view->shape, view->dtype);
    for (size_t axis = 0; axis < view->shape.rank; axis++)
        if (view->shape.dim[axis] > 1 && view->stride[axis] != dense.stride[axis]) return false;
    return true;
}

ag__view ag__view_broadcast(ag__view view, const ag__shape *shape) {
    ag__view wide  = view;
    size_t   added = shape->rank - view.shape.rank;
    wide.shape     = *shape;
    for (size_t axis = 0; axis < shape->rank; axis++)
        wide.stride[axis] = axis < added || view.shape.dim[axis - added] == 1 ? 0 : view.stride[axis - added];
    return wide;
}

ag__view ag__view_slice(ag__view view, const size_t *begin, const ag__shape *shape) {
    for (size_t axis = 0; axis < shape->rank; axis++)
        view.offset_bytes += begin[axis] * view.stride[axis] * ag__dtype_bytes(view.dtype);
    view.shape = *shape;
    return view;
}

ag__view ag__view_transpose(ag__view view, const size_t *permutation) {
    ag__view permuted = view;
    for (size_t axis = 0; axis < view.shape.rank; axis++) {
        permuted.shape.dim[axis] = view.shape.dim[permutation[axis]];
        permuted.stride[axis]    = view.stride[permutation[axis]];
    }
    return permuted;
}

/* From the last axis on, each new axis is cut out of a run of old ones that step evenly. */
bool ag__view_reshape(ag__view *view, const ag__shape *shape) {
    size_t strides[AG__MAX_RANK] = {0};
    size_t old_axis = view->shape.rank, run_left = 1, stride = 1;
    for (size_t axis = shape->rank; axis-- > 0;) {
        size_t extent = shape->dim[axis];
        while (run_left % extent) {
            old_axis--;
            if (view->shape.dim[old_axis] == 1) continue;
            if (run_left == 1) stride = view->stride[old_axis];
            if (view->stride[old_axis] != stride * run_left) return false;
            run_left *= view->shape.dim[old_axis];
        }
        strides[axis] = stride;
        stride *= extent;
        run_left /= extent;
    }
    view->shape = *shape;
    memcpy(view->stride, strides, sizeof strides);
    return true;
}
