#include "cpu/isa/vec_neon.h"

#define ISA_TABLE ag__isa_neondot
#define ISA_NAME "neondot"
#include "cpu/isa/table.inc"
