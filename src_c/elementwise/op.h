/* An elementwise op is a function of the vector x and the parameters param0, param1 and param2.
 * This file defines how the kernel loop passes them. */
#pragma once

#include "backend.h"

_Static_assert(FA_MAX_PARAMETERS == 3, "the macros below assume FA_MAX_PARAMETERS == 3");

#define OP_OPERANDS vec x UNUSED, vec param0 UNUSED, vec param1 UNUSED, vec param2 UNUSED
/* Vector j of the block x and of each block in params[]. */
#define OPERANDS(j) x.v[j], params[0].v[j], params[1].v[j], params[2].v[j]

#define CALL_0(f) f(x)
#define CALL_1(f) f(x, param0)
#define CALL_2(f) f(x, param0, param1)
#define CALL_3(f) f(x, param0, param1, param2)

typedef vec elementwise_op(OP_OPERANDS);

enum {
#define ACTIVATION(name, family, f, ...) f##_is_registered, f##_grad_is_registered,
#define INTERNAL_KERNEL(f, ...) f##_is_registered,
#include "activations.def"
};

/* Without this, a declaration for a misspelled function would compile and be ignored. */
#define ASSERT_REGISTERED(function) _Static_assert(function##_is_registered >= 0, "")
