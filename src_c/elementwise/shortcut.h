/* Three optional ways for a function to be quicker in its usual case.
 *
 * SHORTCUT(function, condition, quick): the loop uses `quick` in the lanes where `condition`
 * holds, and skips `function` where it holds throughout. The choice is per lane, so no result
 * depends on its neighbours.
 *
 * NEXT_SHORTCUT(function, condition, quick): the same, for the lanes that SHORTCUT has left.
 *
 * WITHIN(function, limit, unguarded): for |x| < limit, `unguarded` has the same bits as the
 * function (or as its shortcut), and serves each block that lies wholly in that range.
 *
 * The expressions see the operands of op.h.
 */
#pragma once

#include "elementwise/op.h"

typedef mask condition(OP_OPERANDS);

typedef struct {
    condition *applies;
    elementwise_op *quick;
} shortcut;

typedef struct {
    real limit;
    elementwise_op *unguarded;
} range;

#define NAMED_SHORTCUT(name, holds, value)                                                         \
    INLINE mask name##_applies(OP_OPERANDS) { return holds; }                                      \
    INLINE vec name##_quick(OP_OPERANDS) { return value; }                                         \
    static const shortcut name = {name##_applies, name##_quick}

#define SHORTCUT(function, holds, value)                                                           \
    ASSERT_REGISTERED(function);                                                                   \
    NAMED_SHORTCUT(function##_shortcut, holds, value)

#define NEXT_SHORTCUT(function, holds, value)                                                      \
    ASSERT_REGISTERED(function);                                                                   \
    NAMED_SHORTCUT(function##_next_shortcut, holds, value)

#define WITHIN(function, limit, value)                                                             \
    ASSERT_REGISTERED(function);                                                                   \
    INLINE vec function##_unguarded(OP_OPERANDS) { return value; }                                 \
    static const range function##_range = {limit, function##_unguarded}
