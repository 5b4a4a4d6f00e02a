/* The vector types of a set with VEC_BYTES. C's operators work on them. */
#include "cpu/isa/isa.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))

/* For a loop whose count is a constant once its function is inlined. Clang takes GCC's form as a factor,
 * applies it before inlining, and is left with the sums in memory. */
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define KEEP_ROLLED _Pragma("clang loop unroll(disable)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#define KEEP_ROLLED _Pragma("GCC unroll 1")
#endif

typedef float    vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t  ivec __attribute__((vector_size(VEC_BYTES)));
typedef uint32_t uvec __attribute__((vector_size(VEC_BYTES)));

enum { LANES = VEC_BYTES / 4 };

/* `mask` is the result of a comparison. */
INLINE vec vec_select(ivec mask, vec if_set, vec otherwise) {
    return (vec)((mask & (ivec)if_set) | (~mask & (ivec)otherwise));
}

/* Each lane rounded to bf16, in its low half. */
INLINE uvec vec_bf16_bits(vec x) {
    uvec bits = (uvec)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    ivec is_nan = (ivec)(bits & 0x7fffffff) > 0x7f800000;
    return (uvec)vec_select(is_nan, (vec)(bits | 0x400000), (vec)rounded) >> 16;
}
