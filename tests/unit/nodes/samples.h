/* Custom nodes for the tests, written against the public header as a user's would be. */
#ifndef TEST_NODE_SAMPLES_H
#define TEST_NODE_SAMPLES_H

#include <anegrad/kernel.h>

extern const ag_node_type geglu_node;       /* the example's */
extern const ag_node_type experts_node;     /* uses every primitive that the ANE has */
extern const ag_node_type gated_heads_node; /* attention, with a learnt gate on its result */
extern const ag_node_type scaled_embedding_node, capped_head_node;

/* The same maths twice. written_node's `user` may name an output to get wrong by 3%. */
extern const ag_node_type derived_node, written_node;

#endif
