#include "cpu/isa/vec_portable.h"

#define ISA_TABLE ag__isa_portable
#define ISA_NAME "portable"
#include "cpu/isa/table.inc"
