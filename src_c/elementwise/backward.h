/* Two optional declarations for a derivative, for inputs where derivative * dy is not the right
 * result.
 *
 * ZERO_GRAD_REGION(derivative, predicate): the function is constant where `predicate` is true, so
 * the backward pass returns 0 there even if dy is infinite or NaN. A derivative that has only
 * underflowed to 0 does not qualify.
 *
 * GRAD_OVERFLOW_PATH(derivative, value): `value` is the derivative as a scaled_float. It is used in
 * the lanes where the derivative overflows, since its product with a small dy may be finite.
 *
 * Both expressions can use the operands of op.h. `predicate` can also use the derivative's value,
 * `grad`.
 */
#pragma once

#include "math/extended_precision.h"
#include "elementwise/op.h"

typedef mask zero_grad_predicate(OP_OPERANDS, vec grad);
typedef scaled_float scaled_float_op(OP_OPERANDS);

#define ZERO_GRAD_REGION(derivative, predicate)                                                    \
    ASSERT_REGISTERED(derivative);                                                                 \
    INLINE mask derivative##_is_zero_grad(OP_OPERANDS, vec grad UNUSED) { return predicate; }      \
    static zero_grad_predicate *const derivative##_zero_grad_region = derivative##_is_zero_grad

#define GRAD_OVERFLOW_PATH(derivative, value)                                                      \
    ASSERT_REGISTERED(derivative);                                                                 \
    INLINE scaled_float derivative##_as_scaled_float(OP_OPERANDS) { return value; }                \
    static scaled_float_op *const derivative##_overflow_path = derivative##_as_scaled_float
