#include "ane/layout.h"

#include <stdio.h>

/* Three keys have the k...Key form and the others do not. */
typedef struct direction {
    const char *symbols, *indices, *live, *suffix;
} direction;

static const direction inputs  = {"kANEFModelInputSymbolsArrayKey", "ANEFModelInputSymbolIndexArray",
                                  "LiveInputList", ""};
static const direction outputs = {"kANEFModelOutputSymbolsArrayKey", "ANEFModelOutputSymbolIndexArray",
                                  "LiveOutputList", "@output"};

/* The parts of modelAttributes that concern one function. */
typedef struct report {
    const ag__ane_runtime *runtime;
    ag__object             description, procedure, status;
} report;

ag__ane_layout ag__ane_layout_assume(const char *name, size_t symbol, ag__shape shape, ag__dtype dtype) {
    size_t         width = ag__shape_width(&shape), rows = ag__shape_rows(&shape);
    ag__ane_layout layout = {.used          = true,
                             .symbol        = symbol,
                             .element_bytes = ag__dtype_bytes(dtype),
                             .batches       = 1,
                             .channels      = rows,
                             .height        = 1,
                             .width         = width};
    layout.row_stride = layout.plane_stride = width * layout.element_bytes;
    layout.batch_stride                     = rows * layout.plane_stride;
    snprintf(layout.name, sizeof layout.name, "%s", name);
    return layout;
}

size_t ag__ane_layout_bytes(const ag__ane_layout *layout) {
    size_t planes = ag__size_mul(layout->channels, layout->plane_stride);
    return ag__size_mul(layout->batches, ag__max(layout->batch_stride, planes));
}

bool ag__ane_layout_is_dense(const ag__ane_layout *layout) {
    size_t row = layout->width * layout->element_bytes, plane = layout->height * row;
    return (layout->height == 1 || layout->row_stride == row) &&
           (layout->channels == 1 || layout->plane_stride == plane) &&
           (layout->batches == 1 || layout->batch_stride == layout->channels * plane);
}

void ag__ane_layout_copy(const ag__ane_layout *layout, void *surface, size_t first, size_t count, void *dense,
                         bool to_surface) {
    for (size_t done = 0; done < count;) {
        size_t row = (first + done) / layout->width, column = (first + done) % layout->width;
        size_t plane = row / layout->height, run = ag__min(layout->width - column, count - done);
        char  *strided = (char *)surface + plane / layout->channels * layout->batch_stride +
                        plane % layout->channels * layout->plane_stride +
                        row % layout->height * layout->row_stride + column * layout->element_bytes;
        char *packed = (char *)dense + done * layout->element_bytes;
        memcpy(to_surface ? strided : packed, to_surface ? packed : strided, run * layout->element_bytes);
        done += run;
    }
}

/* ---- Reading modelAttributes ---- */

static ag_status unreadable(const char *what) {
    return AG__FAIL(AG_ERR_DEVICE, "modelAttributes has no usable %s", what);
}

static ag__object entry_with_text(const ag__ane_runtime *runtime, ag__object list, const char *key,
                                  const char *text) {
    for (size_t i = 0; i < ag__ns_count(runtime, list); i++) {
        ag__object  entry = ag__ns_at(runtime, list, i);
        const char *value = ag__ns_text(runtime, ag__ns_get(runtime, entry, key));
        if (value && strcmp(value, text) == 0) return entry;
    }
    return NULL;
}

static ag__object procedure_numbered(const ag__ane_runtime *runtime, ag__object list, size_t wanted) {
    for (size_t i = 0, number; i < ag__ns_count(runtime, list); i++) {
        ag__object entry = ag__ns_at(runtime, list, i);
        if (ag__ns_size(runtime, ag__ns_get(runtime, entry, "ANEFModelProcedureID"), &number) &&
            number == wanted)
            return entry;
    }
    return NULL;
}

static ag_status read_layout(const ag__ane_runtime *runtime, ag__object entry, ag__ane_layout *layout) {
    size_t n_elements = layout->channels * layout->width, depth = 1, interleave = 1;
    const struct {
        const char *key;
        size_t     *value;
    } fields[] = {{"Batches", &layout->batches},
                  {"Channels", &layout->channels},
                  {"Height", &layout->height},
                  {"Width", &layout->width},
                  {"BatchStride", &layout->batch_stride},
                  {"PlaneStride", &layout->plane_stride},
                  {"RowStride", &layout->row_stride}};
    for (size_t i = 0; i < AG__COUNT(fields); i++)
        if (!ag__ns_size(runtime, ag__ns_get(runtime, entry, fields[i].key), fields[i].value))
            return unreadable(fields[i].key);
    ag__ns_size(runtime, ag__ns_get(runtime, entry, "Depth"), &depth);
    ag__ns_size(runtime, ag__ns_get(runtime, entry, "Interleave"), &interleave);
    const char *type = ag__ns_text(runtime, ag__ns_get(runtime, entry, "Type"));
    /* No report says how the type of an int8 port is spelt. */
    if (depth != 1 || interleave != 1 ||
        (type && (strcmp(type, "Float16") == 0) != (layout->element_bytes == 2)))
        return unreadable("Depth, Interleave or Type");
    size_t rows = ag__size_mul(ag__size_mul(layout->batches, layout->channels), layout->height);
    if (ag__size_mul(rows, layout->width) != n_elements) return unreadable("extents");
    bool fits = layout->row_stride >= layout->width * layout->element_bytes &&
                layout->plane_stride >= ag__size_mul(layout->height, layout->row_stride) &&
                (layout->batches == 1 ||
                 layout->batch_stride >= ag__size_mul(layout->channels, layout->plane_stride));
    return fits ? AG_OK : unreadable("strides");
}

static ag__ane_layout *port_named(ag__ane_layout *ports, size_t n_ports, const char *symbol,
                                  const char *suffix) {
    for (size_t i = 0; i < n_ports; i++) {
        size_t length = strlen(ports[i].name);
        if (strncmp(symbol, ports[i].name, length) == 0 &&
            (!symbol[length] || strcmp(symbol + length, suffix) == 0))
            return &ports[i];
    }
    return NULL;
}

/* Names repeat between functions, so the way in is the procedure's own list of indices. */
static ag_status read_ports(const report *from, const direction *keys, ag__ane_layout *ports,
                            size_t n_ports) {
    const ag__ane_runtime *runtime = from->runtime;
    ag__object             symbols = ag__ns_get(runtime, from->description, keys->symbols);
    ag__object             indices = ag__ns_get(runtime, from->procedure, keys->indices);
    ag__object             live    = ag__ns_get(runtime, from->status, keys->live);
    if (ag__ns_count(runtime, indices) == 0) return unreadable(keys->indices);
    for (size_t i = 0; i < n_ports; i++)
        ports[i].used = false;
    for (size_t i = 0, symbol; i < ag__ns_count(runtime, indices); i++) {
        if (!ag__ns_size(runtime, ag__ns_at(runtime, indices, i), &symbol)) return unreadable(keys->indices);
        const char     *name = ag__ns_text(runtime, ag__ns_at(runtime, symbols, symbol));
        ag__ane_layout *port = name ? port_named(ports, n_ports, name, keys->suffix) : NULL;
        if (!port || port->used) return unreadable(keys->symbols);
        ag__object entry = entry_with_text(runtime, live, "Symbol", name);
        AG__TRY(read_layout(runtime, entry ? entry : entry_with_text(runtime, live, "Name", name), port));
        port->used   = true;
        port->symbol = symbol;
    }
    return AG_OK;
}

ag_status ag__ane_signature_read(const ag__ane_runtime *runtime, ag__object attributes, const char *function,
                                 ag__ane_signature *signature) {
    ag__ane_signature read = *signature;
    report            from = {runtime, ag__ns_get(runtime, attributes, "ANEFModelDescription"), NULL, NULL};
    ag__object        numbers = ag__ns_get(runtime, from.description, "kANEFModelProcedureNameToIDMapKey");
    if (!ag__ns_size(runtime, ag__ns_get(runtime, numbers, function), &read.procedure))
        return unreadable("number for the function");
    from.procedure = procedure_numbered(runtime, ag__ns_get(runtime, from.description, "ANEFModelProcedures"),
                                        read.procedure);
    from.status =
        entry_with_text(runtime, ag__ns_get(runtime, attributes, "NetworkStatusList"), "Name", function);
    AG__TRY(read_ports(&from, &inputs, read.ports, read.n_inputs));
    AG__TRY(read_ports(&from, &outputs, read.ports + read.n_inputs, read.n_outputs));
    for (size_t i = 0; i < read.n_outputs; i++)
        if (!read.ports[read.n_inputs + i].used) return unreadable(outputs.symbols);
    *signature = read;
    return AG_OK;
}
