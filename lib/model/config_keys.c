/* Keys of a config that nothing reads: misspelt, harmless or unknown. */
#include "model/config.h"

#include "base/memory.h"

#include <ctype.h>
#include <string.h>

enum { MOST_EDITS = 2 };

/* clang-format off */
static const char *const used_keys[] = {
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act", "rms_norm_eps",
    "initializer_range", "tie_word_embeddings", "attention_bias", "mlp_bias", "attention_dropout",
    "max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "rope_interleaved",
    "partial_rotary_factor", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types",
    "original_max_position_embeddings", "quantization_config", AG__NODES_KEY,
};

static const char *const harmless_keys[] = {
    "architectures", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype",
    "transformers_version", "transformers.js_config", "use_cache", "pretraining_tp", "is_llama_config",
};
/* clang-format on */

static bool is_listed(const char *key, const char *const *list, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(key, list[i]) == 0) return true;
    return false;
}

/* `config` may not have its family yet. */
static bool is_known(const ag__config *config, const char *key) {
    const cJSON *renamed;
    cJSON_ArrayForEach (renamed, config->renamed_keys) {
        if (cJSON_IsString(renamed) && strcmp(key, renamed->valuestring) == 0) return true;
    }
    return key[0] == '_' || is_listed(key, used_keys, AG__COUNT(used_keys)) ||
           is_listed(key, harmless_keys, AG__COUNT(harmless_keys)) || ag__config_family_has(config, key);
}

/* Case and the kind of separator cost no edit. */
static int fold(char letter) {
    return letter == '-' || letter == ' ' ? '_' : tolower((unsigned char)letter);
}

static bool within_edits(const char *a, const char *b, int edits) {
    while (*a && fold(*a) == fold(*b))
        a++, b++;
    if (!*a && !*b) return true;
    return edits > 0 &&
           ((*a && within_edits(a + 1, b, edits - 1)) || (*b && within_edits(a, b + 1, edits - 1)) ||
            (*a && *b && within_edits(a + 1, b + 1, edits - 1)));
}

const char *ag__config_misspelling(const ag__config *config, const cJSON *object, const char *wanted) {
    const cJSON *item;
    if (cJSON_GetObjectItemCaseSensitive(object, wanted)) return NULL;
    cJSON_ArrayForEach (item, object) {
        if (!is_known(config, item->string) && within_edits(item->string, wanted, MOST_EDITS))
            return item->string;
    }
    return NULL;
}

static ag_status check_spelling(const ag__config *config, const ag__config_reading *reading,
                                const char *wanted) {
    const char *changed = ag__config_misspelling(config, reading->changes, wanted);
    const char *typed   = changed ? changed : ag__config_misspelling(config, config->source, wanted);
    if (!typed) return AG_OK;
    ag__set_error("unknown key \"%s\"; did you mean \"%s\"?", typed, wanted);
    if (reading->is_handwritten || changed) return AG_ERR_FILE;
    ag__notice(reading->log, "%s: %s", reading->name, ag_last_error());
    return AG_OK;
}

ag_status ag__config_check_keys(const ag__config *config, const ag__config_reading *reading) {
    const cJSON *item;
    for (size_t i = 0; i < AG__COUNT(used_keys); i++)
        AG__TRY(check_spelling(config, reading, ag__config_key_name(config, used_keys[i])));
    cJSON_ArrayForEach (item, config->family_keys) {
        if (!is_listed(item->string, used_keys, AG__COUNT(used_keys)))
            AG__TRY(check_spelling(config, reading, item->string));
    }
    const cJSON *handwritten = reading->is_handwritten ? config->source : reading->changes;
    cJSON_ArrayForEach (item, handwritten) {
        if (!reading->registry && !is_known(config, item->string))
            ag__notice(reading->log, "%s: the unknown key \"%.200s\" is ignored", reading->name,
                       item->string);
    }
    return AG_OK;
}
