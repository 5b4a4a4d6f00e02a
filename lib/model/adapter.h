/* Reading LoRA adapters, as PEFT and mlx-lm store them. graph/adapter.h has the maths and our names. */
#ifndef AG_MODEL_ADAPTER_H
#define AG_MODEL_ADAPTER_H

#include "base/json.h"
#include "base/safetensors.h"
#include "graph/adapter.h"

#define AG__ADAPTER_CONFIG_FILE "adapter_config.json"
#define AG__ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
#define AG__MLX_WEIGHTS_FILE "adapters.safetensors"
#define AG__PEFT_PREFIX "base_model.model." /* before a parameter's name, in PEFT's file */
/* In the metadata of a model's weights: the fingerprints of the adapters that were merged into them. */
#define AG__MERGED_KEY "anegrad_merged_adapters"

enum { AG__MOST_LORA_RANK = 4096 };

/* A tensor of an adapter's file, and the parameter that it gives its values to. */
typedef struct ag__adapter_tensor {
    const ag__stored_tensor *stored;
    const char              *param;
    bool                     is_transposed;
    bool replaces_base; /* PEFT may store a frozen weight of the base too, and loads it over the base's */
} ag__adapter_tensor;

/* An adapter that was loaded. Zeroed is none. */
typedef struct ag__adapter {
    const char     *folder;
    ag__safetensors file;
    AG__LIST(ag__adapter_tensor) tensors;
    AG__LIST(ag__lora_module) modules;
    AG__LIST(const char *) copies;
    ag__arena arena;
} ag__adapter;

struct ag_model;

/* Reads the folder into model->adapter, and says what a graph needs for it. The model's graph is
 * still the base's. */
ag_status ag__adapter_open(struct ag_model *model, const char *folder, ag__lora *lora);
/* Gives the graph's adapter parameters their values. */
ag_status ag__adapter_map(struct ag_model *model);
/* To be called once the base's weights are mapped. It applies the adapter's tensors that replace them, and
 * gives a notice if the adapter has been merged into them already. */
ag_status ag__adapter_meet_base(struct ag_model *model);
void      ag__adapter_free(ag__adapter *adapter);

/* A hash of the adapter's values, as 16 hexadecimal digits. */
ag_status ag__adapter_fingerprint(const struct ag_model *model, char text[17]);
/* The fingerprints that the model's files record, with spaces between them; "" for none. */
const char *ag__merged_adapters(const struct ag_model *model);

/* ---- The formats. Each fills the adapter's lists from its open file, and sets the default rank and scale.
 * Messages lack the config's name. ---- */

ag_status ag__peft_check(const cJSON *config);
ag_status ag__peft_read(const cJSON *config, ag__adapter *adapter, ag__lora *lora);
ag_status ag__mlx_check(const cJSON *config);
ag_status ag__mlx_read(const cJSON *config, const ag__graph *base, ag__adapter *adapter, ag__lora *lora);

/* The adapter's own copy of the first `length` bytes of `name`, then `suffix`. NULL when memory runs out. */
const char *ag__adapter_name(ag__adapter *adapter, const char *name, size_t length, const char *suffix);
/* Lists a tensor, and for an A also its module, with the default rank and scale. */
ag_status ag__adapter_add(ag__adapter *adapter, const ag__lora *lora, ag__adapter_tensor tensor);

#endif
