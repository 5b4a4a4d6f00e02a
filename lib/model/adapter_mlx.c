/* mlx-lm's LoRA adapters: adapter_config.json and adapters.safetensors. A module adds scale (x a) b to its
 * row vector, so "lora_a" [in, rank] and "lora_b" [rank, out] are the transposes of A and B. */
#include "model/adapter.h"

#include <math.h>
#include <stdlib.h>

ag_status ag__mlx_check(const cJSON *config) {
    const char *type = "lora";
    AG__TRY(ag__json_string(config, "fine_tune_type", &type));
    if (cJSON_IsTrue(ag__json_get(config, "use_dora"))) type = "dora";
    if (strcmp(type, "lora") == 0) return AG_OK;
    return AG__FAIL(
        AG_ERR_UNSUPPORTED,
        "mlx-lm's \"fine_tune_type\" \"%.200s\" is not supported; only \"lora\" is. \"mlx_lm.fuse\" "
        "turns it into a model folder",
        type);
}

/* mlx-lm calls the layers under the head "model" in every family. In transformers, that is the first word of
 * the embedding's name. */
static const char *module_name(ag__adapter *adapter, const char *embedding, const char *name, size_t length) {
    if (strncmp(name, "model.", strlen("model.")) != 0 || length < strlen("model."))
        return ag__adapter_name(adapter, name, length, "");
    const char *rest = ag__adapter_name(adapter, name + strlen("model"), length - strlen("model"), "");
    return rest ? ag__adapter_name(adapter, embedding, strcspn(embedding, "."), rest) : NULL;
}

static ag_status add(ag__adapter *adapter, const ag__lora *lora, const ag__stored_tensor *stored,
                     const char *module, const char *suffix, bool is_transposed) {
    const char *param = ag__adapter_name(adapter, module, strlen(module), suffix);
    return ag__adapter_add(adapter, lora,
                           (ag__adapter_tensor){stored, param, .is_transposed = is_transposed});
}

static ag_status add_tensor(ag__adapter *adapter, const ag__lora *lora, const ag__graph *base,
                            const ag__stored_tensor *stored) {
    size_t a_length = ag__module_length(stored->name, ".lora_a"),
           b_length = ag__module_length(stored->name, ".lora_b");
    if (!a_length && !b_length)
        return AG__FAIL(AG_ERR_UNSUPPORTED, "tensor \"%.200s\" is not a LoRA factor", stored->name);
    const char *embedding = base->params.items[0].name;
    const char *module    = module_name(adapter, embedding, stored->name, a_length + b_length);
    if (!module) return AG__NO_MEMORY();
    if (ag__module_length(embedding, ".weight") != strlen(module) ||
        strncmp(embedding, module, strlen(module)) != 0)
        return add(adapter, lora, stored, module, a_length ? AG__LORA_A : AG__LORA_B, true);

    AG__TRY(add(adapter, lora, stored, module, a_length ? AG__EMBEDDING_A : AG__EMBEDDING_B, !a_length));
    /* Unlike PEFT, mlx-lm gives a tied head the embedding's update. */
    if (!ag__tied_embedding(base)) return AG_OK;
    return add(adapter, lora, stored, AG__HEAD_MODULE, a_length ? AG__LORA_B : AG__LORA_A, false);
}

ag_status ag__mlx_read(const cJSON *config, const ag__graph *base, ag__adapter *adapter, ag__lora *lora) {
    const cJSON *settings = ag__json_get(config, "lora_parameters");
    lora->scale           = NAN;
    AG__TRY(ag__json_size(settings, "rank", &lora->rank));
    AG__TRY(ag__json_number(settings, "scale", &lora->scale));
    if (lora->rank == 0 || lora->rank > AG__MOST_LORA_RANK || isnan(lora->scale))
        return AG__FAIL(AG_ERR_FILE, "\"lora_parameters\" must have a \"scale\", and a \"rank\" from 1 to %d",
                        AG__MOST_LORA_RANK);
    for (size_t i = 0; i < adapter->file.n_tensors; i++)
        AG__TRY(add_tensor(adapter, lora, base, &adapter->file.tensors[i]));
    return AG_OK;
}
