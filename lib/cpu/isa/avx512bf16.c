#include "cpu/isa/vec_avx512.h"

#define ISA_TABLE ag__isa_avx512bf16
#define ISA_NAME "avx512bf16"
#include "cpu/isa/table.inc"
