/* The second phase: weighs the logits and sums the weights.
 *
 * Each entry gets a weight 2^shift e^(logit - origin). Subtracting the row's top logit would round,
 * and a long row of equal entries would add those errors up. So origin is 0 unless the top is so
 * large that the subtraction is exact, and the power of two takes out the rest.
 */
#pragma once

#include "rows/softmax/logits.h"

#include "math/log1p.h"

/* Rounding ln 2 to float32 scales every logit by 1 + 0.05 * 2^-24, which costs a ratio of weights
 * 0.05 ULP for each unit between their logits. It needs an FMA, and float64 is less lucky. */
#define WEIGHT_RATE (FA_BITS == 32 && HAS_FMA ? EXP_SINGLE_STEP : EXP_NATURAL)

/* Below the cutoff, a weight so small that it changes no sum and its probability underflows. */
INLINE vec floored_weight(const row_state *row, vec from_origin) {
    vec floored = v_max(from_origin, row->cutoff);
    return evaluate_exp_product(exp_factors(WEIGHT_RATE, dw_from_vec(floored), row->shift));
}

typedef vec weigher(const row_state *row, vec from_origin);

INLINE vec quick_weight(const row_state *row, vec x) {
    return v_select_or_zero(v_nlt(x, row->cutoff), floored_weight(row, x));
}

/* For the logarithms: adding a negative top to one can double its error in ULP. */
INLINE vec precise_weight(const row_state *row, vec x) {
    exp_terms e = exp_parts(EXP_NATURAL, dw_from_vec(v_max(x, row->cutoff)), row->shift);
    return v_select_or_zero(v_nlt(x, row->cutoff), evaluate_exp_terms(e));
}

INLINE vec weight(const row_state *row, vec logit) {
    return quick_weight(row, logit - row->origin);
}

INLINE vec from_origin(const pass *s, const row_state *row, vec logit) {
    return s->near ? logit : logit - row->origin;
}

/* The top entries are counted, not added, so that the rest keep their digits. */
INLINE vec unless_top(row_state *row, vec logit, vec weight) {
    mask tie = v_eq(logit, row->top);
    row->tally = v_select(tie, row->tally + 1, row->tally);
    return v_zero_if(tie, weight);
}

INLINE vec padded_logit(const pass *s, spot at) {
    return s->across ? input(s, FA_X, at) : pad(input(s, FA_X, at), at, -REAL_INFINITY);
}

STEP(weighed) { return weight(row, input(s, FA_X, at)); }
STEP(weighed_or_floored) { return floored_weight(row, from_origin(s, row, input(s, FA_X, at))); }
STEP(counted) {
    vec logit = padded_logit(s, at);
    return unless_top(row, logit, precise_weight(row, from_origin(s, row, logit)));
}
STEP(kept_and_counted) {
    vec logit = padded_logit(s, at), own = quick_weight(row, from_origin(s, row, logit));
    write_at(s->out, at, own);
    return unless_top(row, logit, own);
}

/* The exponentials leave the memory system idle, so they fetch the next panel. */
INLINE pass weighing_pass(panel *p) {
    bool one_tile = is_one_tile(p);
    view in = logits_again(p);
    return (pass){.in[FA_X] = in,
                  .out = buffer_view(p, FA_X),
                  .next_in = one_tile ? next_panel(p, FA_X, in) : in,
                  .next_out = one_tile && !p->plan->streaming ? next_panel(p, FA_OUT, in) : in,
                  .prefetches = true,
                  .finite_sums = true};
}

/* Where every origin is 0, which is usual, this saves the subtraction. */
INLINE void fold_weights(panel *p, pass *s, step f) {
    if (p->near) {
        s->near = true;
        fold_sum(p, s, f);
    } else {
        s->near = false;
        fold_sum(p, s, f);
    }
}

static void add_weights(panel *p) {
    pass s = weighing_pass(p);
    if (p->weights_in_out) s.out = direct_view(p, FA_OUT);
    s.writes = true;
    fold_weights(p, &s, weighed_or_floored);
}

/* Leaves each row's sum in `total`, and its weights in the output or else x's buffer. */
static void sum_weights(panel *p, bool into_out) {
    p->weights_in_out = into_out;
    sum_tiles(p, p->end, add_weights);
    if (!has(p, SINK)) return;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        v_store(p->total + first, rows.total + weight(&rows, v_load(p->sink + first)));
    }
}

INLINE void add_below_top(panel *p, step count) {
    pass s = weighing_pass(p);
    s.tally_counts = true;
    fold_weights(p, &s, count);
}
static void add_counted(panel *p) { add_below_top(p, counted); }
static void add_kept_and_counted(panel *p) { add_below_top(p, kept_and_counted); }

/* Leaves the number of top entries in `tally`, and the sum of the other weights in `total`. */
INLINE void sum_weights_below_top(panel *p, tile_task add, weigher weigh) {
    sum_tiles(p, p->end, add);
    if (!has(p, SINK)) return;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec sink = v_load(p->sink + first);
        vec own = weigh(&rows, sink - rows.origin);
        v_store(p->total + first, rows.total + unless_top(&rows, sink, own));
        v_store(p->tally + first, rows.tally);
    }
}

/* The current tile's weights, once they have been summed. */
static view fetch_weights(panel *p) {
    view work = buffer_view(p, FA_X);
    if (is_one_tile(p)) return work;
    walk(p, &(pass){.in[FA_X] = fetch_logits(p, NULL), .out = work, .writes = true}, weighed, NULL);
    return work;
}

/* A row with no weight at all is 0/0 unless a mask emptied it. */
INLINE vec if_weightless(const panel *p) { return v_splat(is_masked(p) ? 0 : REAL_NAN); }

/* numerator / total in two parts, so that equal entries get exactly their share. The high part
 * errs upward: where the low part's product is flushed, a result that is just normal stays so. */
INLINE void invert_totals(panel *p, real numerator) {
    EACH_ROW_VECTOR (p, first) {
        vec total = v_load(p->total + first) * (1 / numerator), inverse = 1 / total;
        vec high = inverse * (1 + 8 * REAL_EPSILON),
            low = v_fma(-total, high, v_splat(1)) * inverse;
        mask weightless = v_lt_n(total, 1);
        v_store(p->inverse + first, v_select(weightless, if_weightless(p), high));
        v_store(p->inverse_low + first, v_zero_if(weightless, low));
        v_store(p->empty + first, v_zero_if(v_is_nan(total), v_load(p->empty + first)));
    }
}

INLINE vec probability(const row_state *row, vec weight) {
    return v_fma(weight, row->inverse, weight * row->inverse_low);
}

/* The true logit, where its row has been measured from a huge top. */
INLINE vec with_base(const panel *p, const row_state *row, vec logit) {
    return p->rescued ? v_mul_add(row->base * row->grow, row->grow, logit) : logit;
}

/* logarithm = ln(sum / top weight), and total = logsumexp. */
static void take_logarithms(panel *p) {
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        mask infinite = v_eq_n(rows.top, REAL_INFINITY);
        mask weightless = v_mask_and(v_eq_n(rows.tally, 0), v_eq_n(rows.total, 0));
        vec top_weight =
            v_select(infinite, v_splat(1), precise_weight(&rows, rows.top - rows.origin));
        /* A ratio that is surely subnormal is dropped, unless a tiny top would feel it. */
        mask lost = v_mask_and(
            v_lt(rows.total, top_weight * REAL_MIN * ROUNDING_MARGIN),
            v_mask_or(v_eq_n(rows.top, 0), v_gt_n(v_abs(rows.top), REAL_MIN / REAL_EPSILON)));
        vec ratio = v_zero_if(lost, rows.total) / top_weight;
        vec logarithm = log1p_positive(ratio + v_max(rows.tally - 1, v_splat(0)));
        vec top = with_base(p, &rows, rows.top);
        v_store(p->total + first, v_select(weightless, v_splat(-REAL_INFINITY), top + logarithm));
        logarithm = v_select(weightless, if_weightless(p), logarithm);
        v_store(p->logarithm + first, v_select(infinite, v_splat(REAL_NAN), logarithm));
    }
}
