#include "cpu/isa/vec_neon.h"

#define ISA_TABLE ag__isa_neon
#define ISA_NAME "neon"
#include "cpu/isa/table.inc"
