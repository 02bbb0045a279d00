/* softmax, log_softmax and logsumexp. Each is three phases, which have a header each in softmax/:
 * find the maximum, sum the weights, and write. sparsemax shares the first. */
#include "rows/softmax/backward.h"
#include "rows/softmax/sparse.h"
#include "rows/softmax/terms.h"

RESULT(softmax) { return probability(row, input(s, FA_X, at)); }

static void softmax_tile(panel *p) {
    write_softmax(p, p->weights_in_out ? direct_view(p, FA_OUT) : fetch_weights(p), (view){0});
}

static void softmax(panel *p) {
    find_maximum(p, TOP_WEIGHT);
    /* Leaving the weights in the output saves a long row from computing them twice. */
    bool in_out = !(is_one_tile(p) && p->plan->streaming) && direct_view(p, FA_OUT).data;
    sum_weights(p, in_out);
    invert_totals(p, 1);
    write_tiles(p, p->end, softmax_tile);
    write_masked_tiles(p, write_softmax, 0);
}

static void sum_in_logarithms(panel *p) {
    find_maximum(p, LOG_TOP_WEIGHT);
    sum_weights_below_top(p, add_counted, precise_weight);
    take_logarithms(p);
}

RESULT(log_softmax) { return (input(s, FA_X, at) - row->top) - row->logarithm; }

static void log_softmax_tile(panel *p) { write_log_softmax(p, logits_again(p), (view){0}); }

static void log_softmax(panel *p) {
    sum_in_logarithms(p);
    write_tiles(p, p->end, log_softmax_tile);
    write_masked_tiles(p, write_log_softmax, -REAL_INFINITY);
}

INLINE vec sign_of(vec x) {
    return v_propagate_nan(x, v_zero_if(v_eq_n(x, 0), v_mul_sign(v_splat(1), x)));
}

static void logsumexp(panel *p) {
    if (has(p, COEFFICIENT)) {
        logsumexp_with_coefficients(p);
    } else {
        sum_in_logarithms(p);
    }
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec unit_sum =
            v_propagate_nan(rows.total, v_select_or_zero(v_gt_n(rows.tally, 0), v_splat(1)));
        vec sign = sign_of(has(p, COEFFICIENT) ? rows.sum : unit_sum);
        v_store(p->sum + first, sign);
        if (!has(p, FA_OUT2))
            v_store(p->total + first, v_select(v_lt_n(sign, 0), v_splat(REAL_NAN), rows.total));
    }
    transfer_per_row(BACKEND(scatter), p, FA_OUT, p->total);
    if (has(p, FA_OUT2)) transfer_per_row(BACKEND(scatter), p, FA_OUT2, p->sum);
}

static void logsumexp_backward(panel *p) {
    if (has(p, COEFFICIENT)) {
        logsumexp_backward_with_coefficients(p);
    } else {
        plain_logsumexp_backward(p);
    }
}

/* Whatever forms probabilities flushes, since a wide row has many that underflow. */
ROW_KERNEL(softmax, .in_segments = true, .flushes = true);
ROW_KERNEL(log_softmax, .in_segments = true);
ROW_KERNEL(logsumexp, .in_segments = true);
ROW_KERNEL(softmax_backward, .in_segments = true, .flushes = true);
ROW_KERNEL(log_softmax_backward, .in_segments = true, .flushes = true);
ROW_KERNEL(logsumexp_backward, .in_segments = true, .flushes = true);
ROW_KERNEL(sparsemax);
ROW_KERNEL(sparsemax_backward);
