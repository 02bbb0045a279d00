/* The signature of an elementwise kernel, and a declaration of each kernel in the registry. */
#pragma once

#include "backend.h"

/* The operands are contiguous, and satisfy can_kernel_load. */
typedef struct {
    fa_operand operand[FA_SLOT_COUNT];
    real parameter[FA_MAX_PARAMETERS]; /* unused if has_array_parameters */
    bool has_array_parameters;
    bool is_nontemporal; /* requires an aligned OUT */
} kernel_args;

/* Requires count >= BLOCK. A partial last block is shifted back to overlap the previous block. */
typedef void elementwise_kernel(const kernel_args *args, ptrdiff_t count);

#define ACTIVATION(name, family, f, ...)                                                           \
    elementwise_kernel BACKEND(f##_kernel), BACKEND(f##_grad_kernel);
#define INTERNAL_KERNEL(f, ...) elementwise_kernel BACKEND(f##_kernel);
#include "activations.def"

INLINE bool can_kernel_load(fa_operand operand) {
    bool is_16_bit = FA_BITS == 32 && (operand.type == FA_F16 || operand.type == FA_BF16);
    return !operand.is_byte_swapped && (operand.type == REAL_TYPE || is_16_bit);
}
