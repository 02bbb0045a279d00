/* AVX-512 F, DQ, BW and VL. simd.h states each operation's contract. */
#include <immintrin.h>

#define LANES F32_OR_F64(16, 8)
#define LOOKUP_BITS F32_OR_F64(5, 4)
#define HAS_SCALEF 1
#define OP(name) F32_OR_F64(_mm512_##name##_ps, _mm512_##name##_pd)
#define COMPARE F32_OR_F64(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)

typedef real vec __attribute__((vector_size(64)));
typedef F32_OR_F64(__mmask16, __mmask8) mask;
typedef real_bits bits __attribute__((vector_size(64)));

#include "simd/x86.h"

INLINE mask v_tail_mask(int count) { return (mask)((1u << count) - 1); }
INLINE vec v_load_tail(const void *p, int n) { return OP(maskz_loadu)(v_tail_mask(n), p); }
INLINE void v_store_tail(void *p, vec v, int n) { OP(mask_storeu)(p, v_tail_mask(n), v); }

INLINE vec v_scalef(vec x, vec n) { return OP(scalef)(x, n); }

INLINE mask v_mask_and(mask a, mask b) { return F32_OR_F64(_kand_mask16, _kand_mask8)(a, b); }
INLINE mask v_mask_or(mask a, mask b) { return F32_OR_F64(_kor_mask16, _kor_mask8)(a, b); }
INLINE mask v_mask_not(mask m) { return F32_OR_F64(_knot_mask16, _knot_mask8)(m); }
INLINE bool v_any(mask m) { return m != 0; }
INLINE bool v_all(mask m) { return m == v_tail_mask(LANES); }
INLINE vec v_select(mask m, vec a, vec b) { return OP(mask_mov)(b, m, a); }
INLINE vec v_select_or_zero(mask m, vec x) { return OP(maskz_mov)(m, x); }
INLINE vec v_zero_if(mask m, vec x) { return OP(mask_mov)(x, m, v_splat(0)); }

INLINE vec v_max_abs(vec a, vec b) { return OP(range)(a, b, 0xb); }
INLINE bool v_all_abs_lt_n(const vec v[4], real limit) {
    vec max_abs = v_max_abs(v_max_abs(v[0], v[1]), v_max_abs(v[2], v[3]));
    return !v_any(v_nlt(max_abs, v_splat(limit)));
}

INLINE vec v_lookup(const real *table, bits index) {
    return OP(permutex2var)(OP(loadu)(table), (__m512i)index, OP(loadu)(table + LANES));
}

INLINE vec v_shuffle_xor(vec v, int distance) {
    __m512 words = (__m512)v;
    switch (distance * sizeof(real)) {
    case 32: return (vec)_mm512_shuffle_f32x4(words, words, 0x4e);
    case 16: return (vec)_mm512_shuffle_f32x4(words, words, 0xb1);
    case 8: return (vec)_mm512_permute_ps(words, 0x4e);
    default: return (vec)_mm512_permute_ps(words, 0xb1);
    }
}

#if FA_BITS == 32
INLINE bits v_min_u32(bits a, bits b) { return (bits)_mm512_min_epu32((__m512i)a, (__m512i)b); }

INLINE void v_gather4(const real (*table)[4], bits index, vec columns[4]) {
    const real *rows[LANES];
    v_gather4_addresses(table, index, rows);
    vec v[4];
    PRAGMA_UNROLL for (int i = 0; i < 4; i++) {
        v[i] = _mm512_castps128_ps512(_mm_load_ps(rows[i]));
        v[i] = _mm512_insertf32x4(v[i], _mm_load_ps(rows[i + 4]), 1);
        v[i] = _mm512_insertf32x4(v[i], _mm_load_ps(rows[i + 8]), 2);
        v[i] = _mm512_insertf32x4(v[i], _mm_load_ps(rows[i + 12]), 3);
    }
    v_transpose4x4(v, columns);
}

INLINE vec v_load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
/* One 16-bit permute replaces a zero extension and a shift. */
INLINE vec v_load_bf16(const void *p) {
    const bits to_high_halves = (bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)to_high_halves,
                                               _mm512_castsi256_si512(_mm256_loadu_si256(p)));
}
INLINE void v_store_f16(void *p, vec v) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void v_store_high16(void *p, bits b) {
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)(b >> 16)));
}

/* Packs the 16-bit halves first, so that each rounding instruction covers both vectors. */
#define HAS_BF16_PAIRS
INLINE void v_store_bf16_pair(void *p, vec a, vec b) {
    static const uint32_t table[] = {0x00010001, 0x80008000, 0x7fff7fff};
    const uint32_t *constants = table;
    __asm__("" : "+r"(constants)); /* stops GCC from rematerializing the constants at each use */
    const __m512i one = _mm512_set1_epi32(constants[0]), half = _mm512_set1_epi32(constants[1]);
    const bits even =
        (bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
    __m512i low = _mm512_permutex2var_epi16((__m512i)a, (__m512i)even, (__m512i)b);
    __m512i high = _mm512_permutex2var_epi16((__m512i)a, (__m512i)(even + 0x10001), (__m512i)b);
    __m512i carry_room = _mm512_andnot_si512(
        high, _mm512_set1_epi32(constants[2])); /* 0 in a NaN that would carry */
    __mmask32 round_up = _mm512_mask_cmpgt_epu16_mask(
        _mm512_test_epi16_mask(carry_room, carry_room), low | (high & one), half);
    _mm512_storeu_si512(p, _mm512_mask_add_epi16(high, round_up, high, one));
}
#endif
