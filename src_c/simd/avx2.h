/* AVX2 with FMA and F16C. simd.h states each operation's contract. */
#include <immintrin.h>

#define LANES F32_OR_F64(8, 4)
#define LOOKUP_BITS F32_OR_F64(3, 0)
#define HAS_SCALEF 0
#define OP(name) F32_OR_F64(_mm256_##name##_ps, _mm256_##name##_pd)
#define COMPARE OP(cmp)

typedef real vec __attribute__((vector_size(32)));
typedef vec mask;
typedef real_bits bits __attribute__((vector_size(32)));

#include "simd/x86.h"

INLINE __m256i v_tail_mask(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (8 / LANES)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINE vec v_load_tail(const void *p, int n) { return OP(maskload)(p, v_tail_mask(n)); }
/* Uses partial stores, because a masked store takes about 20 cycles on AMD cores. */
INLINE void v_store_tail(void *p, vec v, int n) {
    char *dst = p;
    const size_t bytes = n * sizeof(real);
    __m128 remaining = _mm256_castps256_ps128((__m256)v);
    if (bytes & 32) memcpy(dst, &v, 32);
    if (bytes & 16) {
        memcpy(dst, &remaining, 16);
        dst += 16, remaining = _mm256_extractf128_ps((__m256)v, 1);
    }
    if (bytes & 8) {
        memcpy(dst, &remaining, 8);
        dst += 8, remaining = _mm_movehl_ps(remaining, remaining);
    }
    if (bytes & 4) memcpy(dst, &remaining, 4);
}

INLINE mask v_mask_and(mask a, mask b) { return OP (and)(a, b); }
INLINE mask v_mask_or(mask a, mask b) { return OP(or)(a, b); }
INLINE mask v_mask_not(mask m) { return (mask) ~(bits)m; }
INLINE bool v_any(mask m) { return OP(movemask)(m) != 0; }
INLINE bool v_all(mask m) { return OP(movemask)(m) == (1 << LANES) - 1; }
INLINE vec v_select(mask m, vec a, vec b) { return OP(blendv)(b, a, m); }
INLINE vec v_select_or_zero(mask m, vec x) { return OP (and)(m, x); }
INLINE vec v_zero_if(mask m, vec x) { return OP(andnot)(m, x); }

/* Takes the maximum of the bit patterns as integers, so that a NaN cannot hide a large lane. */
INLINE bool v_all_abs_lt_n(const vec v[4], real limit) {
    __m256i abs_bits[4];
    PRAGMA_UNROLL for (int j = 0; j < 4; j++) abs_bits[j] = (__m256i)((bits)v[j] & ~SIGN_BIT);
    __m256i max_abs = _mm256_max_epu32(_mm256_max_epu32(abs_bits[0], abs_bits[1]),
                                       _mm256_max_epu32(abs_bits[2], abs_bits[3]));
    return !v_any(v_nlt((vec)max_abs, v_splat(limit)));
}

INLINE vec v_shuffle_xor(vec v, int distance) {
    __m256 words = (__m256)v;
    switch (distance * sizeof(real)) {
    case 16: return (vec)_mm256_permute2f128_ps(words, words, 1);
    case 8: return (vec)_mm256_permute_ps(words, 0x4e);
    default: return (vec)_mm256_permute_ps(words, 0xb1);
    }
}

#if FA_BITS == 32
INLINE vec v_lookup(const real *table, bits index) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}

INLINE bits v_min_u32(bits a, bits b) { return (bits)_mm256_min_epu32((__m256i)a, (__m256i)b); }

INLINE void v_gather4(const real (*table)[4], bits index, vec columns[4]) {
    const real *rows[LANES];
    v_gather4_addresses(table, index, rows);
    vec v[4];
    PRAGMA_UNROLL for (int i = 0; i < 4; i++) v[i] = _mm256_loadu2_m128(rows[i + 4], rows[i]);
    v_transpose4x4(v, columns);
}

INLINE vec v_load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec v_load_bf16(const void *p) {
    return (vec)((bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
}
INLINE void v_store_f16(void *p, vec v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void v_store_high16(void *p, bits b) {
    __m256i halves = (__m256i)(b >> 16);
    _mm_storeu_si128(
        p, _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
#endif
