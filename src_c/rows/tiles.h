/* Brings a panel's operands to its passes a tile at a time, and takes its results back. */
#pragma once

#include "rows/walk.h"

/* Makes the positions [start, end), or as many as fit, the current tile. */
INLINE bool enter_tile(panel *p, ptrdiff_t start, ptrdiff_t end) {
    p->start = start;
    p->count = fa_min(end - start, p->plan->tile_length);
    p->lines = p->plan->across ? p->count : p->rows;
    p->width = p->plan->across ? p->rows : p->count;
    return start < end;
}

#define EACH_TILE(p, first, end)                                                                   \
    for (ptrdiff_t start_ = (p)->sum_start = first; enter_tile(p, start_, end);                    \
         start_ += (p)->count)

INLINE bool has(const panel *p, int slot) { return p->plan->job->layout.operand[slot].data; }

INLINE bool is_even(const panel *p, int slot) { return !(p->plan->uneven >> slot & 1); }

/* Each input has a buffer. That of x also holds a result on its way out. */
INLINE real *buffer_of(panel *p, int slot) {
    return p->buffers + (slot - FA_X) * (p->plan->tile_size + TILE_PADDING);
}

INLINE view buffer_view(panel *p, int slot) {
    return (view){(char *)buffer_of(p, slot), p->width * REAL_SIZE};
}

INLINE bool is_bundled(const panel *p) { return p->plan->bundle > 1; }

INLINE ptrdiff_t row_number(const panel *p, ptrdiff_t row) {
    const fa_dim *dim = p->plan->row_dim;
    ptrdiff_t offset =
        is_bundled(p) ? fa_offset(dim, 2, FA_ROW_INDEX, row) : row * dim->stride[FA_ROW_INDEX];
    return p->plan->job->first_row_index + p->offset[FA_ROW_INDEX] + offset;
}

/* One element of each row, `offset` bytes along the axis. */
INLINE strided_2d cross_section(const panel *p, int slot, ptrdiff_t offset) {
    const fa_dim *dim = p->plan->row_dim;
    fa_operand first = p->plan->job->layout.operand[slot];
    first.data += p->offset[slot] + offset;
    return is_bundled(p) ? (strided_2d){first, p->steps, p->plan->bundle, dim->stride[slot],
                                        dim[1].stride[slot]}
                         : (strided_2d){first, 1, p->rows, 0, dim->stride[slot]};
}

/* The current tile of an operand, from axis position `start` for `count` evenly spaced ones. */
INLINE strided_2d piece_of(const panel *p, int slot, ptrdiff_t start, ptrdiff_t count) {
    const row_plan *plan = p->plan;
    int axes = plan->job->axis_count;
    fa_operand first = plan->job->layout.operand[slot];
    first.data += p->offset[slot] + fa_offset(plan->axis_dim, axes, slot, start);
    ptrdiff_t by_row = plan->row_dim->stride[slot], by_axis = plan->axis_dim[axes - 1].stride[slot];
    return plan->across ? (strided_2d){first, count, p->rows, by_axis, by_row}
                        : (strided_2d){first, p->rows, count, by_row, by_axis};
}

/* The current tile in the operand's own memory, or no data if that does not hold plain reals. */
SHARED view direct_view(const panel *p, int slot) {
    strided_2d g = piece_of(p, slot, p->start, p->count);
    bool plain = g.origin.type == REAL_TYPE && !g.origin.is_byte_swapped && g.stride == REAL_SIZE;
    return (view){plain && is_even(p, slot) && !is_bundled(p) ? g.origin.data : NULL,
                  g.line_stride};
}

/* To prefetch. It stops at the last row: beyond that a page may be absent, and then each prefetch
 * walks the page tables anew. */
INLINE view next_panel(const panel *p, int slot, view otherwise) {
    view own = direct_view(p, slot);
    if (!own.data) return otherwise;
    return (view){own.data + fa_min(p->rows, p->later_rows) * p->plan->row_dim->stride[slot],
                  own.pitch};
}

SHARED void transfer_tile(transfer_function *move, const panel *p, int slot, real *buffer) {
    if (is_bundled(p)) {
        for (ptrdiff_t line = 0; line < p->count; line++) {
            ptrdiff_t offset =
                fa_offset(p->plan->axis_dim, p->plan->job->axis_count, slot, p->start + line);
            strided_2d g = cross_section(p, slot, offset);
            move(&g, buffer + line * p->width, g.width);
        }
        return;
    }
    ptrdiff_t run =
        is_even(p, slot) ? p->plan->length : p->plan->axis_dim[p->plan->job->axis_count - 1].extent;
    for (ptrdiff_t done = 0, count; done < p->count; done += count) {
        count = fa_min(p->count - done, run - (p->start + done) % run);
        strided_2d g = piece_of(p, slot, p->start + done, count);
        move(&g, buffer + done * (p->plan->across ? p->width : 1), p->width);
    }
}

SHARED view fetch(panel *p, int slot) {
    view direct = direct_view(p, slot);
    if (direct.data) return direct;
    transfer_tile(BACKEND(gather), p, slot, buffer_of(p, slot));
    return buffer_view(p, slot);
}

/* For a tile that will not be rewritten in its buffer: equal lines are gathered once. */
SHARED view fetch_to_read(panel *p, int slot) {
    view direct = direct_view(p, slot);
    if (direct.data || direct.pitch || !is_even(p, slot) || is_bundled(p)) return fetch(p, slot);
    strided_2d g = piece_of(p, slot, p->start, p->count);
    g.lines = 1;
    BACKEND(gather)(&g, buffer_of(p, slot), p->width);
    return (view){(char *)buffer_of(p, slot), 0};
}

/* Copies the buffer to a direct view of the tile, past the cache. */
SHARED void stream_tile(const panel *p, view to, const real *from) {
    bool one_line = to.pitch == p->width * REAL_SIZE;
    ptrdiff_t lines = one_line ? 1 : p->lines, width = one_line ? p->lines * p->width : p->width;
    for (ptrdiff_t line = 0; line < lines; line++, from += width) {
        char *target = to.data + line * to.pitch;
        ptrdiff_t head = fa_min(-(uintptr_t)target % sizeof(vec) / REAL_SIZE, width);
        ptrdiff_t tail = (width - head) % LANES, end = width - tail;
        if (head) v_store_tail(target, v_load(from), (int)head);
        if (tail) v_store_tail(target + end * REAL_SIZE, v_load(from + end), (int)tail);
        for (ptrdiff_t i = head; i < end; i += LANES) {
            v_store_nontemporal(target + i * REAL_SIZE, v_load(from + i));
        }
    }
}

/* Writes the step's values to the current tile of the output, whatever its type and layout. The
 * step may read x's buffer, if that holds a whole tile. */
INLINE void write_tile(panel *p, pass *s, step result) {
    view out = direct_view(p, FA_OUT);
    bool streams = p->plan->streaming && out.data && out.data != s->in[FA_X].data &&
                   ((uintptr_t)out.data | out.pitch) % REAL_SIZE == 0;
    s->out = out.data && !streams ? out : buffer_view(p, FA_X);
    s->writes = true;
    walk(p, s, result, NULL);
    if (streams) stream_tile(p, out, buffer_of(p, FA_X));
    if (!out.data) transfer_tile(BACKEND(scatter), p, FA_OUT, buffer_of(p, FA_X));
}

/* One value for each row of the panel. */
SHARED void transfer_per_row(transfer_function *move, const panel *p, int slot, real *values) {
    strided_2d g = cross_section(p, slot, 0);
    move(&g, values, g.width);
}

/* An optional operand's value for each row. A number is quicker filled in than gathered. */
INLINE void fetch_per_row(const panel *p, int slot, real *values, real otherwise) {
    fa_operand first = p->plan->job->layout.operand[slot];
    bool is_number = first.data && first.type == REAL_TYPE && !first.is_byte_swapped &&
                     !p->plan->row_dim->stride[slot] &&
                     !(is_bundled(p) && p->plan->row_dim[1].stride[slot]);
    if (is_number) memcpy(&otherwise, first.data + p->offset[slot], sizeof otherwise);
    fill_rows(p, values, otherwise);
    if (first.data && !is_number) transfer_per_row(BACKEND(gather), p, slot, values);
}
