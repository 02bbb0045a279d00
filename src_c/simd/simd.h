/* The SIMD abstraction layer, in which every kernel is written.
 *
 * Each compilation selects one instruction set (-DFA_ISA=avx2) and one precision (-DFA_BITS=32).
 * The types are `real` (float or double), `vec` (LANES reals), `bits` (a vec as unsigned integers)
 * and `mask`. The operators + - * / work on vec, and the integer operators on bits. The suffix _n
 * marks a comparison with a scalar. A backend defines:
 *
 *   v_splat(r)                  r in every lane
 *   v_load_tail(p, n)           n <= LANES reals, then zeros; accesses no other memory
 *   v_store_tail(p, v, n)       stores the first n <= LANES lanes
 *   v_store_nontemporal(p, v)   a store to an aligned p that may bypass the cache
 *   v_store_fence()             orders non-temporal stores before later stores
 *   v_load_f16, v_load_bf16     LANES 16-bit floats, converted (float32 only)
 *   v_store_f16(p, v)           rounds to nearest even (float32 only)
 *   v_store_high16(p, b)        stores the high 16 bits of each lane (float32 only)
 *   v_store_bf16_pair(p, a, b)  two vectors rounded to nearest even, if HAS_BF16_PAIRS
 *   v_fma(a, b, c)              a*b + c with one rounding
 *   v_mul_add(a, b, c)          v_fma if HAS_FMA, else with two roundings
 *   v_sqrt(x)                   correctly rounded
 *   v_max, v_min(x, bound)      NaN if x is NaN
 *   v_min_u32(a, b)             the minimum, as unsigned integers (float32 only)
 *   v_lt, v_le, v_eq            false for NaN
 *   v_nlt(a, b)                 !(a < b), so true for NaN
 *   v_unordered(a, b)           true if a or b is NaN
 *   v_mask_and, v_mask_or, v_mask_not
 *   v_any(m), v_all(m)
 *   v_all_abs_lt_n(v[4], limit) true if every |v[j]| < limit / 4, and false if any is >= limit
 *   v_select(m, a, b)           m ? a : b
 *   v_select_or_zero(m, x)      m ? x : 0
 *   v_zero_if(m, x)             m ? 0 : x
 *   v_lookup(table, index)      table[index mod 2^LOOKUP_BITS], if LOOKUP_BITS > 0
 *   v_gather4(table, n, c)      c[i] = table[n mod 2^15][i], for i in 0..3 (float32 only)
 *   v_scalef(x, n)              x * 2^n for integer-valued n, if HAS_SCALEF
 *   v_shuffle_xor(v, distance)  lane i gets lane i ^ distance, a constant power of two
 */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNUSED __attribute__((unused))
#ifdef __clang__ /* with a count, Clang unrolls before inlining makes the bounds constant */
#define PRAGMA_UNROLL _Pragma("clang loop unroll(full)")
#else
#define PRAGMA_UNROLL _Pragma("GCC unroll 32")
#endif

#if FA_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#define F32_OR_F64(float32, float64) float32
#else
typedef double real;
typedef uint64_t real_bits;
#define F32_OR_F64(float32, float64) float64
#endif

#define MANTISSA_BITS F32_OR_F64(23, 52)
#define EXPONENT_BIAS F32_OR_F64(127, 1023)
#define REAL_MAX F32_OR_F64(FLT_MAX, DBL_MAX)
#define REAL_MIN F32_OR_F64(FLT_MIN, DBL_MIN)
#define REAL_EPSILON F32_OR_F64(FLT_EPSILON, DBL_EPSILON)
#define REAL_INFINITY ((real)__builtin_inf())
#define REAL_NAN ((real)__builtin_nan(""))
#define SIGN_BIT ((real_bits)1 << (FA_BITS - 1))

#define STRINGIFY_(text) #text
#define STRINGIFY(text) STRINGIFY_(text)
#include STRINGIFY(FA_ISA.h)

#define HAS_LOOKUP32 (LOOKUP_BITS == 5)

INLINE vec v_load(const void *src) {
    vec v;
    memcpy(&v, src, sizeof v);
    return v;
}

INLINE void v_store(void *dst, vec v) { memcpy(dst, &v, sizeof v); }

typedef union {
    vec value;
    bits raw;
} vec_bitcast;

INLINE bits v_as_bits(vec v) { return (vec_bitcast){.value = v}.raw; }
INLINE vec v_from_bits(bits b) { return (vec_bitcast){.raw = b}.value; }

INLINE vec v_abs(vec x) { return v_from_bits(v_as_bits(x) & ~SIGN_BIT); }
INLINE vec v_neg_abs(vec x) { return v_from_bits(v_as_bits(x) | SIGN_BIT); }
INLINE vec v_mul_sign(vec x, vec y) {
    return v_from_bits(v_as_bits(x) ^ (v_as_bits(y) & SIGN_BIT));
}
INLINE vec v_clamp(vec x, real low, real high) {
    return v_min(v_max(x, v_splat(low)), v_splat(high));
}
INLINE mask v_is_nan(vec x) { return v_unordered(x, x); }
INLINE mask v_lt_n(vec x, real bound) { return v_lt(x, v_splat(bound)); }
INLINE mask v_gt_n(vec x, real bound) { return v_lt(v_splat(bound), x); }
INLINE mask v_eq_n(vec x, real value) { return v_eq(x, v_splat(value)); }

/* Returns result, or x where x is NaN. A result built from comparisons would drop the NaN. */
INLINE vec v_propagate_nan(vec x, vec result) { return v_select(v_is_nan(x), x, result); }

INLINE vec v_iota(void) {
    static const real indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return v_load(indices);
}

INLINE real v_get_lane0(vec v) {
    real lane;
    memcpy(&lane, &v, sizeof lane);
    return lane;
}

/* d = LANES / 2, LANES / 4, ..., 1. Clang 22 cannot unroll the loop without the second counter. */
#define FOR_EACH_LANE_DISTANCE(d)                                                                  \
    PRAGMA_UNROLL for (int d = LANES / 2, remaining_ = __builtin_ctz(LANES); remaining_ > 0;       \
                       d /= 2, remaining_--)

/* Adds lane i + LANES/2 to lane i, then lane i + LANES/4, and so on. rows/walk.h relies on this
 * order. */
INLINE real v_reduce_sum(vec v) {
    FOR_EACH_LANE_DISTANCE (distance) v += v_shuffle_xor(v, distance);
    return v_get_lane0(v);
}

INLINE real v_reduce_max(vec v) {
    FOR_EACH_LANE_DISTANCE (distance) {
        v = v_max(v, v_shuffle_xor(v, distance));
    }
    return v_get_lane0(v);
}

#if FA_BITS == 32
/* The high 16 bits of the result are v rounded to nearest even. A NaN is truncated instead, because
 * a carry could turn it into a number. */
INLINE vec v_round_to_bf16(vec v) {
    bits rounded = (v_as_bits(v) + 0x7fff) + ((v_as_bits(v) >> 16) & 1);
    return v_select(v_eq(v, v), v_from_bits(rounded), v);
}

INLINE void v_store_bf16(void *dst, vec v) { v_store_high16(dst, v_as_bits(v_round_to_bf16(v))); }

#ifndef HAS_BF16_PAIRS
INLINE void v_store_bf16_pair(void *dst, vec a, vec b) {
    v_store_bf16(dst, a);
    v_store_bf16((char *)dst + LANES * 2, b);
}
#endif
#endif
