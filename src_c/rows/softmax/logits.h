/* The first phase: scales and masks x, and finds each row's maximum. */
#pragma once

#include "rows/softmax/state.h"

#include "math/exp.h"

/* While a row's top is smaller than this, a logit that overflowed is truly out of reach. */
#define HUGE_LOGIT (REAL_MAX * REAL_EPSILON / 8)

STEP(plain) { return input(s, FA_X, at); }

INLINE ptrdiff_t causal_limit(const panel *p, ptrdiff_t row) {
    return p->plan->length + 1 + row_number(p, row);
}

INLINE vec unless_left_out(const pass *s, const row_state *row, spot at, vec value, real filler) {
    if (s->selects) value = v_select(v_eq_n(input(s, MASK, at), 0), v_splat(filler), value);
    if (s->has_coefficients)
        value = v_select(v_eq_n(input(s, COEFFICIENT, at), 0), v_splat(filler), value);
    if (!s->causal) return value;
    vec position = s->across ? v_splat((real)at.line) : v_iota() + (real)at.column;
    return v_select(v_lt(position, row->limit), value, v_splat(filler));
}

INLINE vec added_mask(const pass *s, spot at) {
    return s->additive ? input(s, MASK, at) : v_splat(0);
}

/* x * scale + added. Where the product alone overflows, the sum is taken in one step. */
INLINE vec logit_of(const pass *s, vec x, vec scale, vec added) {
    vec z = x * scale;
    if (!s->additive) return z;
    mask overflowed = v_eq_n(v_abs(z), REAL_INFINITY);
    if (!s->amplifies || !UNLIKELY(v_any(overflowed))) return z + added;
    return v_select(overflowed, v_fma(x, scale, added), z + added);
}

INLINE vec regrown(const row_state *row, vec shrunken) {
    return (shrunken - row->base) * row->grow * row->grow;
}

STEP(masked_logit) {
    vec z = logit_of(s, input(s, FA_X, at), row->scale, added_mask(s, at));
    z = unless_left_out(s, row, at, z, -REAL_INFINITY);
    if (s->tally_rises) {
        vec negated_b = v_select_or_zero(v_gt_n(z, -REAL_INFINITY), -input(s, COEFFICIENT, at));
        row->tally = v_max(row->tally, negated_b);
    }
    return z;
}

/* The other rows of the panel keep their own arithmetic: even a product with 1 would flush a
 * subnormal x or scale. */
STEP(rescued_logit) {
    vec shrink = row->shrink, x = input(s, FA_X, at) * shrink;
    vec added = added_mask(s, at) * shrink * shrink;
    vec z = v_select(amplifying(row->scale), logit_of(s, x, row->scale * shrink, added),
                     logit_of(s, x * shrink, row->scale, added));
    z = unless_left_out(s, row, at, regrown(row, z), -REAL_INFINITY);
    return v_select(v_lt_n(shrink, 1), z, masked_logit(s, row, at));
}

/* A pass that masks the current tile of an input into its buffer. */
INLINE pass masking_pass(panel *p, int slot, view in, bool additive) {
    pass s = {.out = buffer_view(p, slot),
              .selects = has_selecting_mask(p),
              .additive = additive,
              .has_coefficients = has(p, COEFFICIENT),
              .tally_rises = has(p, COEFFICIENT),
              .amplifies = p->amplifies,
              .causal = is_causal(p),
              .writes = true};
    s.in[slot] = in;
    if (s.selects || s.additive) s.in[MASK] = fetch_to_read(p, MASK);
    if (s.has_coefficients) s.in[COEFFICIENT] = fetch_to_read(p, COEFFICIENT);
    for (ptrdiff_t row = 0; s.causal && row < p->rows; row++) {
        p->limit[row] = (real)(causal_limit(p, row) - p->start);
    }
    return s;
}

/* The flags are constants here, so each usual case gets a loop without tests. */
INLINE void mask_tile(panel *p, pass *s, real *maxima, bool selects, bool additive, bool causal) {
    s->selects = selects, s->additive = additive, s->causal = causal;
    s->has_coefficients = s->tally_rises = false;
    walk(p, s, masked_logit, maxima);
}

static view scale_and_mask(panel *p, view x, real *maxima) {
    pass s = masking_pass(p, FA_X, x, has_additive_mask(p));
    if (UNLIKELY(p->rescued)) {
        walk(p, &s, rescued_logit, maxima);
    } else if (s.has_coefficients && !is_masked(p)) {
        s.has_coefficients = s.tally_rises = true, s.selects = s.additive = s.causal = false;
        walk(p, &s, masked_logit, maxima);
    } else if (s.has_coefficients) {
        walk(p, &s, masked_logit, maxima);
    } else if (s.additive) {
        mask_tile(p, &s, maxima, false, true, s.causal);
    } else if (s.selects) {
        mask_tile(p, &s, maxima, true, false, s.causal);
    } else if (s.causal) {
        mask_tile(p, &s, maxima, false, false, true);
    } else {
        mask_tile(p, &s, maxima, false, false, false);
    }
    return s.out;
}

INLINE view fetch_masked_logits(panel *p, real *maxima) {
    view x = fetch(p, FA_X);
    if (is_masked(p) || has(p, SCALE) || has(p, COEFFICIENT)) return scale_and_mask(p, x, maxima);
    if (maxima) walk(p, &(pass){.in[FA_X] = x}, plain, maxima);
    return x;
}

/* Excludes a logit that equals excluded_logit. If infinite_max is 1, it is measured from +inf: 0
 * for +inf, and -REAL_MAX, which has no weight but is not excluded as -inf is, for a finite one. */
INLINE vec rewrite_logit(const row_state *row, vec logit) {
    vec limit = v_select(v_lt_n(v_abs(logit), REAL_INFINITY), v_splat(-REAL_MAX), logit);
    limit = v_zero_if(v_eq_n(logit, REAL_INFINITY), limit);
    logit = v_select(v_eq(logit, row->excluded_logit), v_splat(-REAL_INFINITY), logit);
    return v_select(v_gt_n(row->infinite_max, 0), limit, logit);
}

RARE_STEP(rewritten_logit) { return rewrite_logit(row, input(s, FA_X, at)); }

static view fetch_rewritten_logits(panel *p, real *maxima) {
    pass s = {
        .in[FA_X] = fetch_masked_logits(p, NULL), .out = buffer_view(p, FA_X), .writes = true};
    walk(p, &s, rewritten_logit, maxima);
    return s.out;
}

static view fetch_logits(panel *p, real *maxima) {
    if (UNLIKELY(p->rewrites_logits)) return fetch_rewritten_logits(p, maxima);
    return fetch_masked_logits(p, maxima);
}

/* The current tile's logits, once the tops have been found. */
INLINE view logits_again(panel *p) { return is_one_tile(p) ? p->logits : fetch_logits(p, NULL); }

static void raise_tops(panel *p) { p->logits = fetch_logits(p, p->top); }

static void find_tops(panel *p) {
    fill_rows(p, p->top, -REAL_INFINITY);
    raise_maxima(p, p->end, raise_tops, p->top);
}

static void mark_empty_rows(panel *p) {
    EACH_ROW_VECTOR (p, first) {
        v_store(p->empty + first,
                v_select_or_zero(v_eq_n(v_load(p->top + first), -REAL_INFINITY), v_splat(1)));
    }
}

/* Only where the scale or the mask can have made it so. */
INLINE mask has_huge_top(const panel *p, ptrdiff_t first) {
    mask huge = v_mask_and(rows_that_exist(p, first),
                           v_nlt(v_abs(v_load(p->top + first)), v_splat(HUGE_LOGIT)));
    return has_additive_mask(p) ? huge : v_mask_and(huge, amplifying(v_load(p->scale + first)));
}

static bool may_have_overflowed(const panel *p) {
    if (!p->amplifies && !has_additive_mask(p)) return false;
    EACH_ROW_VECTOR (p, first)
        if (v_any(has_huge_top(p, first))) return true;
    return false;
}

/* Finds the tops again, those of huge rows in units in which no logit can overflow. */
static void find_shrunken_tops(panel *p) {
    EACH_ROW_VECTOR (p, first) {
        vec octaves = v_max(sf_from_vec(v_load(p->scale + first)).exponent, v_splat(0));
        vec shrink = v_pow2(-2 - v_round(octaves / 2));
        v_store(p->shrink + first, v_select(has_huge_top(p, first), shrink, v_splat(1)));
    }
    fill_rows(p, p->grow, 1);
    fill_rows(p, p->base, 0);
    p->rescued = true;
    find_tops(p);
}

/* From here on, a huge row's logits and sink are measured from its top, unless the sink leads. */
static void rebase_huge_rows(panel *p) {
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        vec sink = v_load(p->sink + first);
        /* Beside +inf the logits stay scaled down, so that no finite one overflows into a tie. */
        mask infinite = v_mask_or(v_eq_n(rows.top, REAL_INFINITY), v_eq_n(sink, REAL_INFINITY));
        rows.grow = v_select(infinite, v_splat(1), 1 / rows.shrink);
        mask rebased = v_mask_and(v_lt_n(rows.shrink, 1), v_lt_n(v_abs(rows.top), REAL_INFINITY));
        rebased = v_mask_and(rebased, v_nlt(regrown(&rows, rows.top), sink));
        rows.base = v_select_or_zero(rebased, rows.top);
        v_store(p->grow + first, rows.grow);
        v_store(p->base + first, rows.base);
        v_store(p->sink + first,
                v_select(rebased, regrown(&rows, sink * rows.shrink * rows.shrink), sink));
    }
}

/* From each row's top logit, the origin, shift and cutoff of its weights. */
static void choose_origins(panel *p, real top_weight) {
    p->near = true;
    EACH_ROW_VECTOR (p, first) {
        vec top = v_max(v_load(p->top + first), v_load(p->sink + first));
        top = v_zero_if(v_eq_n(top, -REAL_INFINITY), top);
        mask near = v_lt_n(v_abs(top), 2 * DEPTH);
        p->near &= v_all(near);
        vec relative = v_select_or_zero(near, top);
        v_store(p->top + first, top);
        v_store(p->origin + first, v_zero_if(near, top));
        v_store(p->shift + first, top_weight - v_round(relative * EXP_NATURAL.log2e));
        v_store(p->cutoff + first, relative - DEPTH);
    }
}

INLINE void fetch_scales(panel *p) {
    p->amplifies = false;
    fetch_per_row(p, SCALE, p->scale, 1);
    if (!has(p, SCALE)) return;
    EACH_ROW_VECTOR (p, first) p->amplifies |= v_any(amplifying(v_load(p->scale + first)));
}

static void find_maximum(panel *p, real top_weight) {
    p->end = p->plan->length;
    if (is_causal(p)) {
        ptrdiff_t kept = fa_max(causal_limit(p, p->rows - 1), 0);
        p->end = fa_min(p->end, fa_ceil_div(kept, LANES) * LANES);
    }
    fetch_scales(p);
    fetch_per_row(p, SINK, p->sink, -REAL_INFINITY);

    p->rescued = p->rewrites_logits = false;
    find_tops(p);
    if (UNLIKELY(may_have_overflowed(p))) find_shrunken_tops(p);
    mark_empty_rows(p);
    if (p->rescued) {
        rebase_huge_rows(p);
        find_tops(p);
    }
    choose_origins(p, top_weight);
}

/* After find_maximum: from here on, the logits and sinks pass through rewrite_logit. */
static void find_rewritten_maximum(panel *p, real top_weight) {
    EACH_ROW_VECTOR (p, first) {
        row_state rows = state_of_rows(p, first);
        v_store(p->sink + first, rewrite_logit(&rows, rows.sink));
    }
    p->rewrites_logits = true;
    find_tops(p);
    choose_origins(p, top_weight);
}

/* Replaces each row that holds +inf with its limit, in which the infinite logits tie. */
static void take_limit_of_infinite_rows(panel *p, real top_weight) {
    bool has_infinite_rows = false;
    EACH_ROW_VECTOR (p, first) {
        mask infinite =
            v_mask_and(rows_that_exist(p, first), v_eq_n(v_load(p->top + first), REAL_INFINITY));
        v_store(p->infinite_max + first, v_select_or_zero(infinite, v_splat(1)));
        has_infinite_rows |= v_any(infinite);
    }
    if (LIKELY(!has_infinite_rows)) return;
    fill_rows(p, p->excluded_logit, REAL_NAN);
    find_rewritten_maximum(p, top_weight);
}
