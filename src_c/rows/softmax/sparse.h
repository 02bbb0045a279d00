/* sparsemax: max(logit - level, 0), where the level makes the row sum to 1.
 *
 * The level starts 1 below the top, and rises by (sum - 1) / count of the entries above it until no
 * more drop out. That is Newton's method on a convex function, so it never passes the answer. The
 * level has two parts, because its error counts once for each entry of the support.
 */
#pragma once

#include "rows/softmax/backward.h"

/* The most that rounding can add to a sum, relative to it. */
#define SUM_ERROR (4 * REAL_EPSILON)
/* A step falls short by its own error, which is worth another step if the sum was above this. */
#define NEARLY_ONE (1 + (real)0x1p-6)

INLINE vec excess_at(const pass *s, const row_state *row, spot at) {
    return (input(s, FA_X, at) - row->level) - row->level_low;
}
/* The margin is the level's error, so an entry that is truly outside gets 0. NaN is inside, and so
 * spreads to the whole row. */
INLINE mask in_support(const pass *s, const row_state *row, spot at) {
    return v_nlt(excess_at(s, row, at), row->margin);
}

STEP(one_if_supported) { return v_select_or_zero(in_support(s, row, at), v_splat(1)); }
STEP(supported_excess) { return v_select_or_zero(in_support(s, row, at), excess_at(s, row, at)); }

/* The two-part level leaves a lone entry within an ULP of 1, on either side. */
RESULT(sparsemax) {
    vec excess = supported_excess(s, row, at);
    return v_select(v_gt_n(excess, 1 - 2 * REAL_EPSILON), v_splat(1), excess);
}

INLINE void set_levels(panel *p, ptrdiff_t first, double_word level, vec margin) {
    v_store(p->level + first, level.hi), v_store(p->level_low + first, level.lo);
    v_store(p->margin + first, margin);
}

/* From the supports' sums in `total` and their sizes in `sum`. A row whose last_count is 0 has
 * settled. Returns whether any has not. */
static bool raise_levels(panel *p) {
    bool unsettled = false;
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec rise = v_max(rows.total - 1, v_splat(0)) / rows.sum * (1 - SUM_ERROR);
        rise = v_select(v_eq_n(rows.sum, 0), if_weightless(p), rise);
        mask moves = v_mask_and(rows_that_exist(p, first), v_gt_n(rows.last_count, 0));
        set_levels(p, first, two_sum(rows.level, rows.level_low + v_select_or_zero(moves, rise)),
                   v_select(moves, SUM_ERROR / rows.sum, rows.margin));
        moves = v_mask_and(
            moves, v_mask_or(v_lt(rows.sum, rows.last_count), v_gt_n(rows.total, NEARLY_ONE)));
        v_store(p->last_count + first, v_select_or_zero(moves, rows.sum));
        unsettled |= v_any(moves);
    }
    return unsettled;
}

static void find_levels(panel *p) {
    find_maximum(p, 0);
    fill_rows(p, p->last_count, REAL_INFINITY);
    EACH_ROW_VECTOR (p, first) {
        set_levels(p, first, two_sum(v_load(p->top + first), v_splat(-1)), v_splat(REAL_MIN));
    }
    do {
        EACH_TILE (p, 0, p->end) {
            pass s = {.in[FA_X] = logits_again(p), .finite_sums = true};
            fold_two_sums(p, &s, supported_excess, one_if_supported);
        }
        finish_sums(p, p->end);
        finish_second_sums(p, p->end, p->sum);
    } while (raise_levels(p));
}

static void sparsemax(panel *p) {
    find_levels(p);
    EACH_TILE (p, 0, p->end) write_sparsemax(p, logits_again(p), (view){0});
}

STEP(supported_dy_size) { return v_select_or_zero(in_support(s, row, at), dy_size(s, row, at)); }
STEP(supported_dy) { return v_select_or_zero(in_support(s, row, at), lifted_dy(s, row, at)); }

/* `total` is the mean of dy over the support. */
RESULT(sparsemax_backward) {
    vec excess = lifted_dy(s, row, at) - row->total;
    return v_select_or_zero(in_support(s, row, at), excess * row->gain * row->second_gain);
}

static void sparsemax_backward(panel *p) {
    find_levels(p);
    fill_rows(p, p->dy_unit, 0);
    EACH_TILE (p, 0, p->end) {
        pass s = {.in[FA_X] = logits_again(p), .in[FA_DY] = p->dy = fetch(p, FA_DY)};
        walk(p, &s, supported_dy_size, p->dy_unit);
    }
    EACH_ROW_VECTOR (p, first) set_gains(p, first, choose_dy_units(p, first));
    EACH_TILE (p, 0, p->end) {
        pass s = {.in[FA_X] = logits_again(p),
                  .in[FA_DY] = is_one_tile(p) ? p->dy : fetch(p, FA_DY)};
        fold_two_sums(p, &s, supported_dy, one_if_supported);
    }
    finish_sums(p, p->end);
    finish_second_sums(p, p->end, p->sum);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        v_store(p->total + first, v_propagate_nan(rows.level, rows.total / rows.sum));
    }
    EACH_TILE (p, 0, p->end) {
        write_sparsemax_backward(p, logits_again(p), is_one_tile(p) ? p->dy : fetch(p, FA_DY));
    }
}
