/* All that a file of row functions needs. Before including it, the file defines
 *
 *   ROW_FIELDS(FIELD)   FIELD(name) for each number that it keeps about a row: p->name[row], and in
 *                       a step the vector row->name
 *   PANEL_FIELDS        optionally, more members of `panel`
 *   PASS_FIELDS         optionally, more members of `pass`
 *
 * It then writes `static void name(panel *p)` from the passes in walk.h, sums.h and tiles.h, and
 * exports it with ROW_KERNEL(name, fields of row_kernel...).
 */
#pragma once

#include "rows/segments.h"

SHARED void run_panels(const row_plan *plan, ptrdiff_t first, ptrdiff_t end, void run(panel *)) {
    _Static_assert(sizeof(panel) <= FA_SCRATCH_BYTES, "a panel lives in the scratch memory");
    panel *p = fa_get_scratch();
    p->plan = plan;
    if (plan->kernel->flushes) fa_set_flush_to_zero(true);
    /* Lanes past the last row are computed and discarded; they should hold tame numbers. */
    for (ptrdiff_t row = 0; row < plan->rows; row += LANES) {
#define CLEAR_FIELD(name) v_store(p->name + row, v_splat(0));
        ALL_ROW_FIELDS(CLEAR_FIELD)
    }
    for (ptrdiff_t index = first; index < end; index++) {
        ptrdiff_t stack = plan->outer ? index / plan->panels_in_stack : 0;
        ptrdiff_t passed = (index - stack * plan->panels_in_stack) * plan->steps;
        p->steps = fa_min(plan->steps, plan->row_dim->extent - passed);
        p->rows = p->steps * plan->bundle;
        p->is_first = index == first;
        p->later_rows =
            plan->all_rows - (stack * plan->row_dim->extent + passed) * plan->bundle - p->rows;
        for (int slot = 0; slot < FA_SLOT_COUNT; slot++) {
            p->offset[slot] = passed * plan->row_dim->stride[slot] +
                              fa_offset(plan->job->layout.dim, plan->outer, slot, stack);
        }
        run(p);
    }
    if (plan->streaming) v_store_fence();
    if (plan->kernel->flushes) fa_set_flush_to_zero(false);
}

#define ROW_KERNEL(name, ...)                                                                      \
    static void name##_panels(void *plan, ptrdiff_t first, ptrdiff_t end) {                        \
        run_panels(plan, first, end, name);                                                        \
    }                                                                                              \
    const row_kernel BACKEND(name) = {.run = name##_panels, __VA_ARGS__}
