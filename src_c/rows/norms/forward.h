/* The second phase of a forward pass: writes n * weight + bias. */
#pragma once

#include "rows/norms/moments.h"

/* n is lifted and the weights are lowered, because a weight can make a normal number of a subnormal
 * n. A weight beyond LARGEST_WEIGHT could do so even then, and a tiny one cannot be lowered. */
#define LIFT F32_OR_F64(0x1p52f, 0x1p82)
#define LARGEST_WEIGHT ((real)0x1p26)

INLINE mask is_extreme_weight(vec weight) {
    vec size = v_abs(weight);
    return v_mask_or(v_gt_n(size, LARGEST_WEIGHT),
                     v_mask_and(v_gt_n(size, 0), v_lt_n(size, REAL_MIN * LIFT)));
}

INLINE vec bias_at(const pass *s, spot at) {
    return s->biased ? input(s, BIAS, at) : v_splat((real)-0.0);
}

/* rms_norm's tighter bound needs both parts of the inverse. */
INLINE vec lifted_n(const pass *s, const row_state *row, spot at) {
    vec d = deviation(s, row, at);
    return s->centred ? v_mul_add(d, row->gain, row->addend) : v_fma(d, row->gain, d * row->addend);
}

STEP(usual_result) {
    vec lowered = s->weighted ? input(s, WEIGHT, at) : v_splat(1 / LIFT);
    return v_mul_add(lifted_n(s, row, at), lowered, bias_at(s, at));
}

/* The other entries keep their usual bits. A product that overflows may yet cancel against its
 * bias. */
RARE_STEP(any_result) {
    vec weight = weight_at(s, at), bias = bias_at(s, at);
    scaled_float product = sf_mul(wide_normalized(s, row, at), sf_from_vec(weight));
    vec whole = v_ldexp(product.value, product.exponent);
    vec quarter = v_clamp(v_ldexp(product.value, product.exponent - 2), -REAL_MAX, REAL_MAX);
    vec by_quarters = (quarter + bias * (real)0.25) * 4;
    vec rare = v_select(v_eq_n(v_abs(whole), REAL_INFINITY), by_quarters, whole + bias);
    return v_select(v_mask_or(v_gt_n(row->extreme, 0), is_extreme_weight(weight)), rare,
                    v_mul_add(lifted_n(s, row, at), weight * (1 / LIFT), bias));
}

/* The tile's weights over LIFT, or no data if one is extreme. Where every row has the same, the
 * last panel's still serve. */
static view fetch_lowered_weights(panel *p) {
    bool shared = is_one_tile(p) && !p->plan->across && !p->plan->row_dim->stride[WEIGHT];
    if (shared && !p->is_first && p->lowered.data && p->lowered_offset == p->offset[WEIGHT]) {
        return p->lowered;
    }
    view weights = fetch_to_read(p, WEIGHT), lowered = buffer_view(p, WEIGHT);
    const ptrdiff_t lines = weights.pitch ? p->lines : 1, width = p->width;
    mask extreme = is_extreme_weight(v_splat(1));
    for (ptrdiff_t line = 0; line < lines; line++) {
        FOR_SPOTS(at, line, 0, width, {
            extreme = v_mask_or(extreme, is_extreme_weight(read_at(weights, at)));
            write_at(lowered, at, read_at(weights, at) * (1 / LIFT));
        });
    }
    p->lowered_offset = p->offset[WEIGHT];
    return p->lowered =
               (view){v_any(extreme) ? NULL : lowered.data, weights.pitch ? lowered.pitch : 0};
}

INLINE pass result_pass(panel *p, view x, view weights) {
    pass s = {.in[FA_X] = x,
              .in[WEIGHT] = weights,
              .weighted = has(p, WEIGHT),
              .biased = p->centred && has(p, BIAS)};
    if (s.biased) s.in[BIAS] = fetch_to_read(p, BIAS);
    return s;
}

static void write_any_rows(panel *p, view x) {
    p->lowered.data = NULL; /* their buffer is needed */
    pass s = result_pass(p, x, has(p, WEIGHT) ? fetch_to_read(p, WEIGHT) : (view){0});
    write_tile(p, for_any_row(p, &s), any_result);
}

static void normalize(panel *p, bool centred) {
    find_moments(p, centred);
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec gain = (centred ? rows.inverse + rows.inverse_low : rows.inverse) * LIFT;
        v_store(p->gain + first, gain);
        v_store(p->addend + first, centred ? -rows.drift * gain : rows.inverse_low * LIFT);
    }
    EACH_TILE (p, 0, p->plan->length) {
        view x = tile_of_x(p), lowered = has(p, WEIGHT) ? fetch_lowered_weights(p) : (view){0};
        if (UNLIKELY(p->has_extreme_rows || (has(p, WEIGHT) && !lowered.data))) {
            write_any_rows(p, x);
        } else {
            pass s = result_pass(p, x, lowered);
            write_usual_rows(p, &s, usual_result);
        }
        write_sum(p, x);
    }
}
