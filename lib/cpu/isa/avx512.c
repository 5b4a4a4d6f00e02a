#include "cpu/isa/vec_avx512.h"

#define ISA_TABLE ag__isa_avx512
#define ISA_NAME "avx512"
#include "cpu/isa/table.inc"
