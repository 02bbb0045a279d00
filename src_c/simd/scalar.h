/* Plain C, with one lane. simd.h states each operation's contract. */
#include "layout/half.h"

#define LANES 1
#define LOOKUP_BITS 4
#define HAS_SCALEF 0

typedef real vec;
typedef real_bits bits;
typedef bool mask;

INLINE vec v_splat(real r) { return r; }

INLINE vec v_load_tail(const void *p, int n) {
    vec v = 0;
    if (n) memcpy(&v, p, sizeof v);
    return v;
}
INLINE void v_store_tail(void *p, vec v, int n) {
    if (n) memcpy(p, &v, sizeof v);
}
INLINE void v_store_nontemporal(void *p, vec v) { v_store_tail(p, v, 1); }
INLINE void v_store_fence(void) {}

#if defined(__FP_FAST_FMA) || defined(__ARM_FEATURE_FMA)
#define HAS_FMA 1
INLINE vec v_fma(vec a, vec b, vec c) { return F32_OR_F64(__builtin_fmaf, __builtin_fma)(a, b, c); }
INLINE vec v_mul_add(vec a, vec b, vec c) { return v_fma(a, b, c); }
#else
#define HAS_FMA 0
/* A product of two floats is exact in a double, and the double rounding adds at most 2^-29 ULP. */
INLINE vec v_fma(vec a, vec b, vec c) {
    return F32_OR_F64((float)((double)a * b + c), __builtin_fma(a, b, c));
}
INLINE vec v_mul_add(vec a, vec b, vec c) { return a * b + c; }
#endif

INLINE vec v_sqrt(vec x) { return F32_OR_F64(__builtin_sqrtf, __builtin_sqrt)(x); }

INLINE mask v_lt(vec a, vec b) { return a < b; }
INLINE mask v_le(vec a, vec b) { return a <= b; }
INLINE mask v_eq(vec a, vec b) { return a == b; }
INLINE mask v_nlt(vec a, vec b) { return !(a < b); }
INLINE mask v_unordered(vec a, vec b) { return __builtin_isunordered(a, b); }
INLINE mask v_mask_and(mask a, mask b) { return a & b; }
INLINE mask v_mask_or(mask a, mask b) { return a | b; }
INLINE mask v_mask_not(mask m) { return !m; }
INLINE bool v_any(mask m) { return m; }
INLINE bool v_all(mask m) { return m; }

/* Branch-free, because a branch on the sign of typical data is mispredicted half the time. */
INLINE vec v_select(mask m, vec a, vec b) {
    union {
        vec value;
        bits raw;
    } if_true = {a}, if_false = {b};
    if_false.raw ^= (if_false.raw ^ if_true.raw) & -(bits)m;
    return if_false.value;
}
INLINE vec v_select_or_zero(mask m, vec x) { return v_select(m, x, 0); }
INLINE vec v_zero_if(mask m, vec x) { return v_select(m, 0, x); }

/* Hides a constant from GCC, which would compile a maximum against a constant to a branch. */
INLINE vec v_optimization_barrier(vec v) {
    union {
        vec value;
        bits raw;
    } cast = {v};
    if (__builtin_constant_p(v)) __asm__("" : "+r"(cast.raw));
    return cast.value;
}
INLINE vec v_max(vec x, vec bound) {
    return x < v_optimization_barrier(bound) ? v_optimization_barrier(bound) : x;
}
INLINE vec v_min(vec x, vec bound) {
    return v_optimization_barrier(bound) < x ? v_optimization_barrier(bound) : x;
}
INLINE bool v_all_abs_lt_n(const vec v[4], real limit) {
    vec abs_values[4];
    PRAGMA_UNROLL for (int j = 0; j < 4; j++) abs_values[j] =
        F32_OR_F64(__builtin_fabsf, __builtin_fabs)(v[j]);
    return (abs_values[0] + abs_values[1]) + (abs_values[2] + abs_values[3]) < limit;
}

INLINE vec v_lookup(const real *table, bits index) { return table[index % (1 << LOOKUP_BITS)]; }
INLINE vec v_shuffle_xor(vec v, int distance UNUSED) { return v; }

#if FA_BITS == 32
INLINE bits v_min_u32(bits a, bits b) { return a < b ? a : b; }
INLINE void v_gather4(const real (*table)[4], bits index, vec columns[4]) {
    PRAGMA_UNROLL for (int i = 0; i < 4; i++) columns[i] = table[index & 0x7fff][i];
}

INLINE vec v_load_f16(const void *p) { return fa_f16_to_f32(fa_load_u16(p)); }
INLINE vec v_load_bf16(const void *p) { return fa_bf16_to_f32(fa_load_u16(p)); }
INLINE void v_store_f16(void *p, vec v) { fa_store_u16(p, fa_f32_to_f16(v)); }
INLINE void v_store_high16(void *p, bits b) { fa_store_u16(p, (uint16_t)(b >> 16)); }
#endif
