/* Passes that sum each row, in an order that does not depend on how its panel is walked. */
#pragma once

#include "math/extended_precision.h"
#include "rows/walk.h"

/* Adds four terms pairwise, then to the running sum with a two-sum. The error goes back in
 * with the next terms, so it never grows with the length of the row. */
INLINE compensated add_terms(const pass *s, compensated running, const vec terms[UNROLL],
                             bool first) {
    vec term = (terms[0] + terms[1]) + (terms[2] + terms[3]);
    if (first) return (compensated){term, v_splat(0)};
    term += running.error;
    double_word sum = two_sum(running.sum, term);
    /* This is the whole error unless the term exceeds the sum so far, and then less than its ULP.
     */
    if (s->finite_sums) return (compensated){sum.hi, term - (sum.hi - running.sum)};
    return (compensated){sum.hi, v_zero_if(v_is_nan(sum.lo), sum.lo)};
}

/* Adds the step's values on every LANES-th line of a block to one partial sum of each row. */
INLINE void add_lines(const pass *s, step f, row_state *rows, spot at, ptrdiff_t lines, bool first,
                      compensated *partial) {
    vec terms[UNROLL];
    if (at.line + BLOCK - LANES < lines) {
        take_steps(s, f, rows, at, LANES, 0, terms);
    } else {
        FOR_EACH_UNROLLED (j) {
            spot next = {at.line + j * LANES, at.column, at.count};
            terms[j] = next.line < lines ? take_step(s, f, rows, next) : v_splat(0);
        }
    }
    *partial = add_terms(s, *partial, terms, first);
}

INLINE void fold_across(panel *p, pass *s, step f, step second) {
    const ptrdiff_t lines = p->lines, width = p->width, start = p->start - p->sum_start;
    const bool tallies = s->tally_counts || s->tally_rises;
    s->across = true;
    if (start == 0 && lines <= LANES) { /* one term for each partial sum */
        for (ptrdiff_t line = 0, i = 0; line < lines; line++) {
            FOR_SPOTS(at, line, 0, width, {
                row_state rows = state_of_rows(p, at.column);
                p->partial[0][i].sum = take_step(s, f, &rows, at);
                if (second) p->partial[1][i].sum = take_step(s, second, &rows, at);
                if (tallies) v_store(p->tally + at.column, rows.tally);
                i++;
            });
        }
        return;
    }
    for (ptrdiff_t block = 0; block < lines; block += BLOCK) {
        const bool first = start + block == 0;
        for (ptrdiff_t line = block, i = 0; line < fa_min(block + LANES, lines); line++) {
            FOR_SPOTS(at, line, 0, width, {
                row_state rows = state_of_rows(p, at.column);
                add_lines(s, f, &rows, at, lines, first, &p->partial[0][i]);
                if (second) add_lines(s, second, &rows, at, lines, first, &p->partial[1][i]);
                if (tallies) v_store(p->tally + at.column, rows.tally);
                i++;
            });
        }
    }
}

/* Adds the step's values on a block of one row, of which `at.count` entries exist. */
INLINE compensated add_columns(const pass *s, step f, row_state *row, spot at, bool first,
                               compensated running) {
    vec terms[UNROLL];
    if (at.count == BLOCK) {
        take_steps(s, f, row, (spot){at.line, at.column, LANES}, 0, LANES, terms);
    } else {
        FOR_EACH_UNROLLED (j) {
            spot next = {at.line, at.column + j * LANES, (int)fa_min(at.count - j * LANES, LANES)};
            terms[j] = next.count > 0 ? pad(take_step(s, f, row, next), next, 0) : v_splat(0);
        }
    }
    return add_terms(s, running, terms, first);
}

INLINE void fold_along(panel *p, pass *s, step f, step second) {
    const ptrdiff_t lines = p->lines, width = p->width, start = p->start - p->sum_start;
    s->across = false;
    pass later = *s;
    later.prefetches = false;
    for (ptrdiff_t line = 0; line < lines; line++) {
        row_state row = state_of_row(p, line);
        if (s->tally_counts) row.tally = v_splat(0);
        compensated running = p->partial[0][line], other = p->partial[1][line];
        spot at = {line, 0, BLOCK};
        for (; at.column + BLOCK <= width; at.column += BLOCK) {
            running = add_columns(s, f, &row, at, start + at.column == 0, running);
            if (second)
                other = add_columns(&later, second, &row, at, start + at.column == 0, other);
        }
        if (at.column < width) {
            at.count = (int)(width - at.column) & (BLOCK - 1);
            running = add_columns(s, f, &row, at, start + at.column == 0, running);
            if (second)
                other = add_columns(&later, second, &row, at, start + at.column == 0, other);
        }
        p->partial[0][line] = running;
        if (second) p->partial[1][line] = other;
        if (s->tally_counts) p->tally[line] += v_reduce_sum(row.tally);
        if (s->tally_rises) p->tally[line] = v_reduce_max(row.tally);
    }
}

/* Adds a step's values, and a second one's unless that is NULL, to the rows' partial sums, which
 * the first tile starts afresh. */
INLINE void fold_two_sums(panel *p, pass *s, step f, step second) {
    if (p->plan->across) {
        fold_across(p, s, f, second);
    } else {
        fold_along(p, s, f, second);
    }
}

INLINE void fold_sum(panel *p, pass *s, step f) { fold_two_sums(p, s, f, NULL); }

/* With its error, so that terms of 0 at the end of a row make no difference. */
INLINE vec settled(compensated partial) { return partial.sum + partial.error; }

/* Joins the partial sums of rows of `length` entries. Adding 0 turns a sum of -0 into the 0 that
 * padding would have made of it. */
SHARED void join_sums(const panel *p, compensated *partial, ptrdiff_t length, real *totals) {
    if (!length) {
        fill_rows(p, totals, 0);
    } else if (!p->plan->across) {
        for (ptrdiff_t row = 0; row < p->rows; row++) {
            totals[row] = v_reduce_sum(settled(partial[row])) + 0;
        }
    } else {
        ptrdiff_t used = fa_min(length, LANES), vectors = fa_ceil_div(p->rows, LANES);
        for (ptrdiff_t i = 0; length > BLOCK && i < used * vectors; i++) {
            partial[i].sum = settled(partial[i]);
        }
        for (ptrdiff_t distance = LANES / 2; distance; distance /= 2) {
            for (ptrdiff_t i = 0; i < (used - distance) * vectors; i++) {
                partial[i].sum += partial[i + distance * vectors].sum;
            }
            used = fa_min(used, distance);
        }
        for (ptrdiff_t i = 0; i < vectors; i++) v_store(totals + i * LANES, partial[i].sum + 0);
    }
}

INLINE void finish_sums(panel *p, ptrdiff_t length) {
    join_sums(p, p->partial[0], length, p->total);
}
INLINE void finish_second_sums(panel *p, ptrdiff_t length, real *totals) {
    join_sums(p, p->partial[1], length, totals);
}

/* In the one form that terms of 0 would leave as it is. */
INLINE compensated normalized(compensated partial) {
    vec sum = settled(partial);
    return (compensated){sum, partial.error - (sum - partial.sum)};
}

INLINE compensated joined_exactly(compensated a, compensated b) {
    double_word sum = two_sum(a.sum, b.sum);
    return (compensated){sum.hi, (a.error + b.error) + sum.lo};
}

/* finish_sums for rows that are not empty, leaving what the totals have shed in `errors`. */
SHARED void finish_sums_exactly(panel *p, ptrdiff_t length, real *errors) {
    compensated *partial = p->partial[0];
    if (!p->plan->across) {
        for (ptrdiff_t row = 0; row < p->rows; row++) {
            compensated own = normalized(partial[row]);
            FOR_EACH_LANE_DISTANCE (distance) {
                compensated other = {v_shuffle_xor(own.sum, distance),
                                     v_shuffle_xor(own.error, distance)};
                own = joined_exactly(own, other);
            }
            p->total[row] = v_get_lane0(own.sum), errors[row] = v_get_lane0(own.error);
        }
        return;
    }
    ptrdiff_t used = fa_min(length, LANES), vectors = fa_ceil_div(p->rows, LANES);
    for (ptrdiff_t i = 0; i < used * vectors; i++) {
        partial[i] =
            length > BLOCK ? normalized(partial[i]) : (compensated){partial[i].sum, v_splat(0)};
    }
    for (ptrdiff_t distance = LANES / 2; distance; distance /= 2) {
        for (ptrdiff_t i = 0; i < (used - distance) * vectors; i++) {
            partial[i] = joined_exactly(partial[i], partial[i + distance * vectors]);
        }
        used = fa_min(used, distance);
    }
    for (ptrdiff_t i = 0; i < vectors; i++) {
        v_store(p->total + i * LANES, partial[i].sum),
            v_store(errors + i * LANES, partial[i].error);
    }
}
