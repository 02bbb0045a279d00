/* logsumexp with a coefficient b for each entry. b's exponent joins the exponential's shift, so the
 * terms are measured from the largest of them, whichever logit that has.
 *
 * The terms at the row maximum are summed separately from the rest. Those may be too small to
 * survive an addition, and they decide the result if the others add up to 1 or cancel.
 */
#pragma once

#include "rows/softmax/backward.h"

/* A term this many octaves below the largest is dropped, as a weight is at DEPTH. */
#define OCTAVES_DEEP F32_OR_F64(186, 1138)

INLINE vec octave_of(const row_state *row, vec logit, scaled_float b) {
    return v_mul_add(logit - row->origin, v_splat(EXP_NATURAL.log2e), b.exponent);
}

/* b e^(logit - origin) 2^shift. A logit of -inf is left out whatever its b holds. */
INLINE vec term_of(const row_state *row, vec logit, vec coefficient) {
    scaled_float b = sf_from_vec(coefficient);
    mask felt = v_lt(row->octave - OCTAVES_DEEP, octave_of(row, logit, b));
    exp_terms e = exp_parts(EXP_NATURAL, dw_from_vec(v_select_or_zero(felt, logit - row->origin)),
                            v_select_or_zero(felt, row->shift + b.exponent));
    mask finite =
        v_mask_and(v_lt_n(logit, REAL_INFINITY), v_lt_n(v_abs(coefficient), REAL_INFINITY));
    vec term = v_select(finite, v_select_or_zero(felt, evaluate_exp_terms(e) * b.value),
                        coefficient * v_max(logit, v_splat(REAL_INFINITY)));
    return v_zero_if(v_eq_n(logit, -REAL_INFINITY), term);
}

/* tie_bound is the number just below the row maximum, or NaN if no term is to be separated. This
 * takes one comparison, and is true for a NaN logit, which has to reach the sum. */
INLINE mask is_below_max(const row_state *row, vec logit) { return v_nlt(row->tie_bound, logit); }

INLINE vec exclude_max(const row_state *row, vec logit) {
    return v_select(is_below_max(row, logit), logit, v_splat(-REAL_INFINITY));
}

/* find_maximum, whose pass also finds negative coefficients. Threads that share a row do not join
 * their tallies, so a long row counts as having one. */
static void find_maximum_and_signs(panel *p, real top_weight) {
    fill_rows(p, p->tally, p->plan->length > SEGMENT);
    find_maximum(p, top_weight);
    EACH_ROW_VECTOR (p, first) v_store(p->max_negated_b + first, v_load(p->tally + first));
}

/* One sum is as accurate as two unless terms can cancel, or the maximum is so small that the
 * result's ULP may be less than that of 1. Returns whether any row needs two. */
static bool set_tie_bounds(panel *p) {
    bool has_separated_rows = false;
    EACH_ROW_VECTOR (p, first) {
        vec top = v_load(p->top + first);
        mask separated =
            v_mask_or(v_gt_n(v_load(p->max_negated_b + first), 0), v_lt_n(v_abs(top), 1));
        separated = v_mask_and(separated, v_lt_n(top, REAL_INFINITY));
        vec predecessor = v_select(v_gt_n(top, 0), v_from_bits(v_as_bits(top) - 1),
                                   v_from_bits(v_as_bits(v_neg_abs(top)) + 1));
        v_store(p->tie_bound + first, v_select(separated, predecessor, v_splat(REAL_NAN)));
        has_separated_rows |= v_any(v_mask_and(rows_that_exist(p, first), separated));
    }
    return has_separated_rows;
}

/* In the limit at +inf, each infinite logit has an equal share whatever its finite b. */
INLINE vec load_coefficient(const pass *s, const row_state *row, spot at) {
    vec b = input(s, COEFFICIENT, at);
    return v_select(v_mask_and(v_gt_n(row->infinite_max, 0), v_lt_n(v_abs(b), REAL_INFINITY)),
                    v_splat(1), b);
}

STEP(term_octave) {
    return octave_of(row, input(s, FA_X, at), sf_from_vec(load_coefficient(s, row, at)));
}
STEP(term) { return term_of(row, input(s, FA_X, at), load_coefficient(s, row, at)); }
STEP(other_term) {
    return term_of(row, exclude_max(row, input(s, FA_X, at)), load_coefficient(s, row, at));
}

INLINE pass term_pass(panel *p) {
    return (pass){.in[FA_X] = logits_again(p), .in[COEFFICIENT] = fetch_to_read(p, COEFFICIENT)};
}

static void raise_octaves(panel *p) {
    pass s = term_pass(p);
    walk(p, &s, term_octave, p->octave);
}

static void add_other_terms(panel *p) {
    pass s = term_pass(p);
    fold_sum(p, &s, other_term);
}

/* Replaces each row's shift, and leaves the sum of the terms that are not separated in `total`. */
static void sum_other_terms(panel *p, real top_weight) {
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        v_store(p->octave + first,
                octave_of(&rows, rows.sink, (scaled_float){v_splat(1), v_splat(0)}));
    }
    raise_maxima(p, p->end, raise_octaves, p->octave);
    EACH_ROW_VECTOR (p, first) {
        vec octave = v_load(p->octave + first);
        octave = v_select_or_zero(v_lt_n(v_abs(octave), REAL_INFINITY), v_round(octave));
        v_store(p->octave + first, octave);
        v_store(p->shift + first, top_weight - octave);
    }
    sum_tiles(p, p->end, add_other_terms);
    if (!has(p, SINK)) return;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec sink = exclude_max(&rows, rows.sink);
        v_store(p->total + first, rows.total + term_of(&rows, sink, v_splat(1)));
    }
}

STEP(max_coefficient) {
    return v_zero_if(is_below_max(row, input(s, FA_X, at)), input(s, COEFFICIENT, at));
}

STEP(quick_term) {
    return input(s, COEFFICIENT, at) * precise_weight(row, from_origin(s, row, input(s, FA_X, at)));
}

STEP(quick_other_term) {
    vec logit = exclude_max(row, input(s, FA_X, at));
    return input(s, COEFFICIENT, at) * precise_weight(row, from_origin(s, row, logit));
}

INLINE void add_finite_terms(panel *p, step term) {
    pass s = term_pass(p);
    s.finite_sums = true;
    fold_weights(p, &s, term);
}
static void add_max_coefficients(panel *p) { add_finite_terms(p, max_coefficient); }
static void add_quick_terms(panel *p) { add_finite_terms(p, quick_term); }
static void add_quick_other_terms(panel *p) { add_finite_terms(p, quick_other_term); }

/* Leaves the sum of the separated b in `max_sum`, and that of the other terms in `total`. */
static void sum_quick_terms(panel *p) {
    if (set_tie_bounds(p)) {
        sum_tiles(p, p->end, add_max_coefficients);
        EACH_ROW_VECTOR (p, first) v_store(p->max_sum + first, v_load(p->total + first));
        sum_tiles(p, p->end, add_quick_other_terms);
    } else {
        fill_rows(p, p->max_sum, 0);
        sum_tiles(p, p->end, add_quick_terms);
    }
    if (!has(p, SINK)) return;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec sink_term = precise_weight(&rows, exclude_max(&rows, rows.sink) - rows.origin);
        v_store(p->total + first, rows.total + sink_term);
        v_store(p->max_sum + first,
                rows.max_sum + v_zero_if(is_below_max(&rows, rows.sink), v_splat(1)));
    }
}

/* Sets excluded_logit to the maximum where the terms there cancel. Returns whether any do. */
static bool mark_cancelled_rows(panel *p) {
    bool has_cancelled_rows = false;
    EACH_ROW_VECTOR (p, first) {
        vec top = v_load(p->top + first);
        mask cancelled = v_mask_and(v_eq_n(v_load(p->max_sum + first), 0),
                                    v_lt(v_load(p->tie_bound + first), top));
        v_store(p->excluded_logit + first, v_select(cancelled, top, v_splat(REAL_NAN)));
        has_cancelled_rows |= v_any(v_mask_and(rows_that_exist(p, first), cancelled));
    }
    return has_cancelled_rows;
}

/* A sum of b times the plain weights is right if it is finite and at least this. What those weights
 * drop is then too small to count, even with the largest b. */
#define LEAST_QUICK_SUM F32_OR_F64(0x1p68f, 0x1p152)

INLINE mask is_trusted(vec sum) {
    return v_mask_and(v_gt_n(v_abs(sum), LEAST_QUICK_SUM), v_lt_n(v_abs(sum), REAL_INFINITY));
}

/* Leaves the quick sums' two parts in `peak` and `others`, and their shift in quick_shift. The
 * exact sums separate only a finite max_sum. Returns whether no row needs them. */
static bool check_quick_sums(panel *p) {
    bool trusted = true;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec max_term = rows.max_sum * precise_weight(&rows, rows.top - rows.origin);
        mask finite = v_lt_n(v_abs(rows.max_sum), REAL_INFINITY);
        v_store(p->peak + first, max_term), v_store(p->others + first, rows.total);
        v_store(p->quick_shift + first, rows.shift);
        v_store(p->max_sum + first, v_select_or_zero(finite, rows.max_sum));
        v_store(p->tie_bound + first, v_select(finite, rows.tie_bound, v_splat(REAL_NAN)));
        trusted &= !v_any(
            v_mask_and(rows_that_exist(p, first), v_mask_not(is_trusted(max_term + rows.total))));
    }
    return trusted;
}

/* ln(|x| 2^-shift), with a relative error of a few ULP where that is near 0. */
INLINE vec compute_log_abs(vec x, vec shift) {
    scaled_float size = sf_from_vec(v_abs(x));
    mask halved = v_gt_n(size.value, (real)1.5);
    vec rest = log1p_scaled(v_select(halved, size.value / 2, size.value) - 1, v_splat(1));
    return add_ln2_multiple(rest, size.exponent + v_select_or_zero(halved, v_splat(1)) - shift);
}

/* Leaves ln|sum| in `total`, and the sum itself in `sum`. */
static void logsumexp_with_coefficients(panel *p) {
    find_maximum_and_signs(p, LOG_TOP_WEIGHT);
    fill_rows(p, p->infinite_max, 0);
    sum_quick_terms(p);
    if (UNLIKELY(mark_cancelled_rows(p))) {
        find_rewritten_maximum(p, LOG_TOP_WEIGHT);
        sum_quick_terms(p);
    }
    const bool all_trusted = check_quick_sums(p);
    if (!all_trusted) sum_other_terms(p, LOG_TOP_WEIGHT);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec max_term = rows.peak, others = rows.others;
        mask trusted = is_trusted(max_term + others);
        if (!all_trusted) {
            vec exact = v_zero_if(v_eq_n(rows.max_sum, 0), term_of(&rows, rows.top, rows.max_sum));
            max_term = v_select(trusted, max_term, exact),
            others = v_select(trusted, others, rows.total);
        }
        vec sum = max_term + others, ratio = others / max_term;
        /* top + ln|max_sum| + ln(1 + ratio), unless the two logarithms would cancel. */
        vec max_ratio = v_select(v_lt_n(v_abs(rows.max_sum), 1), v_splat(1), v_splat(REAL_MAX));
        mask factored = v_mask_and(v_gt_n(ratio, (real)-0.5), v_le(ratio, max_ratio));
        vec shift = v_select(trusted, rows.quick_shift, rows.shift);
        vec logarithm =
            compute_log_abs(v_select(factored, rows.max_sum, sum), v_zero_if(factored, shift));
        logarithm += log1p_positive(v_select_or_zero(factored, ratio));
        logarithm += with_base(p, &rows, v_select(factored, rows.top, rows.origin));
        logarithm = v_select(v_eq_n(v_abs(sum), REAL_INFINITY), v_splat(REAL_INFINITY), logarithm);
        v_store(p->sum + first, sum);
        v_store(p->total + first, v_select(v_eq_n(sum, 0), v_splat(-REAL_INFINITY), logarithm));
    }
}

STEP(share_of_dy) {
    mask left_out = v_eq_n(input(s, FA_X, at), -REAL_INFINITY);
    return v_zero_if(left_out, as_gradient(row, term(s, row, at)));
}

RESULT(unchanged) { return input(s, FA_X, at); }

static void shares_of_dy_tile(panel *p) {
    pass s = term_pass(p);
    write_tile(p, &s, share_of_dy);
}

/* Scaled terms, since this kernel flushes to zero and a sum of b might be subnormal. */
RARE_STEP(max_term) {
    mask is_max = v_mask_not(is_below_max(row, input(s, FA_X, at)));
    return v_any(is_max) ? v_select_or_zero(is_max, term(s, row, at)) : v_splat(0);
}

static void add_max_terms(panel *p) {
    pass s = term_pass(p);
    fold_sum(p, &s, max_term);
}

static void logsumexp_backward_with_coefficients(panel *p) {
    find_maximum_and_signs(p, TOP_WEIGHT);
    take_limit_of_infinite_rows(p, TOP_WEIGHT);
    const bool has_separated_rows = set_tie_bounds(p);
    sum_other_terms(p, TOP_WEIGHT);
    EACH_ROW_VECTOR (p, first) v_store(p->others + first, v_load(p->total + first));
    fill_rows(p, p->total, 0);
    if (has_separated_rows) sum_tiles(p, p->end, add_max_terms);
    transfer_per_row(BACKEND(gather), p, FA_DY, p->dy_unit);
    fill_rows(p, p->empty, 0); /* share_of_dy sees to each entry */
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec sink_term =
            v_zero_if(is_below_max(&rows, rows.sink), term_of(&rows, rows.sink, v_splat(1)));
        vec sum = (rows.total + sink_term) + rows.others;
        sum = v_propagate_nan(sum - sum, sum); /* infinite terms have no shares */
        set_gains(p, first, sf_div(sf_from_vec(rows.dy_unit), sf_from_vec(sum)));
    }
    write_tiles(p, p->end, shares_of_dy_tile);
    write_masked_tiles(p, write_unchanged, 0);
}
