/* A small model of custom nodes, with its device and trainer. */
#ifndef TEST_NODE_FIXTURE_H
#define TEST_NODE_FIXTURE_H

#include "samples.h"
#include "support/support.h"

#include <anegrad/anegrad.h>

enum { VOCAB = 67, SEQ = 19, BATCH = 2, N_TOKENS = SEQ * BATCH };

/* A config with these members in its "graph_nodes". No size is a multiple of a vector. */
#define CONFIG_WITH(nodes) CONFIG_AND("\"graph_nodes\": {" nodes "}")
#define CONFIG_AND(members)                                                                           \
    "{\"model_type\": \"llama\", \"vocab_size\": 67, \"hidden_size\": 36, \"intermediate_size\": 50," \
    " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"initializer_range\": 0.2, " members "}"

#define EVERY_SAMPLE                                                                        \
    CONFIG_WITH("\"embedding\": \"scaled_embedding\", \"0\": [\"gated_heads\", \"geglu\"]," \
                " \"1\": [\"attention\", \"experts\", \"written\"], \"head\": \"capped_head\"")

typedef struct setting {
    ag_device_options device; /* the CPU in fp32 unless it says otherwise */
    ag_model_options  model;  /* has the samples unless it has a registry */
    size_t            recompute;
} setting;

typedef struct test_model {
    ag_device  *device;
    ag_model   *model;
    ag_trainer *trainer;
} test_model;

extern const int32_t *const TOKENS; /* N_TOKENS + 1 of them */

ag_device   *open_device(ag_device_options options);
ag_registry *register_samples(void);
test_model   open_model(const char *config, setting how);
void         close_model(test_model *self);

/* Returns the last step's loss. */
double take_steps(const test_model *self, size_t n_steps);
/* The largest relative error of a tensor, between models that have the same parameters. */
double weight_error(const ag_model *actual, const ag_model *expected);
double gradient_error(const test_model *actual, const test_model *expected);
/* Of the second sequence's losses, token by token through a decoder, against scoring. */
double decoding_error(ag_model *decoded, ag_model *scored);

#endif
