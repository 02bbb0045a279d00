/* What the phases of the norms know about a panel and its rows.
 *
 * A row's deviations are d = x * unit - centre, and n = (d - drift) * inverse * 2^octaves. Usually
 * unit is 1, and centre and octaves are 0. rms_norm has no centre and no drift.
 */
#pragma once

/* clang-format off */
#define ROW_FIELDS(FIELD)                                                                          \
    FIELD(unit) FIELD(centre) FIELD(octaves)                                                       \
    FIELD(drift)                      /* the mean of d */                                          \
    FIELD(total_low)                  /* `total` is the sum of (d - drift)^2 */                    \
    FIELD(inverse) FIELD(inverse_low)                                                              \
    FIELD(extreme)                    /* 1 if the row is computed with its exponents apart */      \
    FIELD(sum_overflows)              /* 1 if x + residual overflows its 16-bit type */            \
    FIELD(gain) FIELD(addend)         /* what is written is built on d * gain + addend */          \
    FIELD(mean_g) FIELD(mean_gn) FIELD(g_octaves) FIELD(extreme_g) /* backward */

#define PANEL_FIELDS                                                                               \
    view x;         /* if the rows are one tile long, that tile, with any residual added */        \
    view lowered;   /* see forward.h */                                                            \
    ptrdiff_t lowered_offset;                                                                      \
    bool centred;   /* layer_norm, not rms_norm */                                                 \
    bool recentred; /* some row's centre is not 0 */                                               \
    bool has_extreme_rows, has_overflowed_sums;

#define PASS_FIELDS bool centred, recentred, scaled, weighted, biased, is_f16;
/* clang-format on */

#include "rows/kernel.h"

enum { WEIGHT = FA_WEIGHT, BIAS = FA_NORM_BIAS, EPS = FA_OPTION_EPS };

INLINE int residual_slot(const panel *p) {
    return p->centred ? FA_LAYER_NORM_RESIDUAL : FA_RMS_NORM_RESIDUAL;
}
INLINE bool is_one_tile(const panel *p) { return p->plan->length <= p->plan->tile_length; }
INLINE real row_length(const panel *p) { return (real)p->plan->length; }

INLINE vec deviation(const pass *s, const row_state *row, spot at) {
    vec x = input(s, FA_X, at);
    if (s->scaled) x *= row->unit;
    return s->recentred ? x - row->centre : x;
}

INLINE vec weight_at(const pass *s, spot at) {
    return s->weighted ? input(s, WEIGHT, at) : v_splat(1);
}

/* Sets the flags to constants, so that each usual case gets a loop without tests. */
INLINE pass *for_usual_rows(pass *s, bool centred, bool recentred) {
    s->centred = centred, s->recentred = recentred;
    return s;
}

/* Sums f, and for layer_norm also `of_mean`. */
INLINE void fold_usual_rows(panel *p, pass *s, step f, step of_mean) {
    if (!p->centred) {
        fold_sum(p, for_usual_rows(s, false, false), f);
    } else if (!p->recentred) {
        fold_two_sums(p, for_usual_rows(s, true, false), f, of_mean);
    } else {
        fold_two_sums(p, for_usual_rows(s, true, true), f, of_mean);
    }
}

INLINE void write_usual_rows(panel *p, pass *s, step f) {
    if (!p->centred) {
        write_tile(p, for_usual_rows(s, false, false), f);
    } else if (!p->recentred) {
        write_tile(p, for_usual_rows(s, true, false), f);
    } else {
        write_tile(p, for_usual_rows(s, true, true), f);
    }
}

/* The flags of the one loop that serves every rare case. */
INLINE pass *for_any_row(const panel *p, pass *s) {
    s->centred = p->centred, s->recentred = s->scaled = true;
    return s;
}
