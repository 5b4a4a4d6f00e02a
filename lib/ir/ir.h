/* The IR: a function is a list of ops in SSA form, each with one result and a static shape.
 * Element types belong to the ports; inside, precision is the device's business.
 *
 * Errors are sticky. The first is recorded and gives value 0, later calls do nothing, and
 * ag__func_status reports it. Value 0 can be looked at like any other. */
#ifndef AG_IR_IR_H
#define AG_IR_IR_H

#include "base/blocks.h"
#include "base/error.h"
#include "base/memory.h"

enum { AG__MAX_RANK = 5, AG__MAX_OPERANDS = 8, AG__NAME_BYTES = 64 };

/* Added to a score to hide it. Unlike -65504 it leaves room in fp16 for the score itself. */
#define AG__MASKED (-30000.0f)

typedef uint32_t ag__id; /* an op's index, which also names its result */

typedef enum ag__opcode {
#define AG_OP(id, name, operands, infer, properties) AG__OP_##id,
#include "ir/ops.def"
#undef AG_OP
    AG__N_OPCODES
} ag__opcode;

enum ag__op_property {
    AG__ELEMENTWISE = 1,
    AG__VIEW        = 2, /* only re-indexes its operand */
    AG__VARIADIC    = 4,
    AG__PROVEN      = 8,  /* one of the 14 ops that have trained on hardware */
    AG__COMPOSITE   = 16, /* not a MIL op */
    AG__HOST_ONLY   = 32, /* no device runs it */
    AG__NO_ANE_FORM = 64, /* the CPU device runs it, but it cannot be decomposed into proven ops */
    AG__ALONG_AXIS  = 128 /* combines the elements along attrs.axis */
};

const char *ag__op_name(ag__opcode code);
bool        ag__op_is(ag__opcode code, int properties); /* has any of them */

/* Extents past the rank are 0, so shapes compare as bytes. Rank 0 is a scalar. */
typedef struct ag__shape {
    size_t rank;
    size_t dim[AG__MAX_RANK];
} ag__shape;

static inline ag__shape ag__shape4(size_t n, size_t c, size_t h, size_t w) {
    return (ag__shape){4, {n, c, h, w}};
}

bool   ag__shape_equal(const ag__shape *a, const ag__shape *b);
size_t ag__shape_size(const ag__shape *shape);  /* elements; saturates */
size_t ag__shape_width(const ag__shape *shape); /* the last extent, or 1 */
size_t ag__shape_rows(const ag__shape *shape);  /* size / width */

/* "[1,768,1,256]", for messages: ag__shape_text(shape).text lives to the end of the statement. */
typedef struct ag__shape_string {
    char text[112];
} ag__shape_string;
ag__shape_string ag__shape_text(const ag__shape *shape);

/* Which op reads which field is in ops.def. The others stay zero; there is no padding. */
typedef struct ag__attrs {
    double number;
    size_t axis;
    size_t index[AG__MAX_RANK];
    size_t transpose_x, transpose_y;
    size_t heads, batch;
    size_t centered;
    double gain_offset;
    size_t has_layout, window, capacity;
    double soft_cap;
} ag__attrs;

bool ag__attrs_equal(const ag__attrs *a, const ag__attrs *b);

typedef struct ag__op {
    ag__opcode       code;
    size_t           n_operands;
    ag__id           operands[AG__MAX_OPERANDS];
    ag__attrs        attrs;
    ag__shape        shape;
    const void      *data; /* a tensor constant's elements: in the function's arena, or borrowed */
    ag__dtype        data_dtype;
    ag__block_format data_format; /* of a baked weight that is still in blocks */
    const char      *name;        /* for messages; may be NULL. In the function's arena, or borrowed */
} ag__op;

/* The same operation on the same operands, whatever its name. */
bool ag__op_equal(const ag__op *a, const ag__op *b);

/* The channels in each head of a ROPE op, whose tables have `n_pairs` rows. */
static inline size_t ag__rope_head_dim(const ag__op *op, size_t channels, size_t n_pairs) {
    return op->attrs.heads ? channels / op->attrs.heads : 2 * n_pairs;
}

/* A tensor in memory: ag__shape_rows() rows of ag__shape_width() elements, `pitch` elements apart.
 * An input with a block format has no gap between its rows, and its dtype is fp32. Its only users are LINEAR,
 * LINEAR_DX, GATHER and DEQUANTIZE, as their first operand. */
typedef struct ag__port {
    char             name[AG__NAME_BYTES];
    ag__id           value;
    ag__dtype        dtype;
    ag__block_format format;
    size_t           pitch;
    bool             is_gradient; /* an fp32 output whose sum of squares is wanted, where it comes cheaply */
} ag__port;

typedef AG__LIST(ag__port) ag__ports;

/* What a kernel's run has found of the sum of a gradient's squares, after adding to it if it did. */
typedef struct ag__squares {
    bool   is_known;
    bool   is_change; /* the sum is what the run has added to that of the values before it */
    double sum;
} ag__squares;

static inline const char *ag__port_type_name(const ag__port *port) {
    return port->format ? ag__block_format_name(port->format) : ag__dtype_name(port->dtype);
}

typedef struct ag__func {
    char name[AG__NAME_BYTES];
    AG__LIST(ag__op) ops; /* operands come before their users; item 0 is the null value */
    ag__ports inputs, outputs;
    ag__arena arena;
    size_t    family;  /* if not 0, a plan's functions of one family are one kernel's variants for different
                          layers */
    bool has_fallback; /* if a device cannot run it, a plainer plan can do without it */
    bool merges_equal_ops;  /* an op that equals an earlier one is not made again */
    bool keeps_order;       /* its ops are in an order that saves memory, which expansion must not change */
    bool keeps_activations; /* a weight in blocks is dequantized, in place of rounding its input to 8 bits */
    ag_status status;
    char      message[512];
} ag__func;

ag_status ag__func_create(const char *name, ag__func **out);
void      ag__func_destroy(ag__func *func);
/* The sticky error, as the thread's message "<function>: <op>(<shapes>): <cause>". */
ag_status ag__func_status(const ag__func *func);
/* Records an error, unless there is one, and returns value 0. */
ag__id ag__func_fail(ag__func *func, ag_status status, const char *format, ...) AG__PRINTF(3);
/* The same ops and ports, whatever their names. Tensor constants are equal if their data is shared. */
bool ag__func_equal(const ag__func *a, const ag__func *b);
/* Multiply-adds times two, in the matmuls and the unmasked part of attention. */
double ag__func_flops(const ag__func *func);
double ag__op_flops(const ag__func *func, const ag__op *op);

/* Valid until the next op is made. */
static inline const ag__op *ag__op_at(const ag__func *func, ag__id id) {
    return &func->ops.items[id];
}

static inline ag__shape ag__shape_of(const ag__func *func, ag__id id) {
    return func->ops.items[id].shape;
}

/* Port `index` of a function's inputs followed by its outputs, and the bytes that it spans. */
static inline const ag__port *ag__port_at(const ag__func *func, size_t index) {
    return index < func->inputs.count ? &func->inputs.items[index]
                                      : &func->outputs.items[index - func->inputs.count];
}

static inline size_t ag__port_bytes(const ag__func *func, const ag__port *port) {
    return ag__stored_bytes(port->format, port->dtype,
                            ag__shape_rows(&ag__op_at(func, port->value)->shape) * port->pitch);
}

/* Checks an op and appends it. Its shape is inferred, except where ops.def says it is given. */
ag__id ag__emit(ag__func *func, ag__op op);

/* Ports start with a pitch equal to their width. One value may go to several outputs. */
ag__id ag__input(ag__func *func, const char *name, ag__shape shape, ag__dtype dtype);
void   ag__output(ag__func *func, const char *name, ag__id value, ag__dtype dtype);

/* Short forms of ag__emit. */
ag__id ag__scalar(ag__func *func, double number);
ag__id ag__constant(ag__func *func, ag__shape shape, const void *borrowed_data, ag__dtype dtype);
ag__id ag__unary(ag__func *func, ag__opcode code, ag__id x);
ag__id ag__binary(ag__func *func, ag__opcode code, ag__id x, ag__id y);
ag__id ag__ternary(ag__func *func, ag__opcode code, ag__id x, ag__id y, ag__id z);
ag__id ag__add(ag__func *func, ag__id x, ag__id y);
ag__id ag__sub(ag__func *func, ag__id x, ag__id y);
ag__id ag__mul(ag__func *func, ag__id x, ag__id y);
ag__id ag__scale(ag__func *func, ag__id x, double factor);
ag__id ag__pow(ag__func *func, ag__id x, double exponent);
ag__id ag__along(ag__func *func, ag__opcode code, ag__id x, size_t axis); /* a sum, mean or softmax */
ag__id ag__reshape(ag__func *func, ag__id x, ag__shape shape);
ag__id ag__swap_axes(ag__func *func, ag__id x, size_t axis_a, size_t axis_b);
ag__id ag__slice(ag__func *func, ag__id x, size_t axis, size_t begin, size_t size);
ag__id ag__concat(ag__func *func, const ag__id *values, size_t n_values, size_t axis); /* any number */
ag__id ag__matmul(ag__func *func, ag__id x, bool transpose_x, ag__id y, bool transpose_y);

/* Appends to `to` what `value` needs of `from`, operands first, so that the order depends on the
 * maths and not on how a C compiler evaluated arguments. map[id in from] is the id in `to`, or 0
 * where there is none yet; inputs must be mapped beforehand. Constants' data stays borrowed. */
ag__id ag__func_copy_value(ag__func *to, const ag__func *from, ag__id value, ag__id *map);

/* The value that `id` only re-indexes. */
static inline ag__id ag__behind_views(const ag__func *func, ag__id id) {
    while (ag__op_is(ag__op_at(func, id)->code, AG__VIEW))
        id = ag__op_at(func, id)->operands[0];
    return id;
}

#endif
