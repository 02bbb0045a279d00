/* The kernel loop, into which every activation and derivative is inlined. */
#pragma once

#include "elementwise/backward.h"
#include "elementwise/kernels.h"
#include "elementwise/shortcut.h"

typedef struct {
    vec v[UNROLL];
} block;

INLINE block load_block(fa_operand src, ptrdiff_t i) {
    block b;
#if FA_BITS == 32
    if (UNLIKELY(src.type != FA_F32)) {
        if (src.type == FA_F16) {
            FOR_EACH_UNROLLED (j) b.v[j] = v_load_f16(src.data + (i + j * LANES) * 2);
        } else {
            FOR_EACH_UNROLLED (j) b.v[j] = v_load_bf16(src.data + (i + j * LANES) * 2);
        }
        return b;
    }
#endif
    FOR_EACH_UNROLLED (j) b.v[j] = v_load(src.data + (i + j * LANES) * REAL_SIZE);
    return b;
}

INLINE void store_block(fa_operand dst, ptrdiff_t i, block b, bool is_nontemporal) {
#if FA_BITS == 32
    if (UNLIKELY(dst.type != FA_F32)) {
        if (dst.type == FA_F16) {
            FOR_EACH_UNROLLED (j) v_store_f16(dst.data + (i + j * LANES) * 2, b.v[j]);
        } else {
            v_store_bf16_pair(dst.data + i * 2, b.v[0], b.v[1]);
            v_store_bf16_pair(dst.data + (i + 2 * LANES) * 2, b.v[2], b.v[3]);
        }
        return;
    }
#endif
    if (UNLIKELY(is_nontemporal)) {
        FOR_EACH_UNROLLED (j) v_store_nontemporal(dst.data + (i + j * LANES) * REAL_SIZE, b.v[j]);
    } else {
        FOR_EACH_UNROLLED (j) v_store(dst.data + (i + j * LANES) * REAL_SIZE, b.v[j]);
    }
}

/* Stops Clang from merging two branches that differ only in their op into one indirect call. */
#ifdef __clang__
#define NO_MERGE __attribute__((nomerge))
#else
#define NO_MERGE
#endif

INLINE block apply_with_range_check(elementwise_op op, range unchecked_range, block x,
                                    const block params[FA_MAX_PARAMETERS]) {
    block y;
    if (unchecked_range.unguarded && LIKELY(v_all_abs_lt_n(x.v, unchecked_range.limit))) {
        FOR_EACH_UNROLLED (j) NO_MERGE y.v[j] = unchecked_range.unguarded(OPERANDS(j));
        return y;
    }
    FOR_EACH_UNROLLED (j) NO_MERGE y.v[j] = op(OPERANDS(j));
    return y;
}

INLINE bool is_true_in_all_lanes(condition applies, block x,
                                 const block params[FA_MAX_PARAMETERS]) {
    mask combined = applies(OPERANDS(0));
    FOR_EACH_UNROLLED (j)
        if (j) combined = v_mask_and(combined, applies(OPERANDS(j)));
    return v_all(combined);
}

INLINE bool is_true_in_any_lane(condition applies, block x, const block params[FA_MAX_PARAMETERS]) {
    mask combined = applies(OPERANDS(0));
    FOR_EACH_UNROLLED (j)
        if (j) combined = v_mask_or(combined, applies(OPERANDS(j)));
    return v_any(combined);
}

/* Returns y with the fast path's result in the lanes where it applies. The fast path gets x = 0 in
 * the other lanes, whose values could cause slow subnormal arithmetic. */
INLINE block blend_fast_path(shortcut fast_path, block y, block x,
                             const block params[FA_MAX_PARAMETERS]) {
    if (!fast_path.applies || !is_true_in_any_lane(fast_path.applies, x, params)) return y;
    FOR_EACH_UNROLLED (j) {
        mask applies = fast_path.applies(OPERANDS(j));
        x.v[j] = v_select_or_zero(applies, x.v[j]);
        y.v[j] = v_select(applies, fast_path.quick(OPERANDS(j)), y.v[j]);
    }
    return y;
}

INLINE block apply_op(elementwise_op op, shortcut fast_path, shortcut next_fast_path,
                      range unchecked_range, block x, const block params[FA_MAX_PARAMETERS]) {
    if (!fast_path.applies) return apply_with_range_check(op, unchecked_range, x, params);
    /* Evaluated before the branches, so that the compiler hoists terms that depend only on the
     * parameters. */
    bool all_use_next_path =
        next_fast_path.applies && (int)is_true_in_all_lanes(next_fast_path.applies, x, params) &
                                      !is_true_in_any_lane(fast_path.applies, x, params);
    if (LIKELY(is_true_in_all_lanes(fast_path.applies, x, params)))
        return apply_with_range_check(fast_path.quick, unchecked_range, x, params);
    if (LIKELY(all_use_next_path))
        return apply_with_range_check(next_fast_path.quick, (range){0}, x, params);
    return blend_fast_path(fast_path,
                           blend_fast_path(next_fast_path,
                                           apply_with_range_check(op, (range){0}, x, params), x,
                                           params),
                           x, params);
}

/* The compile-time properties of one kernel. */
typedef struct {
    elementwise_op *op;
    shortcut fast_path, next_fast_path;
    range unchecked_range;
    zero_grad_predicate *zero_grad_region;
    scaled_float_op *overflow_path;
    bool has_second_factor;
    int final_factor;
} kernel_traits;

/* grad * up * dy for a gated unit, where |grad| is at most about 1. Where grad * up overflows or
 * underflows, up * dy is computed first: it is out of range only if the whole product is. */
INLINE vec triple_product(vec grad, vec up, vec dy) {
    vec partial_product = grad * up;
    mask underflowed = v_mask_and(v_lt_n(v_abs(partial_product), REAL_MIN), v_lt_n(v_abs(up), 1));
    mask reordered = v_mask_or(underflowed, v_eq_n(v_abs(partial_product), REAL_INFINITY));
    return v_select(reordered, grad, partial_product) * (v_select(reordered, up, v_splat(1)) * dy);
}

INLINE block multiply_by_factors(const kernel_args *args, ptrdiff_t i, kernel_traits traits,
                                 block y, block x, const block params[FA_MAX_PARAMETERS]) {
    block factor = load_block(args->operand[FA_FACTOR], i), product;
    if (traits.has_second_factor && UNLIKELY(args->operand[FA_FACTOR2].data)) {
        block dy = load_block(args->operand[FA_FACTOR2], i);
        FOR_EACH_UNROLLED (j) product.v[j] = triple_product(y.v[j], factor.v[j], dy.v[j]);
    } else {
        FOR_EACH_UNROLLED (j) product.v[j] = y.v[j] * factor.v[j];
    }
    FOR_EACH_UNROLLED (j) {
        mask overflowed = v_eq_n(v_abs(y.v[j]), REAL_INFINITY);
        if (traits.overflow_path && UNLIKELY(v_any(overflowed))) {
            scaled_float scaled_product =
                sf_mul(traits.overflow_path(OPERANDS(j)), sf_from_vec(factor.v[j]));
            overflowed = v_mask_and(overflowed, v_lt_n(v_abs(x.v[j]), REAL_INFINITY));
            product.v[j] = v_select(overflowed, sf_to_vec(scaled_product), product.v[j]);
        }
    }
    mask has_nan =
        v_mask_or(v_unordered(product.v[0], product.v[1]), v_unordered(product.v[2], product.v[3]));
    if (traits.zero_grad_region && UNLIKELY(v_any(has_nan))) {
        FOR_EACH_UNROLLED (j) {
            mask is_zero_grad = traits.zero_grad_region(OPERANDS(j), y.v[j]);
            product.v[j] =
                v_zero_if(v_mask_and(is_zero_grad, v_is_nan(product.v[j])), product.v[j]);
        }
    }
    return product;
}

/* The dtype, bias and factors are runtime branches before and after the op. They are loop-invariant
 * and use no vector port, so one copy of each op serves every fused variant. */
INLINE void run_kernel_loop(const kernel_args *caller_args, ptrdiff_t count, kernel_traits traits,
                            int array_parameter_count) {
    const kernel_args args = *caller_args;
    for (ptrdiff_t start = 0; start < count; start += BLOCK) {
        ptrdiff_t i = fa_min(start, count - BLOCK);
        block x = load_block(args.operand[FA_X], i), params[FA_MAX_PARAMETERS];
        if (UNLIKELY(args.operand[FA_BIAS].data)) {
            block bias = load_block(args.operand[FA_BIAS], i);
            FOR_EACH_UNROLLED (j) x.v[j] += bias.v[j];
        }
        PRAGMA_UNROLL for (int k = 0; k < FA_MAX_PARAMETERS; k++) {
            FOR_EACH_UNROLLED (j) params[k].v[j] = v_splat(args.parameter[k]);
            if (k < array_parameter_count)
                params[k] = load_block(args.operand[FA_PARAMETER + k], i);
        }
        block y = apply_op(traits.op, traits.fast_path, traits.next_fast_path,
                           traits.unchecked_range, x, params);
        if (UNLIKELY(args.operand[FA_FACTOR].data))
            y = multiply_by_factors(&args, i, traits, y, x, params);
        if (traits.final_factor)
            FOR_EACH_UNROLLED (j) y.v[j] *= (real)traits.final_factor;
        store_block(args.operand[FA_OUT], i, y, args.is_nontemporal);
    }
}
