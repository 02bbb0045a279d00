/* The backward passes: (g - mean(g) - n mean(g n)) / spread, with g = dy * weight. rms_norm's has
 * no mean(g). */
#pragma once

#include "rows/norms/moments.h"

/* While a row's largest |g| is between these, its sums stay well within the range. Otherwise g is
 * taken in units of 2^g_octaves. */
#define LEAST_G F32_OR_F64(0x1p-30f, 0x1p-300)
#define GREATEST_G F32_OR_F64(0x1p60f, 0x1p600)

INLINE scaled_float wide_g(const pass *s, spot at) {
    return sf_mul(sf_from_vec(input(s, FA_DY, at)), sf_from_vec(weight_at(s, at)));
}

INLINE vec g_at(const pass *s, const row_state *row, spot at) {
    vec g = input(s, FA_DY, at) * weight_at(s, at);
    if (!s->scaled) return g;
    scaled_float whole = wide_g(s, at);
    return v_select(v_gt_n(row->extreme_g, 0),
                    v_ldexp(whole.value, whole.exponent - row->g_octaves), g);
}

INLINE vec n_at(const pass *s, const row_state *row, spot at) {
    vec d = deviation(s, row, at);
    vec n = s->centred ? v_mul_add(d, row->gain, row->addend) : d * row->gain;
    if (!s->scaled) return n;
    scaled_float whole = wide_normalized(s, row, at);
    return v_select(v_gt_n(row->extreme, 0), v_ldexp(whole.value, whole.exponent), n);
}

STEP(g_times_n) {
    vec g = g_at(s, row, at);
    row->tally = v_max(row->tally, v_abs(g));
    return g * n_at(s, row, at);
}
STEP(g_alone) { return g_at(s, row, at); }
RARE_STEP(g_exponent) {
    scaled_float g = wide_g(s, at);
    return v_select(v_gt_n(v_abs(g.value), 0), g.exponent, v_splat(-REAL_INFINITY));
}

STEP(gradient) {
    vec g = s->centred ? g_at(s, row, at) - row->mean_g : g_at(s, row, at);
    vec dx = v_mul_add(n_at(s, row, at), -row->mean_gn, g) * row->gain;
    if (!s->scaled) return dx;
    return v_ldexp(dx, row->g_octaves + row->octaves + sf_from_vec(row->unit).exponent);
}

RARE_STEP(any_g_times_n) { return g_times_n(s, row, at); }
RARE_STEP(any_g) { return g_alone(s, row, at); }
RARE_STEP(any_gradient) { return gradient(s, row, at); }

INLINE pass gradient_pass(panel *p) {
    pass s = {.in[FA_X] = tile_of_x(p),
              .in[FA_DY] = fetch_to_read(p, FA_DY),
              .weighted = has(p, WEIGHT),
              .finite_sums = true,
              .tally_rises = true};
    if (s.weighted) s.in[WEIGHT] = fetch_to_read(p, WEIGHT);
    return s;
}

static void sum_any_gradients(panel *p) {
    pass s = gradient_pass(p);
    fold_two_sums(p, for_any_row(p, &s), any_g_times_n, any_g);
}

static void write_any_gradients(panel *p) {
    pass s = gradient_pass(p);
    write_tile(p, for_any_row(p, &s), any_gradient);
}

/* Leaves the sum of g n in `total`, that of g in mean_g, and the largest |g| in `tally`. */
static void sum_gradients(panel *p) {
    fill_rows(p, p->tally, 0);
    EACH_TILE (p, 0, p->plan->length) {
        if (UNLIKELY(p->has_extreme_rows)) {
            sum_any_gradients(p);
        } else {
            pass s = gradient_pass(p);
            view out = direct_view(p, FA_OUT); /* which the next pass writes */
            s.next_in = s.next_out = out.data ? out : s.in[FA_X];
            s.prefetches = true;
            fold_usual_rows(p, &s, g_times_n, g_alone);
        }
    }
    finish_sums(p, p->plan->length);
    if (p->centred) finish_second_sums(p, p->plan->length, p->mean_g);
}

INLINE mask has_unusual_g(const panel *p, ptrdiff_t first) {
    vec top = v_load(p->tally + first);
    return v_mask_and(rows_that_exist(p, first),
                      v_mask_or(v_lt_n(top, LEAST_G), v_gt_n(top, GREATEST_G)));
}

/* Returns whether some row needs other units. One whose g is 0 throughout does not. */
static bool choose_g_units(panel *p) {
    bool unusual = false, needed = false;
    EACH_ROW_VECTOR (p, first) unusual |= v_any(has_unusual_g(p, first));
    if (!unusual) return false;
    fill_rows(p, p->g_octaves, -REAL_INFINITY);
    EACH_TILE (p, 0, p->plan->length) {
        pass s = gradient_pass(p);
        walk(p, &s, g_exponent, p->g_octaves);
    }
    EACH_ROW_VECTOR (p, first) {
        vec octaves = v_load(p->g_octaves + first);
        mask extreme = v_mask_and(has_unusual_g(p, first), v_gt_n(octaves, -REAL_INFINITY));
        v_store(p->g_octaves + first, v_select_or_zero(extreme, octaves));
        v_store(p->extreme_g + first, v_select_or_zero(extreme, v_splat(1)));
        needed |= v_any(extreme);
    }
    return needed;
}

static void differentiate(panel *p, bool centred) {
    if (!p->plan->length) return;
    find_moments(p, centred);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec gain = rows.inverse + rows.inverse_low;
        v_store(p->gain + first, gain), v_store(p->addend + first, -rows.drift * gain);
        v_store(p->g_octaves + first, v_splat(0)), v_store(p->extreme_g + first, v_splat(0));
    }
    sum_gradients(p);
    if (UNLIKELY(choose_g_units(p))) {
        p->has_extreme_rows = true;
        sum_gradients(p);
    }
    EACH_ROW_VECTOR (p, first) {
        vec mean_gn = v_load(p->total + first) / row_length(p);
        v_store(p->mean_g + first, v_load(p->mean_g + first) / row_length(p));
        v_store(p->mean_gn + first,
                v_propagate_nan(mean_gn - mean_gn, mean_gn)); /* infinity is NaN too */
    }
    EACH_TILE (p, 0, p->plan->length) {
        if (UNLIKELY(p->has_extreme_rows)) {
            write_any_gradients(p);
        } else {
            pass s = gradient_pass(p);
            write_usual_rows(p, &s, gradient);
        }
    }
}
