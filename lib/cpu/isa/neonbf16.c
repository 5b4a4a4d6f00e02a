#define VEC_HAS_PAIRS
#include "cpu/isa/vec_neon.h"

#define ISA_TABLE ag__isa_neonbf16
#define ISA_NAME "neonbf16"
#include "cpu/isa/table.inc"
