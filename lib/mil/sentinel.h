/* The ANE never makes a NaN: inf - inf is 0 there, and an infinity that meets a sigmoid or a negative
 * power ends as an ordinary number anywhere. So an overflow may leave no trace in a kernel's outputs. */
#ifndef AG_MIL_SENTINEL_H
#define AG_MIL_SENTINEL_H

#include "ir/ir.h"

/* Adds to an expanded function, in proven ops, a value [1,1,1,1] that is infinite if an infinity arose
 * and reached an op that could hide it. Gives 0 if there is no such op, or after an error. */
ag__id ag__overflow_sentinel(ag__func *func);

#endif
