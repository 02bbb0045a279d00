/* Emulates AVX-512 with AVX2, to test and sweep the AVX-512 backend, which qemu cannot run:
 *
 *   CFLAGS="-Wno-psabi -include $PWD/tools/avx512_on_avx2.h" pip install .
 *
 * Each intrinsic of src_c/simd/avx512.h has a bitwise equal replacement. Requires GCC, and is slow.
 */
#define FA_AVX512_ON_AVX2

#ifdef __AVX512F__
#pragma GCC target("no-avx512f")
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

typedef union {
    __m512 ps;
    __m512d pd;
    __m512i si;
    __m256 half_ps[2];
    __m256d half_pd[2];
    __m256i half_si[2];
    __m128 quarter_ps[4];
    __m128i quarter_si[4];
    float lane_ps[16];
    double lane_pd[8];
    uint32_t lane_32[16];
    uint16_t lane_16[32];
} zmm;

#define EMULATED static inline __attribute__((unused))
#define FOR_RANGE(i, count) for (int i = 0; i < (count); i++)
#define RETURN_BY_HALVES(t, op, ...)                                                               \
    zmm r;                                                                                         \
    FOR_RANGE(h, 2) r.half_##t[h] = op(__VA_ARGS__);                                               \
    return r.t
#define GET_HALF(t, v) (zmm){.t = v}.half_##t[h]

/* The intrinsics that are common to float32 and float64. */
#define DEFINE_INTRINSICS(t, vec, real, size, lanes, mask)                                         \
    typedef int##size##_t bits_##t __attribute__((vector_size(64)));                               \
    typedef int##size##_t half_bits_##t __attribute__((vector_size(32)));                          \
    EMULATED vec set1_##t(real x) { RETURN_BY_HALVES(t, _mm256_set1_##t, x); }                     \
    EMULATED vec loadu_##t(const real *p) {                                                        \
        RETURN_BY_HALVES(t, _mm256_loadu_##t, p + h * lanes / 2);                                  \
    }                                                                                              \
    EMULATED vec sqrt_##t(vec a) { RETURN_BY_HALVES(t, _mm256_sqrt_##t, GET_HALF(t, a)); }         \
    EMULATED vec max_##t(vec a, vec b) {                                                           \
        RETURN_BY_HALVES(t, _mm256_max_##t, GET_HALF(t, a), GET_HALF(t, b));                       \
    }                                                                                              \
    EMULATED vec min_##t(vec a, vec b) {                                                           \
        RETURN_BY_HALVES(t, _mm256_min_##t, GET_HALF(t, a), GET_HALF(t, b));                       \
    }                                                                                              \
    EMULATED vec fmadd_##t(vec a, vec b, vec c) {                                                  \
        RETURN_BY_HALVES(t, _mm256_fmadd_##t, GET_HALF(t, a), GET_HALF(t, b), GET_HALF(t, c));     \
    }                                                                                              \
    EMULATED void stream_##t(void *p, vec a) {                                                     \
        if ((uintptr_t)p % 64) __builtin_trap();                                                   \
        memcpy(p, &a, 64);                                                                         \
    }                                                                                              \
    EMULATED vec mask_mov_##t(vec a, mask m, vec b) {                                              \
        half_bits_##t shifts;                                                                      \
        FOR_RANGE(i, lanes / 2) shifts[i] = 8 * sizeof(real) - 1 - i;                              \
        RETURN_BY_HALVES(                                                                          \
            t, _mm256_blendv_##t, GET_HALF(t, a), GET_HALF(t, b),                                  \
            (typeof(r.half_##t[0]))(((half_bits_##t){0} + (m >> h * lanes / 2)) << shifts));       \
    }                                                                                              \
    EMULATED vec maskz_mov_##t(mask m, vec a) { return mask_mov_##t((vec){0}, m, a); }             \
    static __attribute__((unused, noinline)) void copy_##t(void *dst, const void *src, mask m) {   \
        FOR_RANGE(i, 64) if (m >> i / sizeof(real) & 1)((char *)dst)[i] = ((const char *)src)[i];  \
    }                                                                                              \
    EMULATED vec maskz_loadu_##t(mask m, const void *p) {                                          \
        vec r = {0};                                                                               \
        copy_##t(&r, p, m);                                                                        \
        return r;                                                                                  \
    }                                                                                              \
    EMULATED void mask_storeu_##t(void *p, mask m, vec a) { copy_##t(p, &a, m); }                  \
    EMULATED vec permutex2var_##t(vec a, __m512i index, vec b) {                                   \
        vec table[] = {a, b};                                                                      \
        index = (__m512i)((bits_##t)index & (2 * lanes - 1));                                      \
        RETURN_BY_HALVES(t, _mm256_i##size##gather_##t, (real *)table, GET_HALF(si, index),        \
                         sizeof(real));                                                            \
    }                                                                                              \
    /* Supports only the maximum absolute value. A quiet NaN operand is ignored. */                \
    EMULATED vec range_##t(vec a, vec b, int operation) {                                          \
        if (operation != 0xb) __builtin_trap();                                                    \
        a = max_##t(a, -a), b = max_##t(b, -b);                                                    \
        RETURN_BY_HALVES(t, _mm256_blendv_##t, GET_HALF(t, max_##t(a, b)), GET_HALF(t, a),         \
                         _mm256_cmp_##t(GET_HALF(t, b), GET_HALF(t, b), _CMP_UNORD_Q));            \
    }                                                                                              \
    static __attribute__((unused, noinline)) vec scalef_##t(vec a, vec n) {                        \
        FOR_RANGE(i, lanes) {                                                                      \
            int exponent = n[i] < -9999 ? -9999 : n[i] < 9999 ? (int)n[i] : 9999;                  \
            a[i] = n[i] != n[i] ? n[i] : exponent ? (real)__builtin_scalbn(a[i], exponent) : a[i]; \
        }                                                                                          \
        return a;                                                                                  \
    }

DEFINE_INTRINSICS(ps, __m512, float, 32, 16, __mmask16)
DEFINE_INTRINSICS(pd, __m512d, double, 64, 8, __mmask8)

EMULATED __m512 cvtph_ps(__m256i a) {
    RETURN_BY_HALVES(ps, _mm256_cvtph_ps, (zmm){.half_si = {a}}.quarter_si[h]);
}
EMULATED __m512i set1_epi32(int x) { RETURN_BY_HALVES(si, _mm256_set1_epi32, x); }
EMULATED __m512i min_epu32(__m512i a, __m512i b) {
    RETURN_BY_HALVES(si, _mm256_min_epu32, GET_HALF(si, a), GET_HALF(si, b));
}

/* These take immediates, so they are macros. `lane` can use i and the operands A, B and C. */
#define MAP_LANES(type, field, count, a, b, c, lane)                                               \
    ({                                                                                             \
        __attribute__((unused)) zmm operands[] = {                                                 \
            {.ps = (__m512)(a)}, {.ps = (__m512)(b)}, {.ps = (__m512)(c)}};                        \
        __attribute__((unused)) zmm A = operands[0], B = operands[1], C = operands[2], R = {0};    \
        FOR_RANGE(i, count) R.field[i] = lane;                                                     \
        R.type;                                                                                    \
    })
#define BUILD_MASK(count, bits_per_part, a, b, part)                                               \
    ({                                                                                             \
        zmm A = {.ps = (__m512)(a)}, B = {.ps = (__m512)(b)};                                      \
        unsigned result_mask = 0;                                                                  \
        FOR_RANGE(i, count) result_mask |= (unsigned)(part) << i * bits_per_part;                  \
        result_mask;                                                                               \
    })
#define COMPARE_TO_MASK(t, lanes, a, b, predicate)                                                 \
    BUILD_MASK(2, lanes / 2, a, b,                                                                 \
               _mm256_movemask_##t(_mm256_cmp_##t(A.half_##t[i], B.half_##t[i], predicate)))
#define NO_OPERAND ((__m512){0})

#define _mm512_cmp_ps_mask compare_ps
#define _mm512_cmp_pd_mask compare_pd
#define compare_ps(a, b, predicate) COMPARE_TO_MASK(ps, 16, a, b, predicate)
#define compare_pd(a, b, predicate) COMPARE_TO_MASK(pd, 8, a, b, predicate)
#define _mm512_test_epi16_mask(a, b) BUILD_MASK(32, 1, a, b, (A.lane_16[i] & B.lane_16[i]) != 0)
#define _mm512_mask_cmpgt_epu16_mask(m, a, b)                                                      \
    (m & BUILD_MASK(32, 1, a, b, A.lane_16[i] > B.lane_16[i]))
#define _mm512_kand mask_and
#define _kand_mask8 mask_and
#define _mm512_kor mask_or
#define _kor_mask8 mask_or
#define _mm512_knot ~
#define _knot_mask8 ~
#define mask_and(a, b) (a & b)
#define mask_or(a, b) (a | b)

#define _mm512_shuffle_ps shuffle_ps
#define shuffle_ps(a, b, control)                                                                  \
    MAP_LANES(ps, half_ps, 2, a, b, NO_OPERAND,                                                    \
              _mm256_shuffle_ps(A.half_ps[i], B.half_ps[i], control))
#define _mm512_permute_ps(a, control) shuffle_ps(a, a, control)
#define _mm512_shuffle_f32x4(a, b, control)                                                        \
    MAP_LANES(ps, quarter_ps, 4, a, b, NO_OPERAND, (i < 2 ? A : B).quarter_ps[control >> 2 * i & 3])
#define _mm512_castps128_ps512(a) (zmm){.quarter_ps = {a}}.ps
#define _mm512_castsi256_si512(a) (zmm){.half_si = {a}}.si
#define _mm512_insertf32x4(a, b, lane_index)                                                       \
    MAP_LANES(ps, quarter_ps, 4, a, _mm512_castps128_ps512(b), NO_OPERAND,                         \
              i == lane_index ? B.quarter_ps[0] : A.quarter_ps[i])
#define _mm512_cvtps_ph(a, mode)                                                                   \
    MAP_LANES(half_si[0], quarter_si, 2, a, NO_OPERAND, NO_OPERAND,                                \
              _mm256_cvtps_ph(A.half_ps[i], mode))
#define _mm512_cvtepi32_epi16(a)                                                                   \
    MAP_LANES(half_si[0], lane_16, 16, a, NO_OPERAND, NO_OPERAND, A.lane_32[i])
#define _mm512_maskz_permutexvar_epi16(m, index, a)                                                \
    MAP_LANES(si, lane_16, 32, a, index, NO_OPERAND, m >> i & 1 ? A.lane_16[B.lane_16[i] % 32] : 0)
#define _mm512_permutex2var_epi16(a, index, b)                                                     \
    MAP_LANES(si, lane_16, 32, a, b, index, (C.lane_16[i] & 32 ? B : A).lane_16[C.lane_16[i] % 32])
#define _mm512_mask_add_epi16(other, m, a, b)                                                      \
    MAP_LANES(si, lane_16, 32, a, b, other, m >> i & 1 ? A.lane_16[i] + B.lane_16[i] : C.lane_16[i])
#define _mm512_andnot_si512(a, b) (~(a) & (b))
#define _mm512_storeu_si512(p, a) memcpy(p, (__m512i[]){a}, 64)

#define _mm512_cvtph_ps cvtph_ps
#define _mm512_set1_epi32 set1_epi32
#define _mm512_min_epu32 min_epu32
#define _mm512_set1_ps set1_ps
#define _mm512_set1_pd set1_pd
#define _mm512_loadu_ps loadu_ps
#define _mm512_loadu_pd loadu_pd
#define _mm512_sqrt_ps sqrt_ps
#define _mm512_sqrt_pd sqrt_pd
#define _mm512_max_ps max_ps
#define _mm512_max_pd max_pd
#define _mm512_min_ps min_ps
#define _mm512_min_pd min_pd
#define _mm512_fmadd_ps fmadd_ps
#define _mm512_fmadd_pd fmadd_pd
#define _mm512_stream_ps stream_ps
#define _mm512_stream_pd stream_pd
#define _mm512_mask_mov_ps mask_mov_ps
#define _mm512_mask_mov_pd mask_mov_pd
#define _mm512_maskz_mov_ps maskz_mov_ps
#define _mm512_maskz_mov_pd maskz_mov_pd
#define _mm512_maskz_loadu_ps maskz_loadu_ps
#define _mm512_maskz_loadu_pd maskz_loadu_pd
#define _mm512_mask_storeu_ps mask_storeu_ps
#define _mm512_mask_storeu_pd mask_storeu_pd
#define _mm512_permutex2var_ps permutex2var_ps
#define _mm512_permutex2var_pd permutex2var_pd
#define _mm512_range_ps range_ps
#define _mm512_range_pd range_pd
#define _mm512_scalef_ps scalef_ps
#define _mm512_scalef_pd scalef_pd
#endif
