/* How the row functions walk memory.
 *
 * A panel is a group of rows that are worked on together, so that their per-row arithmetic is
 * vectorised too. It is cut along the axis into tiles of `lines` x `width` reals. Either each line
 * is a row, or the panel is walked `across`: each line is a position on the axis and each lane a
 * row. Both add a row's entries in the same order, so they give the same bits.
 */
#pragma once

#include "rows/plan.h"

#define SHARED static UNUSED /* not every family calls every one */
#ifndef PANEL_FIELDS
#define PANEL_FIELDS
#endif
#ifndef PASS_FIELDS
#define PASS_FIELDS
#endif

/* Lines of reals in an operand's own memory or in a buffer. */
typedef struct {
    char *data;
    ptrdiff_t pitch; /* in bytes */
} view;

/* Where one vector lies in a tile, and how many of its lanes exist. */
typedef struct {
    ptrdiff_t line, column;
    int count;
} spot;

/* A sum and the rounding errors that it has shed. */
typedef struct {
    vec sum, error;
} compensated;

/* A fold leaves its sum in `total`. If it is asked to, it keeps in `tally` the sum or the maximum
 * of what its step has left there, in no fixed order. */
#define ALL_ROW_FIELDS(FIELD) FIELD(total) FIELD(tally) ROW_FIELDS(FIELD)
#define AS_VECTOR(name) vec name;
#define AS_ARRAY(name) _Alignas(64) real name[MAX_ROWS];

typedef struct {
    ALL_ROW_FIELDS(AS_VECTOR)
} row_state;

typedef struct {
    const row_plan *plan;
    ptrdiff_t offset[FA_SLOT_COUNT];
    ptrdiff_t rows, later_rows; /* in this panel, and in the job after it */
    ptrdiff_t steps;            /* of row_dim that this panel spans */
    ptrdiff_t start, count;     /* the current tile's positions on the axis */
    ptrdiff_t lines, width;
    ptrdiff_t sum_start; /* the position at which a fold starts afresh */
    bool is_first; /* otherwise the buffers and fields are as the job's last panel left them */
    PANEL_FIELDS
    ALL_ROW_FIELDS(AS_ARRAY)
    /* Entry i of a row goes to partial sum i mod LANES: a lane, or if across, a whole vector. */
    compensated partial[2][PARTIAL_SUMS];
    _Alignas(64) real buffers[BUFFER_SIZE];
} panel;

/* The operands of one pass over a tile. A local of the caller, into which the walk is inlined, so
 * that stores cannot alias it. */
typedef struct {
    view in[FA_SLOT_COUNT], out;
    view next_in, next_out; /* the next panel's, to prefetch */
    /* Constants, which pick what a walk compiles to. With `finite_sums`, infinity may become NaN.
     */
    bool across, writes, prefetches, tally_counts, tally_rises, finite_sums;
    PASS_FIELDS
} pass;

/* What a pass computes at one spot. */
typedef vec step(const pass *, row_state *, spot);
#define STEP(name) INLINE vec name(const pass *s UNUSED, row_state *row UNUSED, spot at)
/* A walk has a dozen copies of its step, which a long and seldom used one does not repay. */
#define RARE_STEP(name)                                                                            \
    static __attribute__((noinline)) vec name(const pass *s, row_state *row UNUSED, spot at)

INLINE char *address(view v, spot at) { return v.data + at.line * v.pitch + at.column * REAL_SIZE; }

INLINE vec read_at(view v, spot at) {
    return at.count == LANES ? v_load(address(v, at)) : v_load_tail(address(v, at), at.count);
}

INLINE vec input(const pass *s, int slot, spot at) { return read_at(s->in[slot], at); }

INLINE void write_at(view v, spot at, vec value) {
    if (at.count < LANES) {
        v_store_tail(address(v, at), value, at.count);
    } else {
        v_store(address(v, at), value);
    }
}

INLINE void prefetch(const pass *s, spot at) {
    if (LANES == 1 || !s->prefetches || s->across) return;
    __builtin_prefetch(address(s->next_in, at), 0, 3);
    __builtin_prefetch(address(s->next_out, at), 0, 2);
}

INLINE vec take_step(const pass *s, step f, row_state *row, spot at) {
    prefetch(s, at);
    vec value = f(s, row, at);
    if (s->writes) write_at(s->out, at, value);
    return value;
}

/* Four steps `lines` and `columns` apart. The stores come last, so the steps can interleave. */
INLINE void take_steps(const pass *s, step f, row_state *row, spot at, ptrdiff_t lines,
                       ptrdiff_t columns, vec values[UNROLL]) {
#define SPOT(j) ((spot){at.line + j * lines, at.column + j * columns, at.count})
    FOR_EACH_UNROLLED (j)
        if (j * sizeof(vec) % 64 == 0) prefetch(s, SPOT(j));
    FOR_EACH_UNROLLED (j) values[j] = f(s, row, SPOT(j));
    if (s->writes)
        FOR_EACH_UNROLLED (j) write_at(s->out, SPOT(j), values[j]);
}

INLINE vec pad(vec value, spot at, real filler) {
    if (at.count == LANES) return value;
    return v_select(v_lt_n(v_iota(), (real)at.count), value, v_splat(filler));
}

INLINE row_state state_of_row(const panel *p, ptrdiff_t row) {
#define SPLAT_FIELD(name) v_splat(p->name[row]),
    return (row_state) { ALL_ROW_FIELDS(SPLAT_FIELD) };
}

INLINE row_state state_of_rows(const panel *p, ptrdiff_t first) {
#define LOAD_FIELD(name) v_load(p->name + first),
    return (row_state) { ALL_ROW_FIELDS(LOAD_FIELD) };
}

/* Visits the panel's rows a vector at a time. The last vector may run past them. */
#define EACH_ROW_VECTOR(p, first) for (ptrdiff_t first = 0; first < (p)->rows; first += LANES)

INLINE mask rows_that_exist(const panel *p, ptrdiff_t first) {
    return v_lt_n(v_iota(), (real)(p->rows - first));
}

INLINE void fill_rows(const panel *p, real *field, real value) {
    EACH_ROW_VECTOR (p, first) v_store(field + first, v_splat(value));
}

/* Runs the body for each vector of a line from `first` on, with `at.count` a constant wherever
 * the vector is whole. */
#define FOR_SPOTS(at, line, first, width, ...)                                                     \
    do {                                                                                           \
        spot at = {line, first, LANES};                                                            \
        for (; at.column + LANES <= (width); at.column += LANES) __VA_ARGS__                       \
        if (LANES > 1 && at.column < (width)) {                                                    \
            at.count = (int)((width) - at.column) & (LANES - 1);                                   \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    } while (0)

/* Takes the step at every spot, and raises each row's entry in `maxima`, if given, to the largest
 * value. With tally_rises, it then keeps the tally too. */
INLINE void walk(panel *p, pass *s, step f, real *maxima) {
    const ptrdiff_t lines = p->lines, width = p->width;
    vec v[UNROLL];
    if (p->plan->across) {
        s->across = true;
        for (ptrdiff_t line = 0; line < lines; line++) {
            FOR_SPOTS(at, line, 0, width, {
                row_state rows = state_of_rows(p, at.column);
                vec value = take_step(s, f, &rows, at);
                if (maxima) v_store(maxima + at.column, v_max(v_load(maxima + at.column), value));
                if (maxima && s->tally_rises) v_store(p->tally + at.column, rows.tally);
            });
        }
        return;
    }
    s->across = false;
    for (ptrdiff_t line = 0; line < lines; line++) {
        row_state row = state_of_row(p, line);
        vec top = v_splat(maxima ? maxima[line] : 0);
        ptrdiff_t column = 0;
        for (; column + BLOCK <= width; column += BLOCK) {
            take_steps(s, f, &row, (spot){line, column, LANES}, 0, LANES, v);
            top = v_max(top, v_max(v_max(v[0], v[1]), v_max(v[2], v[3])));
        }
        FOR_SPOTS(at, line, column, width,
                  { top = v_max(top, pad(take_step(s, f, &row, at), at, -REAL_INFINITY)); });
        if (maxima) maxima[line] = v_reduce_max(top);
        if (maxima && s->tally_rises) p->tally[line] = v_reduce_max(row.tally);
    }
}
