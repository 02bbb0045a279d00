/* The tanh approximation of GELU: x (1 + tanh u) / 2, where u is a cubic in x. */
#pragma once

#include "math/sigmoid.h"
#include "math/gaussian.h"

/* (1 + tanh u) / 2 = sigmoid(2u), and 2u = EXP_GELU_TANH.rate * x (x^2 + offset). The exponential
 * amplifies the cubic's rounding error about 100 times, so the cubic is a double word.
 * GELU_TANH_OFFSET_HI has trailing zero bits, which makes its difference from `factor` exact. */
#define GELU_TANH_UNDERFLOW_BOUND F32_OR_F64(-10.102f, -21.177) /* subnormal result below this */
#define GELU_TANH_GRAD_UNDERFLOW_BOUND F32_OR_F64(-10.238f, -21.224)
#define GELU_TANH_FAST_BOUND F32_OR_F64(9.6f, 20.9)
#define GELU_TANH_SATURATION_BOUND F32_OR_F64(6.0f, 8.0)

INLINE double_word gelu_tanh_cubic(vec x) {
    vec factor = v_mul_add(x, x, v_splat(GELU_TANH_OFFSET_HI));
    vec factor_lo = v_fma(x, x, GELU_TANH_OFFSET_HI - factor) + GELU_TANH_OFFSET_LO;
    double_word cubic = two_product(x, factor);
    return (double_word){cubic.hi, v_mul_add(x, factor_lo, cubic.lo)};
}

/* With fewer than 16 lanes, gathering a cubic per lane is faster than the exponential. With 16,
 * llvm-mca estimates that it is slower. */
#define GELU_TANH_USES_TABLE (FA_BITS == 32 && LANES < 16)

INLINE vec gelu_tanh_core(vec x) { return mul_sigmoid(x, EXP_GELU_TANH, gelu_tanh_cubic(x)); }

INLINE vec gelu_tanh_general(vec x) {
#if GELU_TANH_USES_TABLE
    vec correction = EVALUATE_CUBIC_TABLE(GELU_TANH_TABLE, v_abs(x));
    return v_mul_add(correction, v_splat(-CUBIC_TABLE_SCALE), v_max(x, v_splat(0)));
#else
    return extend_as_relu(gelu_tanh_core, x, GELU_TANH_UNDERFLOW_BOUND, GELU_TANH_SATURATION_BOUND);
#endif
}
