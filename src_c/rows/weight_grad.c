/* The gradients of weights: sums of x dy, for prelu only where x is negative. */
#define ROW_FIELDS(FIELD) FIELD(shrink)
#define PASS_FIELDS bool negative_only;
#include "rows/kernel.h"

INLINE vec if_counted(const pass *s, spot at, vec term) {
    return s->negative_only ? v_zero_if(v_le(v_splat(0), input(s, FA_X, at)), term) : term;
}

STEP(product) { return if_counted(s, at, input(s, FA_X, at) * input(s, FA_DY, at)); }

/* The same times shrink^2, except where that has made 0 * inf of an infinite term. */
STEP(shrunken_product) {
    vec term = (input(s, FA_X, at) * row->shrink) * (input(s, FA_DY, at) * row->shrink);
    return v_select(v_is_nan(term), product(s, row, at), if_counted(s, at, term));
}

INLINE void sum_terms(panel *p, step term, bool negative_only) {
    EACH_TILE (p, 0, p->plan->length) {
        pass s = {.in[FA_X] = fetch_to_read(p, FA_X),
                  .in[FA_DY] = fetch_to_read(p, FA_DY),
                  .negative_only = negative_only};
        fold_sum(p, &s, term);
    }
    finish_sums(p, p->plan->length);
}

/* In units of this squared, 2^36 of the largest products add up without overflow. */
#define TERM_SHRINK F32_OR_F64(0x1p-82f, 0x1p-530)

INLINE void sum_products(panel *p, bool negative_only) {
    sum_terms(p, product, negative_only);
    bool overflowed = false;
    EACH_ROW_VECTOR (p, first) {
        mask lost = v_mask_and(rows_that_exist(p, first),
                               v_nlt(v_abs(v_load(p->total + first)), v_splat(REAL_INFINITY)));
        v_store(p->shrink + first, v_select(lost, v_splat(TERM_SHRINK), v_splat(1)));
        overflowed |= v_any(lost);
    }
    if (UNLIKELY(overflowed)) {
        sum_terms(p, shrunken_product, negative_only);
        for (ptrdiff_t row = 0; row < p->rows; row++)
            p->total[row] = p->total[row] / p->shrink[row] / p->shrink[row];
    }
    transfer_per_row(BACKEND(scatter), p, FA_OUT, p->total);
}

static void prelu_weight_grad(panel *p) { sum_products(p, true); }

/* Their x is already normalized. */
static void layer_norm_weight_grad(panel *p) { sum_products(p, false); }
static void rms_norm_weight_grad(panel *p) { layer_norm_weight_grad(p); }

ROW_KERNEL(prelu_weight_grad);
ROW_KERNEL(layer_norm_weight_grad);
ROW_KERNEL(rms_norm_weight_grad);
