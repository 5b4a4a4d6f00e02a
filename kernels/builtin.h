/* The built-in node types. Their files use the public headers alone, as a custom node's would. */
#ifndef AG_KERNELS_BUILTIN_H
#define AG_KERNELS_BUILTIN_H

#include <anegrad/kernel.h>

extern const ag_node_type ag__embedding_node, ag__attention_node, ag__ffn_node, ag__head_node;

#endif
