/* Exporting a model as one GGUF file for llama.cpp, with a Modelfile for Ollama beside it. */
#ifndef AG_EXPORT_GGUF_H
#define AG_EXPORT_GGUF_H

#include "export/saving.h"
#include "model/gguf_layout.h"

/* A tensor of the file: a merged weight, or else RoPE's factors. */
typedef struct ag__gguf_source {
    ag__gguf_place place;
    ag__merged     weight;
    const float   *factors;
    size_t         n_factors;
} ag__gguf_source;

/* Set the first two fields and zero the rest. ag__gguf_export_end ends it, whatever has failed. */
typedef struct ag__gguf_export {
    ag__saving *saving;
    const char *path;

    ag__gguf_layout   layout;
    ag__gguf_metadata metadata;
    AG__LIST(ag__gguf_source) sources;
    ag__gguf_tensor *tensors; /* one for each source */
    char            *modelfile_path;
    ag__string       modelfile;
    ag__mapping      written;
    ag__arena        arena;
} ag__gguf_export;

/* Works out all but the weights' values, and refuses what llama.cpp would run differently. It writes nothing.
 */
ag_status ag__gguf_export_plan(ag__gguf_export *job);
ag_status ag__gguf_export_write(ag__gguf_export *job);
/* A model with the weights of the written file. It must be destroyed before the export ends. */
ag_status ag__gguf_export_reload(ag__gguf_export *job, ag_model **out);
void      ag__gguf_export_end(ag__gguf_export *job);

/* ---- Parts of the plan ---- */

/* Adds the architecture's metadata, and sources for RoPE's factors. */
ag_status ag__gguf_describe_model(ag__gguf_export *job);
/* Adds the vocabulary, the special ids, the chat template and the sampling settings. */
ag_status ag__gguf_describe_tokenizer(ag__gguf_export *job);
/* `gguf_name` is the file's name without its folder. */
ag_status ag__modelfile_make(const ag_tokenizer *tokenizer, const char *gguf_name, const ag__log *log,
                             ag__string *text);

#endif
