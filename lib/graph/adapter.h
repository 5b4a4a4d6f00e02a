/* The parameters that an adapter adds to a graph. They are named after their module, as in PEFT.
 *
 * A linear layer computes W x + scale B A x, and an embedding adds scale B times the token's row of A. An
 * adapter may also bring its own copy of a parameter, which is then used and trained in the original's
 * place. A head that is tied to the embedding shares its weight but not its adapter. */
#ifndef AG_GRAPH_ADAPTER_H
#define AG_GRAPH_ADAPTER_H

#include "graph/graph.h"

#define AG__LORA_A ".lora_A.weight"         /* [rank, in] */
#define AG__LORA_B ".lora_B.weight"         /* [out, rank] */
#define AG__EMBEDDING_A ".lora_embedding_A" /* [vocabulary, rank]; PEFT stores its transpose */
#define AG__EMBEDDING_B ".lora_embedding_B" /* [hidden, rank] */
#define AG__COPY ".modules_to_save"         /* after the whole name of the original */
#define AG__HEAD_MODULE "lm_head"           /* what an adapter calls a tied head */
#define AG__ALL_LINEAR "all-linear"         /* as a target: every linear layer of the blocks */

/* The length of the module's name where `name` is a module's name and then `suffix`; otherwise 0. */
size_t ag__module_length(const char *name, const char *suffix);
/* The same for either kind of A. */
size_t ag__lora_module_length(const char *name);

/* Declares the adapter's copy of a parameter that the node has just declared, if it has one. */
void ag__declare_copy(ag_builder *b, const char *name, const char *suffix, ag__param original);
/* Declares A and B for a weight [out, in] that the node has just declared, if it is a target. */
void ag__declare_lora(ag_builder *b, const char *name, size_t out, size_t in);
/* Fails if a target names nothing. */
ag_status ag__check_lora_targets(const ag__graph *graph);

/* The adapter's parameter for the node's module `name`, or NULL. Its name ends with both suffixes. */
ag__param *ag__adapter_param(const ag_builder *b, const char *name, const char *suffix,
                             const char *last_suffix);

/* Adds a parameter under its whole name, unless the graph has it. */
void ag__graph_add_param(ag_builder *b, const char *whole_name, ag__param param);

#endif
