/* The first phase: each row's mean and spread.
 *
 * One pass sums d and d^2. Taking the squared mean off the mean square cancels if the mean is
 * large, so such a row is summed again around that mean. A row whose squares leave the range is
 * summed again in other units.
 */
#pragma once

#include "rows/norms/residual.h"

/* Two suffice but for a tie, where the centre might step to and fro. */
#define MOST_RECENTRINGS 4

/* With a mean square between these, the squares and their rounding errors stay in range. */
#define LEAST_SQUARE F32_OR_F64(0x1p-80f, 0x1p-800)
#define GREATEST_SQUARE F32_OR_F64(0x1p80f, 0x1p800)
/* If the largest entry is no less, two entries are equal or differ by enough to be squared. */
#define LEAST_RESOLVED F32_OR_F64(0x1p-20f, 0x1p-300)

STEP(linear) { return deviation(s, row, at); }
STEP(square) { return deviation(s, row, at) * deviation(s, row, at); }
STEP(size) { return v_abs(input(s, FA_X, at)); }

STEP(square_of_new_sum) {
    vec own = sum(s, row, at);
    write_at(s->out, at, own);
    return own * own;
}
STEP(new_sum) { return read_at(s->out, at); }

/* A sum waits for its own last step and leaves the memory system idle, so it fetches the next
 * panel. */
INLINE pass *summing(const panel *p, pass *s) {
    int other = has(p, FA_DY) ? FA_DY : has(p, residual_slot(p)) ? residual_slot(p) : FA_OUT;
    s->next_in = next_panel(p, FA_X, s->in[FA_X]), s->next_out = next_panel(p, other, s->in[FA_X]);
    s->prefetches = s->finite_sums = true;
    return s;
}

INLINE void finish_deviations(panel *p) {
    finish_sums_exactly(p, p->plan->length, p->total_low);
    if (p->centred) finish_second_sums(p, p->plan->length, p->drift);
}

static void sum_deviations(panel *p) {
    EACH_TILE (p, 0, p->plan->length) {
        pass s = {.in[FA_X] = tile_of_x(p)};
        if (UNLIKELY(p->has_extreme_rows)) {
            fold_two_sums(p, for_any_row(p, summing(p, &s)), square, linear);
        } else {
            fold_usual_rows(p, summing(p, &s), square, linear);
        }
    }
    finish_deviations(p);
}

/* The first sum_deviations, which also fetches rows of one tile. If it can, it adds the residual as
 * it goes. */
static void fetch_and_sum(panel *p) {
    enter_tile(p, p->sum_start = 0, p->plan->length);
    if (is_one_tile(p) && has(p, residual_slot(p)) && result_type(p) == REAL_TYPE) {
        pass s = adding_pass(p);
        p->x = s.out;
        p->recentred = false; /* as it is, but this lets the compiler drop that loop */
        fold_usual_rows(p, summing(p, &s), square_of_new_sum, new_sum);
        finish_deviations(p);
        return;
    }
    if (is_one_tile(p)) p->x = fetch_sum(p);
    sum_deviations(p);
}

/* Takes the mean out of the sum of squares. Returns whether some row's centre had to move. */
static bool subtract_means(panel *p, bool may_move) {
    bool moved = false;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec drift = rows.drift / row_length(p), excess = drift * rows.drift;
        double_word total = two_sum(rows.total, -excess);
        v_store(p->drift + first, drift);
        v_store(p->total + first, total.hi);
        v_store(p->total_low + first, rows.total_low + total.lo);
        mask moves = v_mask_and(v_lt(total.hi, excess * 4),
                                v_mask_not(v_eq(rows.centre + drift, rows.centre)));
        if (may_move && v_any(v_mask_and(moves, rows_that_exist(p, first)))) {
            v_store(p->centre + first, rows.centre + v_select_or_zero(moves, drift));
            moved = true;
        }
    }
    return moved;
}

static void sum_squares(panel *p, void first_sum(panel *)) {
    p->recentred = false;
    fill_rows(p, p->centre, 0);
    fill_rows(p, p->drift, 0);
    first_sum(p);
    for (int round = 0; p->centred && subtract_means(p, round < MOST_RECENTRINGS); round++) {
        p->recentred = true;
        sum_deviations(p);
    }
}

INLINE mask is_within(vec square) {
    return v_mask_and(v_gt_n(square, LEAST_SQUARE), v_lt_n(square, GREATEST_SQUARE));
}

INLINE bool has_ordinary_spreads(const panel *p) {
    EACH_ROW_VECTOR (p, first) {
        vec square = v_load(p->total + first) / row_length(p);
        mask ordinary = v_mask_and(is_within(square), is_within(square + p->plan->option[EPS]));
        if (v_any(v_mask_and(rows_that_exist(p, first), v_mask_not(ordinary)))) return false;
    }
    return true;
}

static void find_max_magnitudes(panel *p, real *maxima) {
    fill_rows(p, maxima, 0);
    EACH_TILE (p, 0, p->plan->length) walk(p, &(pass){.in[FA_X] = tile_of_x(p)}, size, maxima);
}

/* Marks the rows whose rounded x + residual holds an infinity, and sums the panel again. */
static void retry_overflowed_sums(panel *p) {
    find_max_magnitudes(p, p->sum_overflows);
    EACH_ROW_VECTOR (p, first) {
        mask overflows = v_eq_n(v_load(p->sum_overflows + first), REAL_INFINITY);
        v_store(p->sum_overflows + first, v_select_or_zero(overflows, v_splat(1)));
        p->has_overflowed_sums |= v_any(overflows);
    }
    if (p->has_overflowed_sums) sum_squares(p, fetch_and_sum);
}

/* Marks the extreme rows, and gives each the unit that brings its largest entry near 1. A constant
 * row, such as padding, is not extreme, and nor is one that holds an infinity or NaN. */
static void choose_units(panel *p) {
    const vec eps = v_splat(p->plan->option[EPS]);
    find_max_magnitudes(p, p->unit);
    EACH_ROW_VECTOR (p, first) {
        vec top = v_load(p->unit + first), square = v_load(p->total + first) / row_length(p);
        mask resolved = v_mask_or(v_mask_or(v_eq_n(top, 0), v_gt_n(top, LEAST_RESOLVED)),
                                  v_gt_n(square, LEAST_SQUARE));
        mask ordinary = v_mask_and(resolved, is_within(square + eps));
        mask spoiled = v_mask_or(v_nlt(top, v_splat(REAL_INFINITY)),
                                 v_mask_and(v_is_nan(square), v_lt_n(top * top, GREATEST_SQUARE)));
        mask extreme =
            v_mask_and(rows_that_exist(p, first), v_mask_not(v_mask_or(ordinary, spoiled)));
        vec octaves = v_clamp(sf_from_vec(top).exponent, 1 - EXPONENT_BIAS, EXPONENT_BIAS - 1);
        v_store(p->unit + first, v_pow2(v_select_or_zero(extreme, -octaves)));
        v_store(p->extreme + first, v_select_or_zero(extreme, v_splat(1)));
        p->has_extreme_rows |= v_any(extreme);
    }
}

/* sqrt(length / (total + length * eps)) in two parts, by one step of Newton's method; 0 for 0. */
INLINE double_word inverse_spread(const panel *p, double_word total, vec eps) {
    const vec length = v_splat(row_length(p));
    const real length_low = (real)(p->plan->length - (ptrdiff_t)row_length(p));
    double_word floor = two_product(length, eps), sum = two_sum(total.hi, floor.hi);
    sum.lo += total.lo + v_mul_add(eps, v_splat(length_low), floor.lo);
    vec inverse = v_sqrt(length / (sum.hi + sum.lo));
    double_word root = two_product(sum.hi, inverse);
    vec miss = v_fma(-root.hi, inverse, length) + length_low;
    miss = v_mul_add(-v_mul_add(sum.lo, inverse, root.lo), inverse, miss);
    mask flat = v_le(sum.hi + sum.lo, v_splat(0));
    return (double_word){v_zero_if(flat, inverse),
                         v_zero_if(flat, inverse * miss * ((real)0.5 / row_length(p)))};
}

/* An extreme row's squares and eps are added in the units of whichever is larger. */
static void invert_extreme_spreads(panel *p) {
    const vec eps = v_splat(p->plan->option[EPS]);
    const vec eps_octaves = v_round(sf_from_vec(eps).exponent / 2);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec own = -sf_from_vec(rows.unit).exponent;
        vec common = v_select(v_eq_n(rows.total, 0), eps_octaves, v_max(own, eps_octaves));
        common = v_select_or_zero(v_gt_n(rows.extreme, 0), v_select(v_eq_n(eps, 0), own, common));
        double_word total = {v_ldexp(rows.total, 2 * (own - common)),
                             v_ldexp(rows.total_low, 2 * (own - common))};
        double_word inverse = inverse_spread(p, total, v_ldexp(eps, -2 * common));
        v_store(p->inverse + first, inverse.hi), v_store(p->inverse_low + first, inverse.lo);
        v_store(p->octaves + first, own - common);
    }
}

static void find_moments(panel *p, bool centred) {
    p->centred = centred, p->has_extreme_rows = p->has_overflowed_sums = false;
    sum_squares(p, fetch_and_sum);
    if (UNLIKELY(!has_ordinary_spreads(p))) {
        if (is_sum_rounded(p)) retry_overflowed_sums(p);
        choose_units(p);
    }
    if (UNLIKELY(p->has_extreme_rows)) {
        sum_squares(p, sum_deviations);
        invert_extreme_spreads(p);
        return;
    }
    EACH_ROW_VECTOR (p, first) {
        double_word total = {v_load(p->total + first), v_load(p->total_low + first)};
        double_word inverse = inverse_spread(p, total, v_splat(p->plan->option[EPS]));
        v_store(p->inverse + first, inverse.hi), v_store(p->inverse_low + first, inverse.lo);
        v_store(p->unit + first, v_splat(1));
        v_store(p->octaves + first, v_splat(0)), v_store(p->extreme + first, v_splat(0));
    }
}

/* n of any row, with its exponent apart. rms_norm takes x as it is, since its unit could round a
 * small entry that a large weight brings back. */
INLINE scaled_float wide_normalized(const pass *s, const row_state *row, spot at) {
    scaled_float d = s->centred ? sf_from_vec(deviation(s, row, at) - row->drift)
                                : sf_mul(sf_from_vec(input(s, FA_X, at)), sf_from_vec(row->unit));
    return (scaled_float){v_fma(d.value, row->inverse, d.value * row->inverse_low),
                          d.exponent + row->octaves};
}
