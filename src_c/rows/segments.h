/* Sweeps over a panel's tiles that threads can share, for rows too few to go round.
 *
 * A long row is summed a SEGMENT at a time, and those sums are joined in order. That is so on one
 * thread too, and the bits are the same.
 */
#pragma once

#include "rows/sums.h"
#include "rows/tiles.h"
#include "runtime/fpstate.h"
#include "runtime/thread_pool.h"
#include "runtime/scratch.h"

#define SEGMENTS_AT_ONCE 256

/* Works on the current tile. */
typedef void tile_task(panel *p);

typedef struct {
    tile_task *task;
    ptrdiff_t end;
    bool sums;
    ptrdiff_t maxima; /* the offset in a panel of the field that the task raises, or 0 */
} sweep;

INLINE real *maxima_of(panel *p, const sweep *w) { return (real *)((char *)p + w->maxima); }

INLINE void sweep_range(panel *p, const sweep *w, ptrdiff_t first, ptrdiff_t end) {
    if (w->sums) fill_rows(p, p->tally, 0);
    EACH_TILE (p, first, end) w->task(p);
    if (w->sums) finish_sums(p, end - first);
}

SHARED void sweep_segment(panel *p, const sweep *w, ptrdiff_t segment) {
    sweep_range(p, w, segment * SEGMENT, fa_min((segment + 1) * SEGMENT, w->end));
}

typedef struct {
    compensated total, tally;
} joined_sums;

INLINE compensated plus_segment(compensated running, vec sum) {
    compensated joined = joined_exactly(running, (compensated){sum, v_splat(0)});
    return (compensated){joined.sum, v_zero_if(v_is_nan(joined.error), joined.error)};
}

INLINE void join_segment(joined_sums *sums, vec total, vec tally) {
    *sums = (joined_sums){plus_segment(sums->total, total), plus_segment(sums->tally, tally)};
}

INLINE void store_joined(panel *p, ptrdiff_t first, const joined_sums *sums) {
    v_store(p->total + first, settled(sums->total)),
        v_store(p->tally + first, settled(sums->tally));
}

SHARED void sum_segments_in_turn(panel *p, const sweep *w) {
    joined_sums sums[MAX_ROWS / LANES];
    memset(sums, 0, sizeof sums);
    for (ptrdiff_t segment = 0; segment * SEGMENT < w->end; segment++) {
        sweep_segment(p, w, segment);
        EACH_ROW_VECTOR (p, first) {
            join_segment(&sums[first / LANES], v_load(p->total + first), v_load(p->tally + first));
        }
    }
    EACH_ROW_VECTOR (p, first) store_joined(p, first, &sums[first / LANES]);
}

/* A panel of one row, as every thread is to start from it, and what they have found. */
typedef struct {
    const sweep *sweep;
    char head[offsetof(panel, total)];
    row_state row;
    ptrdiff_t first_segment;
    struct {
        real total, tally, maximum;
    } found[SEGMENTS_AT_ONCE];
} shared_row;

SHARED void take_up_row(panel *p, const shared_row *shared) {
    memcpy(p, shared->head, sizeof shared->head);
#define RESTORE_FIELD(name) v_store(p->name, shared->row.name);
    ALL_ROW_FIELDS(RESTORE_FIELD)
    fa_set_flush_to_zero(p->plan->kernel->flushes);
}

SHARED void sweep_shared_segments(void *context, ptrdiff_t first, ptrdiff_t end) {
    shared_row *shared = context;
    panel *p = fa_get_scratch();
    take_up_row(p, shared);
    for (ptrdiff_t i = first; i < end; i++) {
        sweep_segment(p, shared->sweep, shared->first_segment + i);
        shared->found[i].total = p->total[0], shared->found[i].tally = p->tally[0];
        if (shared->sweep->maxima) shared->found[i].maximum = *maxima_of(p, shared->sweep);
    }
    if (p->plan->streaming) v_store_fence();
    fa_set_flush_to_zero(false);
}

SHARED void share_segments(panel *p, const sweep *w) {
    enter_tile(p, 0, w->end); /* as a sweep on one thread leaves some tile current */
    shared_row shared = {.sweep = w, .row = state_of_rows(p, 0)};
    memcpy(shared.head, p, sizeof shared.head);
    joined_sums sums = {0};
    vec maximum = w->maxima ? v_load(maxima_of(p, w)) : v_splat(0);
    for (ptrdiff_t left = fa_ceil_div(w->end, SEGMENT), count; left; left -= count) {
        count = fa_min(left, SEGMENTS_AT_ONCE);
        fa_parallel_for(sweep_shared_segments, &shared, count, count * SEGMENT / LANES);
        take_up_row(p, &shared);
        for (ptrdiff_t i = 0; i < count; i++) {
            join_segment(&sums, v_splat(shared.found[i].total), v_splat(shared.found[i].tally));
            maximum = v_max(maximum, v_splat(shared.found[i].maximum));
        }
        shared.first_segment += count;
    }
    if (w->sums) store_joined(p, 0, &sums);
    if (w->maxima) v_store(maxima_of(p, w), maximum);
}

INLINE void run_sweep(panel *p, const sweep w) {
    if (LIKELY(w.end <= SEGMENT) || !(w.sums || p->plan->shares_segments)) {
        sweep_range(p, &w, 0, w.end);
        return;
    }
    sweep copy = w; /* so that the task above stays a constant */
    (p->plan->shares_segments ? share_segments : sum_segments_in_turn)(p, &copy);
}

/* Each of these runs a task on the tiles up to `end`. It may change no field but those named. */
INLINE void write_tiles(panel *p, ptrdiff_t end, tile_task task) {
    run_sweep(p, (sweep){task, end, false, 0});
}

INLINE void raise_maxima(panel *p, ptrdiff_t end, tile_task task, real *maxima) {
    run_sweep(p, (sweep){task, end, false, (char *)maxima - (char *)p});
}

/* For a task that folds one sum. Leaves that in `total`, and what the task counts in `tally`. */
INLINE void sum_tiles(panel *p, ptrdiff_t end, tile_task task) {
    run_sweep(p, (sweep){task, end, true, 0});
}
