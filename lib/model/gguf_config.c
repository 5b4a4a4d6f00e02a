#include "model/gguf_config.h"

#include "graph/registry.h"

#include <math.h>
#include <stdlib.h>

#define WINDOW "attention.sliding_window"
#define EMBEDDING "token_embd.weight"

enum { MOST_LAYERS = 1024 };

/* ---- The family ---- */

static void close_family(ag__gguf_reading *r) {
    cJSON_Delete(r->layout.json);
    cJSON_Delete(r->keys);
    cJSON_Delete(r->renamed_keys);
    r->layout.json = r->keys = r->renamed_keys = NULL;
}

static ag_status open_family(ag__gguf_reading *r, const ag_family *family) {
    close_family(r);
    AG__TRY(ag__family_json(family, family->gguf, &r->layout.json));
    AG__TRY(ag__family_json(family, family->keys, &r->keys));
    return ag__family_json(family, family->renamed_keys, &r->renamed_keys);
}

static bool family_has(const ag__gguf_reading *r, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(r->keys, key) != NULL;
}

/* Families may share an architecture. The first is taken, unless only a later one has the file's window. */
static ag_status find_family(ag__gguf_reading *r, const ag_registry *registry, ag__string *choices) {
    const ag_family *family, *found = NULL;
    double           window = 0;
    AG__TRY(ag__gguf_read_number(r, WINDOW, &window));
    for (size_t i = 0; (family = ag_registry_family(registry, i)); i++) {
        AG__TRY(open_family(r, family));
        const char *own = cJSON_GetStringValue(ag__json_get(r->layout.json, "architecture"));
        if (!own) continue;
        char *listed = ag__format(", %s,", own);
        if (!listed) return AG__NO_MEMORY();
        if (!choices->data || !strstr(choices->data, listed))
            ag__string_printf(choices, "%s", listed + (choices->length > 0));
        free(listed);
        if (strcmp(own, r->layout.architecture) != 0) continue;
        if (!found || (window > 0 && family_has(r, "sliding_window"))) found = family;
    }
    if (choices->failed || !choices->data) return AG__NO_MEMORY();
    if (!found)
        return AG__FAIL(AG_ERR_UNSUPPORTED,
                        "the architecture \"%.200s\" is not supported; the choices are %.*s",
                        r->layout.architecture, (int)choices->length - 3, choices->data + 2);
    AG__TRY(open_family(r, found));
    return ag__json_set(r->config, "model_type", cJSON_CreateString(found->model_type));
}

/* ---- Numbers ---- */

/* Under the family's name for the key, if it has the key at all. */
static ag_status set_number(const ag__gguf_reading *r, const char *key, double value) {
    const cJSON *renamed = cJSON_GetObjectItemCaseSensitive(r->renamed_keys, key);
    if (cJSON_IsNull(renamed)) return AG_OK;
    return ag__json_set(r->config, cJSON_IsString(renamed) ? renamed->valuestring : key,
                        cJSON_CreateNumber(value));
}

static ag_status copy_number(const ag__gguf_reading *r, const char *name, const char *key, bool is_required,
                             double *value) {
    if (is_required && !ag__gguf_find(r->file, r->layout.architecture, name))
        return AG__FAIL(AG_ERR_FILE, "\"%s.%s\" is missing", r->layout.architecture, name);
    AG__TRY(ag__gguf_read_number(r, name, value));
    return set_number(r, key, *value);
}

static ag_status require_value(const ag__gguf_reading *r, const char *name, double wanted) {
    double value = wanted;
    AG__TRY(ag__gguf_read_number(r, name, &value));
    if (value == wanted) return AG_OK;
    return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s.%s\" is %g, and only %g is supported", r->layout.architecture,
                    name, value, wanted);
}

static ag_status read_sizes(ag__gguf_reading *r) {
    const ag__gguf_tensor *embedding = ag__gguf_find_tensor(r->file, EMBEDDING);
    double                 hidden = 0, heads = 0, layers = 0, unused = 0;
    if (!embedding || embedding->rank < 2)
        return AG__FAIL(AG_ERR_FILE, "tensor \"" EMBEDDING "\" is %s",
                        embedding            ? "not a matrix"
                        : r->file->n_tensors ? "missing"
                                             : "missing: the file has no weights");
    AG__TRY(set_number(r, "vocab_size", (double)embedding->shape[1]));
    AG__TRY(copy_number(r, "embedding_length", "hidden_size", true, &hidden));
    AG__TRY(copy_number(r, "feed_forward_length", "intermediate_size", true, &unused));
    AG__TRY(copy_number(r, "block_count", "num_hidden_layers", true, &layers));
    AG__TRY(copy_number(r, "context_length", "max_position_embeddings", true, &r->context_length));
    AG__TRY(copy_number(r, "attention.head_count", "num_attention_heads", true, &heads));
    r->n_layers = (size_t)fmin(fmax(layers, 0), MOST_LAYERS); /* reading the config refuses more */
    r->head_dim = heads >= 1 ? floor(hidden / heads) : 0;
    AG__TRY(copy_number(r, "attention.head_count_kv", "num_key_value_heads", false, &heads));
    AG__TRY(copy_number(r, "attention.key_length", "head_dim", false, &r->head_dim));
    return require_value(r, "attention.value_length", r->head_dim);
}

static ag_status read_family_numbers(const ag__gguf_reading *r) {
    const cJSON *extras = ag__json_get(r->layout.json, "metadata"), *item;
    double       value  = 0;
    if (!ag__json_get(extras, "attention.layer_norm_epsilon"))
        AG__TRY(copy_number(r, "attention.layer_norm_rms_epsilon", "rms_norm_eps", true, &value));
    cJSON_ArrayForEach (item, extras) {
        value = 0; /* which llama.cpp takes as absent */
        if (item->string && cJSON_IsString(item)) AG__TRY(ag__gguf_read_number(r, item->string, &value));
        if (value != 0) AG__TRY(set_number(r, item->valuestring, value));
    }
    cJSON_ArrayForEach (item, ag__json_get(r->layout.json, "fixed_metadata")) {
        if (item->string) AG__TRY(require_value(r, item->string, item->valuedouble));
    }
    return AG_OK;
}

static ag_status read_token_ids(const ag__gguf_reading *r) {
    static const char *const keys[][2]  = {{"bos_token_id", "bos_token_id"},
                                           {"eos_token_id", "eos_token_id"},
                                           {"padding_token_id", "pad_token_id"}};
    double                   vocab_size = (double)ag__gguf_find_tensor(r->file, EMBEDDING)->shape[1];
    for (size_t i = 0; i < AG__COUNT(keys); i++) {
        double id = -1;
        AG__TRY(ag__gguf_number(r->file, "tokenizer.ggml", keys[i][0], &id));
        AG__TRY(ag__json_set(r->config, keys[i][1],
                             id >= 0 && id < vocab_size ? cJSON_CreateNumber(id) : cJSON_CreateNull()));
    }
    return AG_OK;
}

/* ---- What the tensors show ---- */

static bool are_same(const ag__gguf_tensor *a, const ag__gguf_tensor *b) {
    enum { PIECE_BYTES = 1 << 22 };
    if (!a->type || a->type != b->type || memcmp(a->shape, b->shape, sizeof a->shape) != 0) return false;
    bool same = true;
    for (size_t done = 0, size_bytes = ag__gguf_tensor_bytes(a); same && done < size_bytes;
         done += PIECE_BYTES) {
        const char *pieces[] = {(const char *)a->data + done, (const char *)b->data + done};
        size_t      n        = ag__min(size_bytes - done, PIECE_BYTES);
        same                 = memcmp(pieces[0], pieces[1], n) == 0;
        for (size_t i = 0; i < AG__COUNT(pieces); i++)
            ag__mapped_pages_release(pieces[i], n);
    }
    return same;
}

static ag_status read_switches(const ag__gguf_reading *r) {
    static const char *const biases[][2] = {{"attention_bias", "blk.0.attn_output.bias"},
                                            {"mlp_bias", "blk.0.ffn_down.bias"}};
    for (size_t i = 0; i < AG__COUNT(biases); i++)
        if (family_has(r, biases[i][0]) && ag__gguf_find_tensor(r->file, biases[i][1]))
            AG__TRY(ag__json_set(r->config, biases[i][0], cJSON_CreateTrue()));
    const ag__gguf_tensor *head    = ag__gguf_find_tensor(r->file, AG__GGUF_HEAD);
    bool                   is_tied = !head || are_same(head, ag__gguf_find_tensor(r->file, EMBEDDING));
    return ag__json_set(r->config, "tie_word_embeddings", cJSON_CreateBool(is_tied));
}

/* ---- Layers that differ ---- */

/* The pattern is a flag for each layer, or a period whose last layer has no window. */
static ag_status read_layer_types(const ag__gguf_reading *r, double window) {
    const ag__gguf_value *flags  = ag__gguf_find(r->file, r->layout.architecture, WINDOW "_pattern");
    double                period = 0;
    if (flags && flags->is_array) {
        if (flags->kind == AG__GGUF_STRING || flags->count != r->n_layers)
            return AG__FAIL(AG_ERR_FILE, "\"%s\" must have a flag for each layer", flags->key);
    } else {
        flags = NULL;
        AG__TRY(ag__json_number(r->keys, "sliding_window_pattern", &period));
        AG__TRY(ag__gguf_read_number(r, WINDOW "_pattern", &period));
        if (window <= 0) period = 1;
        if (period >= 1) AG__TRY(set_number(r, "sliding_window_pattern", period));
    }
    cJSON *types = cJSON_CreateArray();
    AG__TRY(ag__json_set(r->config, "layer_types", types));
    for (size_t layer = 0; layer < r->n_layers; layer++) {
        bool slides =
            flags ? ag__gguf_item(flags, layer) != 0 : period < 1 || fmod((double)layer + 1, period) != 0;
        if (!cJSON_AddItemToArray(
                types, cJSON_CreateString(slides && window > 0 ? "sliding_attention" : "full_attention")))
            return AG__NO_MEMORY();
    }
    return AG_OK;
}

/* A window that the file states is applied, as in the original model, even where llama.cpp ignores it. */
static ag_status read_windows(const ag__gguf_reading *r) {
    double window = 0, base = 10000;
    AG__TRY(ag__gguf_read_number(r, WINDOW, &window));
    if (!family_has(r, "sliding_window"))
        return window >= r->context_length ? AG_OK : require_value(r, WINDOW, 0);
    if (window > 0) AG__TRY(set_number(r, "sliding_window", window));
    if (!cJSON_IsTrue(ag__json_get(r->layout.json, "windows")))
        return window > 0 ? AG_OK : ag__json_set(r->config, "sliding_window", cJSON_CreateNull());
    if (family_has(r, "rope_local_base_freq"))
        AG__TRY(copy_number(r, "rope.freq_base_swa", "rope_local_base_freq", false, &base));
    return read_layer_types(r, window);
}

static ag_status check_layers_without_rope(const ag__gguf_reading *r) {
    const ag__gguf_value *flags  = NULL;
    size_t                period = 0;
    AG__TRY(ag__gguf_array(r->file, r->layout.architecture, "attention.rope_pattern", false, &flags));
    AG__TRY(ag__json_size(r->layout.json, "no_rope_period", &period));
    for (size_t layer = 0; flags && layer < ag__min(flags->count, r->n_layers); layer++)
        if ((ag__gguf_item(flags, layer) == 0) != (period && (layer + 1) % period == 0))
            return AG__FAIL(AG_ERR_UNSUPPORTED, "\"%s\" is not the architecture's usual choice of layers",
                            flags->key);
    return AG_OK;
}

/* The file's scores are scaled as llama.cpp assumes. So the family's key takes the value for which an export
 * would not rescale the queries. */
static ag_status settle_query_scalar(const ag__gguf_reading *r, const ag_registry *registry) {
    const char *key = cJSON_GetStringValue(ag__json_get(r->layout.json, "query_scalar"));
    if (!key) return AG_OK;
    ag__config trial;
    cJSON     *source = cJSON_Duplicate(r->config, true);
    if (!source) return AG__NO_MEMORY();
    AG__TRY(ag__config_read(source, &(ag__config_reading){"its config", &(ag__log){0}, .registry = registry},
                            &trial));
    double scalar = cJSON_GetNumberValue(ag__setting(trial.settings, key));
    double scale  = cJSON_GetNumberValue(ag__setting(trial.settings, "gguf.query_scale"));
    ag__config_free(&trial);
    return set_number(r, key, round(scalar * scale * scale));
}

static ag_status read_kind(ag__gguf_reading *r) {
    const char *type = "model";
    AG__TRY(ag__gguf_string(r->file, "general", "type", &type));
    if (strcmp(type, "model") != 0)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "it is not a model: its \"general.type\" is \"%.200s\"", type);
    AG__TRY(ag__gguf_string(r->file, "general", "architecture", &r->layout.architecture));
    return r->layout.architecture ? AG_OK : AG__FAIL(AG_ERR_FILE, "\"general.architecture\" is missing");
}

static ag_status read_config(ag__gguf_reading *r, const ag_registry *registry) {
    ag__string choices = {0};
    AG__TRY(read_kind(r));
    ag_status status = find_family(r, registry, &choices);
    free(choices.data);
    AG__TRY(status);
    AG__TRY(require_value(r, "expert_count", 0));
    AG__TRY(require_value(r, "attention.causal", 1));
    AG__TRY(read_sizes(r));
    AG__TRY(read_family_numbers(r));
    AG__TRY(read_token_ids(r));
    AG__TRY(read_switches(r));
    AG__TRY(read_windows(r));
    AG__TRY(check_layers_without_rope(r));
    if (!ag__gguf_find_tensor(r->file, "position_embd.weight")) AG__TRY(ag__gguf_read_rope(r));
    return settle_query_scalar(r, registry);
}

ag_status ag__gguf_read_config(ag__gguf *file, const ag_registry *registry, cJSON **out) {
    ag__gguf_reading r      = {file, .config = cJSON_CreateObject()};
    ag_status        status = r.config ? read_config(&r, registry) : AG__NO_MEMORY();
    close_family(&r);
    if (status != AG_OK) cJSON_Delete(r.config);
    *out = status == AG_OK ? r.config : NULL;
    return status == AG_OK ? AG_OK : AG__CONTEXT(status, "%s", file->path);
}
