/* AArch64 Advanced SIMD. simd.h states each operation's contract. */
#include <arm_neon.h>

#define LANES F32_OR_F64(4, 2)
#define LOOKUP_BITS 0
#define HAS_SCALEF 0
#define HAS_FMA 1
#define OP(name) F32_OR_F64(v##name##q_f32, v##name##q_f64)

typedef F32_OR_F64(float32x4_t, float64x2_t) vec;
typedef F32_OR_F64(uint32x4_t, uint64x2_t) bits;
typedef bits mask;

INLINE vec v_splat(real r) { return F32_OR_F64(vdupq_n_f32, vdupq_n_f64)(r); }

INLINE vec v_load_tail(const void *p, int n) {
    vec v = v_splat(0);
    PRAGMA_UNROLL for (int i = 0; i < LANES; i++) {
        real lane = 0;
        if (i < n) memcpy(&lane, (const char *)p + i * sizeof lane, sizeof lane);
        v[i] = lane;
    }
    return v;
}
INLINE void v_store_tail(void *p, vec v, int n) {
    PRAGMA_UNROLL for (int i = 0; i < LANES; i++) {
        real lane = v[i];
        if (i < n) memcpy((char *)p + i * sizeof lane, &lane, sizeof lane);
    }
}
/* Arm cores detect sequential writes of whole cache lines, so a plain store suffices. */
INLINE void v_store_nontemporal(void *p, vec v) { OP(st1)(p, v); }
INLINE void v_store_fence(void) {}

INLINE vec v_fma(vec a, vec b, vec c) { return OP(fma)(c, a, b); }
INLINE vec v_mul_add(vec a, vec b, vec c) { return v_fma(a, b, c); }
INLINE vec v_sqrt(vec x) { return OP(sqrt)(x); }
INLINE vec v_max(vec x, vec bound) { return OP(max)(x, bound); }
INLINE vec v_min(vec x, vec bound) { return OP(min)(x, bound); }

INLINE mask v_lt(vec a, vec b) { return OP(clt)(a, b); }
INLINE mask v_le(vec a, vec b) { return OP(cle)(a, b); }
INLINE mask v_eq(vec a, vec b) { return OP(ceq)(a, b); }
INLINE mask v_nlt(vec a, vec b) { return ~v_lt(a, b); }
INLINE mask v_unordered(vec a, vec b) { return ~(v_eq(a, a) & v_eq(b, b)); }
INLINE mask v_mask_and(mask a, mask b) { return a & b; }
INLINE mask v_mask_or(mask a, mask b) { return a | b; }
INLINE mask v_mask_not(mask m) { return ~m; }
INLINE bool v_any(mask m) { return vmaxvq_u32((uint32x4_t)m) != 0; }
INLINE bool v_all(mask m) { return vminvq_u32((uint32x4_t)m) != 0; }
INLINE vec v_select(mask m, vec a, vec b) { return OP(bsl)(m, a, b); }
INLINE vec v_select_or_zero(mask m, vec x) { return (vec)((bits)x & m); }
INLINE vec v_zero_if(mask m, vec x) { return (vec)((bits)x & ~m); }

INLINE bool v_all_abs_lt_n(const vec v[4], real limit) {
    vec squares = v_fma(v[3], v[3], v_fma(v[2], v[2], v_fma(v[1], v[1], v[0] * v[0])));
    return v_all(v_lt(squares, v_splat(limit * limit)));
}

INLINE vec v_shuffle_xor(vec v, int distance) {
    float32x4_t words = (float32x4_t)v;
    return (vec)(distance * sizeof(real) == 8 ? vextq_f32(words, words, 2) : vrev64q_f32(words));
}

#if FA_BITS == 32
INLINE bits v_min_u32(bits a, bits b) { return vminq_u32(a, b); }

INLINE void v_gather4(const real (*table)[4], bits index, vec columns[4]) {
    vec even[2], odd[2];
    PRAGMA_UNROLL for (int i = 0; i < 2; i++) {
        uint64_t pair = ((uint64x2_t)index)[i];
        vec first = vld1q_f32(table[pair & 0x7fff]), second = vld1q_f32(table[pair >> 32 & 0x7fff]);
        even[i] = vuzp1q_f32(first, second), odd[i] = vuzp2q_f32(first, second);
    }
    columns[0] = vuzp1q_f32(even[0], even[1]), columns[1] = vuzp1q_f32(odd[0], odd[1]);
    columns[2] = vuzp2q_f32(even[0], even[1]), columns[3] = vuzp2q_f32(odd[0], odd[1]);
}

INLINE vec v_load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE vec v_load_bf16(const void *p) {
    return (vec)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(p)), 16);
}
INLINE void v_store_f16(void *p, vec v) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(v))); }
INLINE void v_store_high16(void *p, bits b) { vst1_u8(p, vreinterpret_u8_u16(vshrn_n_u32(b, 16))); }
#endif
