/* Models: a graph of nodes with its weights, on a device. */
#ifndef ANEGRAD_MODEL_H
#define ANEGRAD_MODEL_H

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ag_model    ag_model;
typedef struct ag_registry ag_registry; /* custom node types: see kernel.h */
typedef struct ag_graph    ag_graph;    /* nodes in order: see graph.h */

typedef struct ag_model_options {
    size_t             size;
    uint64_t           seed;         /* For the weights that are drawn and not loaded. Default: 0. */
    const ag_registry *registry;     /* Custom nodes and families. Default: the built-in ones only. */
    const char        *adapter;      /* A LoRA folder of PEFT or mlx-lm, to load on top. */
    size_t             lora_rank;    /* Above 0, adds a new LoRA adapter and freezes all else. */
    double             lora_alpha;   /* The adapter is scaled by alpha / rank. Default: twice the rank. */
    const char        *lora_targets; /* Such as "q_proj,v_proj". Default: every projection of the blocks. */
    const ag_graph    *graph;        /* Default: the nodes that the config names. */
    /* For ag_model_load: the path of a config whose keys replace the folder's. With it, or with `graph`,
     * the parameters that the folder's own graph lacks are drawn, and the device's log lists them. */
    const char *config;
    const char *train_only; /* as for ag_model_train_only. Default: everything, or the whole adapter. */
    /* "q8_0" or "q4_0" keeps the matrices quantized in memory, except while they are trained. Default: what
     * `adapter` was trained with, or else "none", which leaves them as they are stored. */
    const char *quantize;
} ag_model_options;

/* A model with random weights from a Hugging Face config.json, given as a file or as text. */
AG_API ag_status ag_model_create(ag_device *device, const char *config_path, const ag_model_options *options,
                                 ag_model **out);
AG_API ag_status ag_model_create_from_json(ag_device *device, const char *config_json,
                                           const ag_model_options *options, ag_model **out);
/* A model from a Hugging Face folder, a quantized folder of mlx-lm, or a GGUF file or its folder. Its weight
 * files are mapped until the model is destroyed. */
AG_API ag_status ag_model_load(ag_device *device, const char *folder, const ag_model_options *options,
                               ag_model **out);
AG_API void      ag_model_destroy(ag_model *model);

/* Writes a folder that transformers loads, or, for a model with an adapter, one that PEFT loads. */
AG_API ag_status ag_model_save(const ag_model *model, const char *folder);

/* How an export compares with the model, on a few tokens, once it is loaded again. */
typedef struct ag_export_result {
    size_t size;
    size_t n_tokens;
    double max_logit_difference, max_logit;
    /* The error in the logits, as a share of the adapter's effect on them. 0 in fp32, or with no adapter. */
    double rounding_error;
    double kl_divergence;     /* Of the export's predictions from the model's: the mean, in nats. */
    size_t n_same_top_tokens; /* The tokens after which both find the same next one likeliest. */
} ag_export_result;

typedef struct ag_export_options {
    size_t size;
    /* Of the stored weights: "fp32", "bf16", "fp16", or in GGUF "q8_0" or "q4_0". Default: "fp32". */
    const char *dtype;
    /* Saved with the model. The folder then holds exactly this model, or the export is refused. */
    const struct ag_tokenizer *tokenizer;
    /* "transformers" and "gguf" merge the adapter, if there is one, into the weights. "peft" and
     * "mlx-adapter" hold the adapter alone. For "gguf" the path is a new file, and the tokenizer is required.
     * For the others it is a folder. Default: "transformers", or "gguf" for a quantized dtype. */
    const char       *format;
    ag_export_result *result;      /* If not NULL, the export is loaded again and compared. */
    ag_stop_fn        should_stop; /* Stopping gives AG_ERR_CANCELLED, and leaves no unfinished file. */
    void             *should_stop_user;
} ag_export_options;

/* Writes a model for another program. The device's log is told if rounding to the dtype erases much of the
 * adapter's effect on the logits. */
AG_API ag_status ag_model_export(const ag_model *model, const char *path, const ag_export_options *options);

AG_API size_t ag_model_vocab_size(const ag_model *model);
/* The longest sequence that a model with learnt positions takes. 0 if there is no such limit. */
AG_API size_t ag_model_max_positions(const ag_model *model);

/* The folder or GGUF file that an adapter's config names as its base. A relative path is looked for from the
 * current folder, and then from each folder above the adapter. Free *folder with ag_free. */
AG_API ag_status ag_adapter_find_base(const char *adapter, char **folder);

/* Config values, with defaults filled in and under their usual keys: "hidden_size" works in every family.
 * A key with dots reaches into objects and lists. true and false count as 1 and 0. For a key that is absent
 * or of another kind, the first gives `fallback` and the second NULL. A string lasts as long as the model. */
AG_API double      ag_model_config_number(const ag_model *model, const char *key, double fallback);
AG_API const char *ag_model_config_string(const ag_model *model, const char *key);

/* Parameters, by their names in model.safetensors. Past the last index the name is NULL; an unknown
 * name has 0 values. Values are row-major, and `n_values` must be the parameter's. */
AG_API const char *ag_model_param_name(const ag_model *model, size_t index);
AG_API size_t      ag_model_param_size(const ag_model *model, const char *name);
AG_API ag_status ag_model_read_param(const ag_model *model, const char *name, float *values, size_t n_values);
AG_API ag_status ag_model_write_param(ag_model *model, const char *name, const float *values,
                                      size_t n_values);

typedef struct ag_param_info {
    size_t size;
    size_t rank; /* 2 for a matrix, 1 for a vector */
    size_t rows,
        cols; /* A linear layer's are [out,in], even if files hold it transposed. A vector has 1 column. */
    int is_trainable;
    int is_new; /* it was drawn, because the folder that was loaded has no such parameter */
} ag_param_info;

AG_API ag_status ag_model_param_info(const ag_model *model, const char *name, ag_param_info *info);

/* Both take a comma-separated list, and match the parameters whose names contain one of its items. An item
 * that matches none is an error. The first trains those and freezes the rest; the second freezes those and
 * leaves the rest. With a LoRA adapter, only the adapter can be trained. The model must have no trainer. */
AG_API ag_status ag_model_train_only(ag_model *model, const char *list);
AG_API ag_status ag_model_freeze(ag_model *model, const char *list);

/* A target that is left out of the loss. */
#define AG_NO_TARGET (-1)

/* Scores `batch` sequences of `seq` tokens. tokens, targets and losses are [batch][seq]; each loss is
 * in nats, and 0 where there is no target. The plan of the last shape used is kept. */
AG_API ag_status ag_model_score(ag_model *model, size_t batch, size_t seq, const int32_t *tokens,
                                const int32_t *targets, float *losses);

/* A decoder runs one sequence through a model piece by piece, with a KV cache for `capacity` tokens.
 * The model outlives it. */
typedef struct ag_decoder ag_decoder;

AG_API ag_status ag_decoder_create(ag_model *model, size_t capacity, ag_decoder **out);
AG_API void      ag_decoder_destroy(ag_decoder *decoder);
/* Appends tokens. *logits has the vocabulary's scores for the next one, until the decoder's next call. */
AG_API ag_status ag_decoder_feed(ag_decoder *decoder, const int32_t *tokens, size_t n_tokens,
                                 const float **logits);
/* Forgets all but the first n_tokens. */
AG_API void ag_decoder_rewind(ag_decoder *decoder, size_t n_tokens);

#ifdef __cplusplus
}
#endif
#endif
