/* A config that is accepted has finite RoPE frequencies, and its export means the same model. */
#include "fuzz.h"

#include "base/encoding.h"
#include "model/config.h"

#include <math.h>
#include <stdlib.h>

static bool read_config(const void *bytes, size_t size_bytes, ag__config *config) {
    char  *text;
    size_t length;
    cJSON *source;
    if (ag__text_clean("input", bytes, size_bytes, &text, &length) != AG_OK) return false;
    ag_status status = ag__json_parse(&(ag__json_source){.name = "input"}, text, length, &source);
    free(text);
    if (status == AG_ERR_MEMORY) abort(); /* cJSON refused what our own check let through */
    return status == AG_OK &&
           ag__config_read(source, &(ag__config_reading){.name = "input"}, config) == AG_OK;
}

static void check_same_model(const ag__config *a, const ag__config *b) {
    if (a->head_dim != b->head_dim || a->n_layers != b->n_layers || a->is_tied != b->is_tied ||
        a->max_positions != b->max_positions)
        abort();
    for (size_t layer = 0; layer < a->n_layers; layer++)
        if (ag__config_layer_slides(a, layer) != ag__config_layer_slides(b, layer)) abort();
    for (size_t kind = 0; kind < AG__COUNT(a->rope); kind++) {
        const ag__rope_table *x = &a->rope[kind].table, *y = &b->rope[kind].table;
        if (x->n_rows != y->n_rows) abort();
        for (size_t i = 0; i < x->n_rows; i++)
            if (!isfinite(x->rows[i].frequency) || x->rows[i].frequency != y->rows[i].frequency ||
                x->rows[i].long_frequency != y->rows[i].long_frequency ||
                x->rows[i].scale != y->rows[i].scale)
                abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ag__config config, again;
    cJSON     *exported;
    ag__string text = {0};
    if (!read_config(data, size, &config)) return 0;
    if (ag__config_export(&config, AG__F32, &exported) != AG_OK) abort();
    ag__json_append(&text, exported, true);
    if (!read_config(text.data, text.length, &again)) abort();
    check_same_model(&config, &again);
    ag__config_free(&again);
    ag__config_free(&config);
    cJSON_Delete(exported);
    free(text.data);
    return 0;
}
