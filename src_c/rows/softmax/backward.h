/* The backward passes of the softmax family. */
#pragma once

#include "rows/softmax/write.h"

/* A backward pass scales each row's largest dy to 2^DY_LIFT. Then nothing overflows, and only what
 * is less than the smallest subnormal times that dy underflows. */
#define DY_LIFT (MANTISSA_BITS + 2)

/* The last factor, scale * `rest`, in two halves because it may be out of range itself. */
INLINE void set_gains(panel *p, ptrdiff_t first, scaled_float rest) {
    scaled_float gain = sf_mul(sf_from_vec(v_load(p->scale + first)), rest);
    vec octaves = v_clamp(gain.exponent, -2 * (EXPONENT_BIAS - 3), 2 * (EXPONENT_BIAS - 3));
    vec half = v_round(octaves / 2);
    v_store(p->gain + first, gain.value * v_pow2(half));
    v_store(p->second_gain + first, v_pow2(octaves - half));
}

INLINE vec as_gradient(const row_state *row, vec lifted) {
    return v_zero_if(v_gt_n(row->empty, 0), lifted * row->gain * row->second_gain);
}

RESULT(logsumexp_backward) { return as_gradient(row, probability(row, input(s, FA_X, at))); }

static void logsumexp_backward_tile(panel *p) {
    write_logsumexp_backward(p, fetch_weights(p), (view){0});
}

static void plain_logsumexp_backward(panel *p) {
    find_maximum(p, TOP_WEIGHT);
    take_limit_of_infinite_rows(p, TOP_WEIGHT);
    sum_weights(p, false);
    invert_totals(p, (real)((real_bits)1 << DY_LIFT));
    transfer_per_row(BACKEND(gather), p, FA_DY, p->total);
    EACH_ROW_VECTOR (p, first) {
        scaled_float dy = sf_from_vec(v_load(p->total + first));
        set_gains(p, first, (scaled_float){dy.value, dy.exponent - DY_LIFT});
    }
    write_tiles(p, p->end, logsumexp_backward_tile);
    write_masked_tiles(p, write_logsumexp_backward, 0);
}

STEP(masked_dy) { return unless_left_out(s, row, at, input(s, FA_DY, at), 0); }

/* What lies under a boolean or causal mask is ignored in dy too. */
static view fetch_dy(panel *p) {
    view dy = fetch(p, FA_DY);
    if (!has_selecting_mask(p) && !is_causal(p)) return dy;
    pass s = masking_pass(p, FA_DY, dy, false);
    walk(p, &s, masked_dy, NULL);
    return s.out;
}

INLINE view dy_again(panel *p) { return is_one_tile(p) ? p->dy : fetch_dy(p); }

STEP(dy_size) { return v_abs(input(s, FA_DY, at)); }
STEP(lifted_dy) { return input(s, FA_DY, at) * row->dy_unit; }
STEP(weighted_dy) { return input(s, FA_X, at) * lifted_dy(s, row, at); }

/* Replaces each row's largest |dy| in dy_unit with the factor that lifts it. Returns 1 / that. */
INLINE scaled_float choose_dy_units(panel *p, ptrdiff_t first) {
    vec lift =
        v_min(DY_LIFT - sf_from_vec(v_load(p->dy_unit + first)).exponent, v_splat(EXPONENT_BIAS));
    v_store(p->dy_unit + first, v_pow2(lift));
    return (scaled_float){v_splat(1), -lift};
}

static void raise_dy_units(panel *p) {
    walk(p, &(pass){.in[FA_DY] = p->dy = fetch_dy(p)}, dy_size, p->dy_unit);
}

/* For an entry with most of its row's weight, 1 - p would cancel. So that weight is the row's
 * `peak`, and `others` is the sum without it. */
static void prepare_backward(panel *p) {
    find_maximum(p, TOP_WEIGHT);
    sum_weights_below_top(p, add_kept_and_counted, quick_weight);
    fill_rows(p, p->dy_unit, 0);
    raise_maxima(p, p->end, raise_dy_units, p->dy_unit);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec top_weight = weight(&rows, rows.top);
        vec others = v_mul_add(rows.tally - 1, top_weight, rows.total), sum = others + top_weight;
        v_store(p->peak + first,
                v_select(v_lt(others, top_weight * (real)0.75), top_weight, v_splat(-1)));
        v_store(p->others + first, others);
        v_store(p->sum + first, sum);
        v_store(p->inverse + first, 1 / sum);
        /* Without a mask, a row of nothing but -inf is 0/0. */
        v_store(p->empty + first, is_masked(p) ? v_zero_if(v_is_nan(sum), rows.empty) : v_splat(0));
        set_gains(p, first, sf_div(choose_dy_units(p, first), sf_from_vec(sum)));
    }
}

/* p (dy - sum(p dy)), with the peak's own term out of both sums. `total` is sum(weight dy). */
RESULT(softmax_backward) {
    vec own = input(s, FA_X, at), dy = lifted_dy(s, row, at);
    mask peak = v_eq(own, row->peak);
    vec rest = v_select(peak, row->total - own * dy, row->total);
    vec excess = v_mul_add(dy, v_select(peak, row->others, row->sum), -rest);
    return as_gradient(row, own * (excess * row->inverse));
}

/* dy - p sum(dy), likewise. `total` is sum(dy). */
RESULT(log_softmax_backward) {
    vec own = input(s, FA_X, at), dy = lifted_dy(s, row, at);
    mask peak = v_eq(own, row->peak);
    vec rest = v_select(peak, row->total - dy, row->total);
    return as_gradient(row, v_mul_add(dy, v_select(peak, row->others, row->sum), -(own * rest)));
}

static void add_weighted_dy(panel *p) {
    fold_sum(p, &(pass){.in[FA_X] = fetch_weights(p), .in[FA_DY] = dy_again(p)}, weighted_dy);
}

static void softmax_backward_tile(panel *p) {
    write_softmax_backward(p, fetch_weights(p), dy_again(p));
}

static void softmax_backward(panel *p) {
    prepare_backward(p);
    sum_tiles(p, p->end, add_weighted_dy);
    write_tiles(p, p->end, softmax_backward_tile);
    write_masked_tiles(p, write_softmax_backward, 0);
}

static void add_dy(panel *p) { fold_sum(p, &(pass){.in[FA_DY] = dy_again(p)}, lifted_dy); }

static void log_softmax_backward_tile(panel *p) {
    write_log_softmax_backward(p, fetch_weights(p), dy_again(p));
}

static void log_softmax_backward(panel *p) {
    prepare_backward(p);
    sum_tiles(p, p->end, add_dy);
    write_tiles(p, p->end, log_softmax_backward_tile);
    write_masked_tiles(p, write_log_softmax_backward, 0);
}
