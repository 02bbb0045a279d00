/* Adds the residual to x, and hands that sum out. */
#pragma once

#include "rows/norms/state.h"

/* A forward pass has no dy. So a pass finds the residual there, and that buffer holds the sum. */
enum { RESIDUAL = FA_DY, SUM = FA_DY };

STEP(plain) { return input(s, FA_X, at); }
STEP(sum) { return input(s, FA_X, at) + input(s, RESIDUAL, at); }

/* x + residual of 16-bit arrays is rounded to their type. */
INLINE vec round_to_16_bits(vec value, bool is_f16 UNUSED) {
#if FA_BITS == 32
    if (!is_f16) return v_from_bits(v_as_bits(v_round_to_bf16(value)) & 0xffff0000);
    uint16_t halves[LANES];
    v_store_f16(halves, value);
    value = v_load_f16(halves);
#endif
    return value;
}

static void round_tile(const panel *p, real *values, bool is_f16) {
    const ptrdiff_t count = p->lines * p->width;
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        v_store(values + i, round_to_16_bits(v_load(values + i), is_f16));
    }
}

/* A row in which that overflows keeps its float32 sum. */
RARE_STEP(sum_rounded_by_row) {
    vec exact = sum(s, row, at);
    return v_select(v_gt_n(row->sum_overflows, 0), exact, round_to_16_bits(exact, s->is_f16));
}

/* sum_out itself, if the sum can go there at once: nothing that it may share memory with is read
 * again. */
INLINE view place_for_sum(panel *p) {
    const fa_operand *operand = p->plan->job->layout.operand;
    char *data = operand[FA_OUT2].data;
    bool is_parameter = data == operand[WEIGHT].data || (p->centred && data == operand[BIAS].data);
    view direct = data && is_one_tile(p) && !is_parameter ? direct_view(p, FA_OUT2) : (view){0};
    return direct.data ? direct : buffer_view(p, SUM);
}

INLINE pass adding_pass(panel *p) {
    pass s = {.in[FA_X] = fetch(p, FA_X), .out = place_for_sum(p)};
    if (has(p, residual_slot(p))) s.in[RESIDUAL] = fetch_to_read(p, residual_slot(p));
    return s;
}

INLINE fa_type result_type(const panel *p) { return p->plan->job->layout.operand[FA_OUT].type; }

INLINE bool is_sum_rounded(const panel *p) {
    return result_type(p) != REAL_TYPE && has(p, residual_slot(p));
}

static view fetch_sum(panel *p) {
    bool adds = has(p, residual_slot(p));
    if (!adds && !has(p, FA_OUT2)) return fetch(p, FA_X);
    pass s = adding_pass(p);
    s.writes = true, s.is_f16 = result_type(p) == FA_F16;
    if (UNLIKELY(p->has_overflowed_sums)) {
        walk(p, &s, sum_rounded_by_row, NULL);
        return s.out;
    }
    if (adds) {
        walk(p, &s, sum, NULL);
    } else {
        walk(p, &s, plain, NULL);
    }
    if (is_sum_rounded(p)) round_tile(p, buffer_of(p, SUM), s.is_f16);
    return s.out;
}

INLINE view tile_of_x(panel *p) { return is_one_tile(p) ? p->x : fetch_sum(p); }

/* Call after the tile's last read. */
INLINE void write_sum(panel *p, view sum) {
    if (has(p, FA_OUT2) && sum.data == (char *)buffer_of(p, SUM)) {
        transfer_tile(BACKEND(scatter), p, FA_OUT2, buffer_of(p, SUM));
    }
}
