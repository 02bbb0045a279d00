/* The exponential, by range reduction: e^x = 2^k * e^r, where k is a multiple of 2^-LOOKUP_BITS and
 * r is the remainder.
 *
 * Arithmetic that underflows is several times slower on x86, so functions return 0 in place of a
 * subnormal result, without computing it.
 */
#pragma once

#include "math/extended_precision.h"

/* ln(REAL_MIN), rounded up. */
#define LOG_REAL_MIN F32_OR_F64(-87.33654f, -708.3964185322641)
/* For z at this bound, even z^2 e^-z is below half an ULP of 1, so adding it to 1 has no effect. */
#define EXP_SATURATION_BOUND F32_OR_F64(24, 48)
/* For abs(x) < EXP_FAST_BOUND, exp(x) is a normal number, so it needs no overflow or underflow
 * check. */
#define EXP_FAST_BOUND F32_OR_F64(80, 690)
/* For z above this bound, z e^-z is subnormal. */
#define EXP_UNDERFLOW_BOUND F32_OR_F64(91.86f, 714.97)
/* A scale factor that keeps e^-z normal and e^z finite for z <= EXP_UNDERFLOW_BOUND. */
#define PRESCALE_EXPONENT F32_OR_F64(8, 16)
#define PRESCALE_UP F32_OR_F64(0x1p8f, 0x1p16)
#define PRESCALE_DOWN F32_OR_F64(0x1p-8f, 0x1p-16)
/* Clamping z to +-EXP_CLAMP_BOUND changes no result: no product with two parameters and one dy
 * brings e^z back into range from there. */
#define EXP_CLAMP_BOUND F32_OR_F64(400, 2900)

/* The value power * (1 + poly), left unevaluated so that the caller can fuse its next operation. */
typedef struct {
    vec power, poly;
} exp_terms;

/* The constants for e^(factor * rate * x). factor is a signed power of two, so the scaling is
 * exact. */
INLINE exp_constants scale_exp_rate(exp_constants constants, real factor) {
    return (exp_constants){constants.rate * factor, constants.log2e * factor,
                           constants.ln2_hi / factor, constants.ln2_lo / factor};
}

#define EXP_NEGATED scale_exp_rate(EXP_NATURAL, -1)
/* Range reduction with ln 2 in one word. The error grows with |x|, which is harmless in a function
 * that saturates faster than that. */
#define EXP_SINGLE_STEP                                                                            \
    ((exp_constants){1, EXP_NATURAL.log2e, EXP_NATURAL.ln2_hi + EXP_NATURAL.ln2_lo, 0})

/* x = k * (ln2_hi + ln2_lo) + remainder, where k is a multiple of 2^-table_bits. */
typedef struct {
    bits index, exponent; /* k + shift, aligned as a table index and as an exponent field */
    vec remainder;
} reduced_argument;

/* Cody-Waite reduction. ln2_hi has few enough bits that k * ln2_hi and the first subtraction are
 * exact. */
INLINE reduced_argument reduce_argument(exp_constants constants, double_word x, vec shift,
                                        int table_bits) {
    vec magic_bias = shift + (MAGIC_BIAS / (1 << table_bits) + (table_bits ? 0 : EXPONENT_BIAS));
    vec rounded = v_mul_add(x.hi, v_splat(constants.log2e), magic_bias);
    vec k = rounded - magic_bias;
    vec r = v_mul_add(k, v_splat(-constants.ln2_hi), x.hi);
    r = (constants.ln2_lo != 0 ? v_mul_add(k, v_splat(-constants.ln2_lo), r) : r) + x.lo;
    return (reduced_argument){v_as_bits(rounded),
                              v_as_bits(rounded) << (MANTISSA_BITS - table_bits), r};
}

INLINE exp_terms exp_without_table(exp_constants constants, double_word x, vec shift) {
    reduced_argument z = reduce_argument(constants, x, shift, 0);
    vec r = z.remainder * constants.rate;
    return (exp_terms){v_from_bits(z.exponent), v_mul_add(r * r, POLYNOMIAL(EXP_POLY, r), r)};
}

#if LOOKUP_BITS
INLINE vec lookup_power(const real *table, reduced_argument z) {
    return v_from_bits(v_as_bits(v_lookup(table, z.index)) + z.exponent);
}
#endif

/* 2^shift * e^(rate * x), for an integer-valued shift and a result in the normal range. */
INLINE exp_terms exp_parts(exp_constants constants, double_word x, vec shift) {
#if LOOKUP_BITS
    reduced_argument z = reduce_argument(constants, x, shift, LOOKUP_BITS);
    vec poly = horner(EXP_TABLE_POLY, ARRAY_SIZE(EXP_TABLE_POLY), z.remainder, constants.rate,
                      constants.rate);
    return (exp_terms){lookup_power(EXP_TABLE, z), z.remainder * poly};
#else
    return exp_without_table(constants, x, shift);
#endif
}

/* The value power * factor, left unevaluated so that the caller can fuse an addition. */
typedef struct {
    vec power, factor;
} exp_product;

/* Like exp_parts, but saves the caller one operation at the cost of one more rounding.
 * EXP_FACTOR_BASE keeps the factor just below 1, where that rounding error is half as large, and is
 * chosen to halve the table's rounding errors. */
INLINE exp_product exp_factors(exp_constants constants, double_word x, vec shift) {
    reduced_argument z = reduce_argument(constants, x, shift, LOOKUP_BITS);
    vec r = z.remainder;
#if LOOKUP_BITS
    vec poly = horner(EXP_FACTOR_POLY, ARRAY_SIZE(EXP_FACTOR_POLY), r, constants.rate,
                      constants.rate * EXP_FACTOR_BASE);
    return (exp_product){lookup_power(EXP_FACTOR_TABLE, z),
                         v_mul_add(r, poly, v_splat(EXP_FACTOR_BASE))};
#else
    vec quadratic_term =
        horner(EXP_POLY, ARRAY_SIZE(EXP_POLY), r, constants.rate, constants.rate * constants.rate);
    vec poly = v_mul_add(r, quadratic_term, v_splat(constants.rate));
    return (exp_product){v_from_bits(z.exponent), v_mul_add(r, poly, v_splat(1))};
#endif
}

INLINE vec evaluate_exp_product(exp_product e) { return e.power * e.factor; }
INLINE vec exp_product_add(exp_product e, real addend) {
    return v_mul_add(e.power, e.factor, v_splat(addend));
}

INLINE vec evaluate_exp_terms(exp_terms e) { return v_mul_add(e.power, e.poly, e.power); }

/* e + addend. Where e is the larger term, only the last addition's rounding is significant. */
INLINE vec exp_terms_add(exp_terms e, real addend) {
    return e.power + v_mul_add(e.power, e.poly, v_splat(addend));
}

/* 2^shift * e^(rate * a) for rate < 0 and a >= 0, with a subnormal result flushed to zero. */
INLINE vec exp_negative_ftz(exp_constants constants, double_word a, vec shift) {
    vec max_input = (LOG_REAL_MIN - shift * (real)0.693147) / constants.rate;
    mask is_normal = v_nlt(max_input, a.hi);
    a.hi = v_select_or_zero(is_normal, a.hi); /* avoids a subnormal unused power */
    return v_select_or_zero(is_normal, evaluate_exp_terms(exp_parts(constants, a, shift)));
}

INLINE mask is_in_exp_fast_range(vec z) { return v_lt_n(v_abs(z), EXP_FAST_BOUND); }
/* Whether parameter is in (2^-10, 2^10). Then scaling a fast-path result by it cannot overflow or
 * underflow, and its reciprocal is a normal number. */
INLINE mask is_in_parameter_fast_range(vec parameter) {
    return v_mask_and(v_gt_n(parameter, (real)0x1p-10), v_lt_n(parameter, (real)0x1p10));
}

INLINE vec exp_fast(vec x) {
    return evaluate_exp_product(exp_factors(EXP_NATURAL, dw_from_vec(x), v_splat(0)));
}

/* e^-|x|. exp_neg_abs_fast requires a normal result; exp_neg_abs flushes a subnormal to zero. */
INLINE vec exp_neg_abs_fast(vec x) { return exp_fast(v_neg_abs(x)); }
INLINE vec exp_neg_abs(vec x) {
    mask is_normal = v_nlt(v_neg_abs(x), v_splat(LOG_REAL_MIN));
    return v_select_or_zero(is_normal, exp_neg_abs_fast(v_select_or_zero(is_normal, x)));
}

/* 2^shift e^(rate * x) - 1. Uses no table, because the subtraction would amplify the rounding error
 * of a table entry. */
INLINE vec expm1_scaled(exp_constants constants, double_word x, vec shift) {
    exp_terms e = exp_without_table(constants, x, shift);
    return v_mul_add(e.power, e.poly, e.power - 1);
}

/* e^x - 1 for x <= 2. The result is unspecified for a larger x. */
INLINE vec expm1_negative(vec x) {
    return expm1_scaled(EXP_SINGLE_STEP, dw_from_vec(v_max(x, v_splat(-EXP_SATURATION_BOUND))),
                        v_splat(0));
}

/* The part of the binary exponent of e^z that lies outside [-max_exponent, max_exponent]. */
INLINE vec compute_excess_exponent(vec z, real max_exponent) {
    vec k = v_round(z * EXP_NATURAL.log2e);
    return k - v_clamp(k, -max_exponent, max_exponent);
}

/* e^z for any z. The result's `value` is within 2^+-48, so float32 can multiply it by two more
 * factors of moderate size before the exponent is applied. */
INLINE scaled_float sf_exp(double_word z) {
    z = dw_clamp(z, -EXP_CLAMP_BOUND, EXP_CLAMP_BOUND);
    vec exponent = compute_excess_exponent(z.hi, 48);
    return (scaled_float){evaluate_exp_terms(exp_parts(EXP_NATURAL, z, -exponent)), exponent};
}

/* e^z - 1 for any z. The result's `exponent` is nonzero only above 2^80, where subtracting 1 has no
 * effect in either precision. */
INLINE scaled_float sf_expm1(double_word z) {
    z = dw_clamp(z, -EXP_SATURATION_BOUND, EXP_CLAMP_BOUND);
    vec exponent = compute_excess_exponent(z.hi, 80);
    return (scaled_float){expm1_scaled(EXP_NATURAL, z, -exponent), exponent};
}
