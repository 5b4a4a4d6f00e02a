#include "cpu/isa/vec_avx2.h"

#define ISA_TABLE ag__isa_avx2
#define ISA_NAME "avx2"
#include "cpu/isa/table.inc"
