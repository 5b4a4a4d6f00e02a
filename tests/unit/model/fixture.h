/* What the tests of models share: a device that keeps its notices, and a small model. */
#ifndef TEST_MODEL_FIXTURE_H
#define TEST_MODEL_FIXTURE_H

#include "support/support.h"

#include "model/weights.h"

#define EMBEDDING "model.embed_tokens.weight"
#define QUERY "model.layers.1.self_attn.q_proj"
#define FINAL_NORM "model.norm.weight"

extern ag_device *device;
extern char       notices[4096];

/* Around a cmocka group. */
int open_device(void **state);
int close_device(void **state);

/* Hidden size 48, 4 heads of 32 and 2 KV heads. It lasts until the next call. */
const char *small_config(bool is_tied);
ag_model   *small_model(bool is_tied, ag_model_options options);
/* Saves one to scratch_path(name), and returns that. */
const char *small_folder(const char *name, bool is_tied);

/* A parameter's values. They last until the next call but one. */
float *values_of(const ag_model *model, const char *name);
void   fill_param(ag_model *model, const char *name, float value);
void   assert_same_params(const ag_model *actual, const ag_model *expected);

/* Writes a safetensors file again without the tensor `dropped` and with `added`; either may be NULL. */
void rewrite_tensors(const char *path, const char *dropped, const ag__stored_tensor *added);

#endif
