#include "graph/rope.h"

#include "graph/builder.h"

#include <math.h>

enum { MAX_ROWS = 1 << 16 };

float ag__rope_frequency(double theta, size_t pair, size_t rotary_dim) {
    float exponent = (float)(2 * pair) / (float)rotary_dim;
    return 1.0f / (float)pow(theta, (double)exponent);
}

/* ---- While running ---- */

/* The angle is rounded to fp32, as transformers rounds it. */
void ag__rope_fill(const ag__graph *graph, size_t n_rows, const int32_t *positions, const int32_t *lengths,
                   size_t n_tokens, float *cosines, float *sines) {
    for (const ag__rope_row *row = graph->rope_rows.items; n_rows > 0; row++, n_rows--)
        for (size_t i = 0; i < n_tokens; i++) {
            bool  is_long = row->switch_length && (uint32_t)lengths[i] > row->switch_length;
            float angle   = (float)positions[i] * (is_long ? row->long_frequency : row->frequency);
            *cosines++    = cosf(angle) * row->scale;
            *sines++      = sinf(angle) * row->scale;
        }
}

size_t ag__rope_switch_length(const ag__graph *graph) {
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const ag__rope_table *table = graph->nodes[i].rope;
        if (table && table->rows[0].switch_length) return table->rows[0].switch_length;
    }
    return 0;
}

ag_status ag__check_positions(const ag__graph *graph, size_t length) {
    if (!graph->max_positions || length <= graph->max_positions) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED,
                    "a sequence of %zu tokens is too long: this model has learnt only %zu positions", length,
                    graph->max_positions);
}

/* ---- The builder ---- */

/* Where the table starts among the graph's rows. It is added if it is new. */
static size_t first_row_of(ag_builder *b, const ag__rope_table *table) {
    ag__graph *graph = b->graph;
    size_t     first = 0, size_bytes = table->n_rows * sizeof *table->rows;
    for (; first + table->n_rows <= graph->rope_rows.count; first++)
        if (memcmp((const char *)(graph->rope_rows.items + first), (const char *)table->rows, size_bytes) ==
            0)
            return first;
    first = graph->rope_rows.count;
    if (first + table->n_rows > MAX_ROWS)
        return ag__func_fail(b->func, AG_ERR_UNSUPPORTED, "ag_rope: a model has at most %d frequencies",
                             MAX_ROWS);
    if (!ag__grow(&graph->rope_rows.items, &graph->rope_rows.capacity, first + table->n_rows,
                  sizeof *table->rows))
        return ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
    memcpy(graph->rope_rows.items + first, table->rows, size_bytes);
    graph->rope_rows.count += table->n_rows;
    return first;
}

/* The layer's table, as the options change it. It has no rows after an error. */
static ag__rope_table table_for(ag_builder *b, const ag_rope_options *options) {
    const ag__rope_table *own = b->node->rope;
    bool                  is_plain =
        !own || options->head_dim || options->rotary_dim || options->theta != 0 || options->frequencies;
    ag__rope_table table =
        own ? *own : (ag__rope_table){.head_dim = ag_config_size(b, "head_dim"), .theta = 10000};
    if (options->head_dim) table.head_dim = options->head_dim;
    if (options->theta != 0) table.theta = options->theta;
    size_t rotary_dim = !is_plain             ? 2 * table.n_rows
                        : options->rotary_dim ? options->rotary_dim
                                              : table.head_dim;
    if (rotary_dim % 2 || rotary_dim > table.head_dim || rotary_dim > 2 * MAX_ROWS)
        ag__func_fail(b->func, AG_ERR_INVALID,
                      "ag_rope: %zu channels of a head of %zu cannot be rotated in pairs", rotary_dim,
                      table.head_dim);
    if (b->func->status != AG_OK) return (ag__rope_table){0};

    table.n_rows       = rotary_dim / 2;
    ag__rope_row *rows = ag__arena_alloc(&b->func->arena, table.n_rows, sizeof *rows);
    if (!rows) ag__func_fail(b->func, AG_ERR_MEMORY, "out of memory");
    for (size_t i = 0; rows && i < table.n_rows; i++) {
        rows[i] = is_plain ? (ag__rope_row){ag__rope_frequency(table.theta, i, rotary_dim), .scale = 1}
                           : own->rows[i];
        if (options->frequencies) rows[i].frequency = (float)options->frequencies[i];
        if (options->scale != 0) rows[i].scale *= (float)options->scale;
        if (!isfinite(rows[i].frequency) || !isfinite(rows[i].scale))
            ag__func_fail(b->func, AG_ERR_INVALID, "ag_rope: the frequencies and the scale must be finite");
    }
    table.rows = b->func->status == AG_OK ? rows : NULL;
    return table;
}

ag_val ag_rope_with(ag_builder *b, ag_val x, const ag_rope_options *given) {
    ag_rope_options options;
    if (!ag__builder_options(b, given, &options, sizeof options, "ag_rope_options")) return (ag_val){0};
    ag__op op       = {.code = AG__OP_ROPE, .n_operands = 3, .operands = {x.id}, .attrs.number = 1};
    size_t head_dim = options.head_dim;
    if (b->graph) {
        ag__rope_table table = table_for(b, &options);
        if (!table.rows) return (ag_val){0};
        size_t    offset = first_row_of(b, &table) * ag__builder_tokens(b);
        ag__shape shape  = ag__shape4(1, table.n_rows, 1, ag__builder_tokens(b));
        op.operands[1]   = ag__builder_leaf(b, (ag__binding){AG__BIND_FEED, AG__COSINES, offset}, shape);
        op.operands[2]   = ag__builder_leaf(b, (ag__binding){AG__BIND_FEED, AG__SINES, offset}, shape);
        head_dim         = table.head_dim;
    } else {
        op.operands[1] = ag_input(b, "cos").id;
        op.operands[2] = ag_input(b, "sin").id;
        if (options.theta != 0 || options.frequencies || options.scale != 0 || options.rotary_dim)
            ag__func_fail(b->func, AG_ERR_INVALID,
                          "ag_rope: outside a model the inputs \"cos\" and \"sin\" give the angles, so only "
                          "head_dim applies");
    }
    if (head_dim && head_dim != 2 * ag__shape_of(b->func, op.operands[1]).dim[1]) { /* partial rotation */
        size_t channels = ag_dim(b, x, 1);
        if (channels % head_dim)
            ag__func_fail(b->func, AG_ERR_INVALID, "ag_rope: the head size %zu must divide the %zu channels",
                          head_dim, channels);
        op.attrs.heads = channels / head_dim;
    }
    return (ag_val){ag__emit(b->func, op)};
}

ag_val ag_rope(ag_builder *b, ag_val x) {
    return ag_rope_with(b, x, NULL);
}
