/* Polynomials and piecewise polynomials. Coefficients are in order of increasing degree. */
#pragma once

#include "simd/simd.h"
#include "generated/coefficients.h"

#define ARRAY_SIZE(array) ((int)(sizeof(array) / sizeof *(array)))

/* Adding 1.5 * 2^MANTISSA_BITS rounds to an integer and leaves that integer in the low bits. */
#define MAGIC_BIAS F32_OR_F64(0x1.8p23f, 0x1.8p52)

/* output_scale * P(input_scale * x). Constant scales are folded into the coefficients at compile
 * time. */
INLINE vec horner(const real *coefficients, int count, vec x, real input_scale, real output_scale) {
    real factors[16] = {output_scale};
    PRAGMA_UNROLL for (int i = 1; i < count; i++) factors[i] = factors[i - 1] * input_scale;
    vec sum = v_splat(coefficients[count - 1] * factors[count - 1]);
    PRAGMA_UNROLL for (int i = count - 2; i >= 0; i--) {
        sum = v_mul_add(sum, x, v_splat(coefficients[i] * factors[i]));
    }
    return sum;
}

#define POLYNOMIAL(coefficients, x) horner(coefficients, ARRAY_SIZE(coefficients), x, 1, 1)

#if FA_BITS == 32
/* A piecewise cubic, of which each lane gathers one piece. Piece i is a cubic in a - i * width,
 * where width is a power of two. Requires a >= 0; NaN and any a beyond the table use the last
 * piece. */
INLINE vec evaluate_cubic_table(const real (*pieces)[4], int count, real width, vec a) {
    a = v_from_bits(v_min_u32(v_as_bits(a), v_as_bits(v_splat((count - 1) * width))));
    vec index = a + MAGIC_BIAS * width, offset = a - (index - MAGIC_BIAS * width);
    vec c[4];
    v_gather4(pieces, v_as_bits(index), c);
    return v_mul_add(v_mul_add(v_mul_add(c[3], offset, c[2]), offset, c[1]), offset, c[0]);
}

#define EVALUATE_CUBIC_TABLE(pieces, a)                                                            \
    evaluate_cubic_table(pieces, ARRAY_SIZE(pieces), pieces##_WIDTH, a)
#endif

#if HAS_LOOKUP32
/* A 32-piece polynomial whose tables fit in registers. Piece i is a polynomial in a - i *
 * PIECE_WIDTH, which is computed exactly. Requires 0 <= a <= PIECEWISE_BOUND. */
#define PIECEWISE_BOUND (31.49f * PIECE_WIDTH)

INLINE vec evaluate_piecewise(const real (*pieces)[32], int count, vec a) {
    vec index = v_mul_add(a, v_splat(1 / PIECE_WIDTH), v_splat(MAGIC_BIAS));
    vec offset = v_mul_add(index - MAGIC_BIAS, v_splat(-PIECE_WIDTH), a);
    vec sum = v_lookup(pieces[count - 1], v_as_bits(index));
    PRAGMA_UNROLL for (int i = count - 2; i >= 0; i--) {
        sum = v_mul_add(sum, offset, v_lookup(pieces[i], v_as_bits(index)));
    }
    return sum;
}

#define EVALUATE_PIECEWISE(pieces, a) evaluate_piecewise(pieces, ARRAY_SIZE(pieces), a)
#endif
