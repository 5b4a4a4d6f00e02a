/* The built-in node types and families. Their files use the public headers alone, as a plug-in's would.
 * A family chooses among the nodes' forms with the settings under "builtin", which docs/kernels.md lists. */
#ifndef AG_KERNELS_BUILTIN_H
#define AG_KERNELS_BUILTIN_H

#include <anegrad/family.h>

extern const ag_node_type ag__embedding_node, ag__attention_node, ag__ffn_node, ag__head_node;

#define AG_FAMILY(name) extern const ag_family ag__##name##_family;
#include "families.def"
#undef AG_FAMILY

/* The RMSNorm of the built-in nodes. An empty name stands for no norm. */
void   ag__declare_block_norm(ag_builder *b, const char *name, size_t channels);
ag_val ag__block_norm(ag_builder *b, const char *name, ag_val x);

#endif
