/* Plans a job along an axis, and shares its panels out to the function's kernel. */
#include "rows/plan.h"

#include "runtime/thread_pool.h"

#define CACHED (16384 / REAL_SIZE) /* a panel whose input and output stay in the L1 cache */
#define SMALL_STACK (4096 / REAL_SIZE)
#define LARGE_STACK (524288 / REAL_SIZE) /* it leaves the L2 cache */
#define LONGEST_BUNDLE 64

static const row_kernel *const kernels[FA_ROW_FUNCTION_COUNT] = {
#define ROW_FUNCTION(kernel, ...) &BACKEND(kernel),
#define SPLIT_AXIS_FUNCTION(...) NULL,
#define COMPOSED_FUNCTION(first, ...) ROW_FUNCTION(__VA_ARGS__)
#include "rows.def"
};

static bool are_interleaved(const row_plan *plan) {
    const fa_dim *innermost = &plan->axis_dim[plan->job->axis_count - 1];
    return fa_abs(plan->row_dim->stride[FA_X]) < fa_abs(innermost->stride[FA_X]);
}

/* Interleaved rows lie across already, which beats gathering each unless too many lanes would be
 * idle. AVX-512 moves part of a vector at once, so it need not read a large stack for every row. */
static ptrdiff_t fewest_across(ptrdiff_t stack_size) {
    return sizeof(vec) == 64 && stack_size > LARGE_STACK ? LANES / 4 : LANES / 2 + 1;
}

/* A small stack would not repay a panel's fixed cost. Then it becomes a bundle, and a panel gathers
 * those along the longest of the other row dimensions. */
static void bundle_small_stacks(row_plan *plan, fa_dim *dim) {
    ptrdiff_t extent = plan->row_dim->extent,
              longest_row = are_interleaved(plan) ? 128 : MAX_SHORT_ROW_LENGTH;
    if (extent > LONGEST_BUNDLE || plan->length > longest_row ||
        extent * plan->length >= SMALL_STACK)
        return;
    int last = --plan->outer, longest = last;
    for (int d = 0; d < last; d++) {
        if (dim[d].extent > dim[longest].extent) longest = d;
    }
    fa_dim other = dim[last];
    dim[last] = dim[longest], dim[longest] = other;
    plan->row_dim--, plan->bundle = extent;
}

/* Whole rows are better, unless they would leave threads idle for much of the time. */
static bool is_better_in_segments(const row_plan *plan, ptrdiff_t panels) {
    if (plan->across || plan->length < 4 * SEGMENT) return false;
    int threads = fa_get_thread_count();
    return panels < 2 * threads && panels % threads;
}

static void choose_panels(row_plan *plan) {
    ptrdiff_t extent = plan->row_dim->extent * plan->bundle;
    /* Short rows must be transposed, which pays from one whole vector of them. */
    plan->across =
        plan->bundle > 1 ||
        (are_interleaved(plan) ? extent >= fewest_across(extent * plan->length)
                               : plan->length <= MAX_SHORT_ROW_LENGTH && extent >= LANES);
    if (!plan->across) {
        plan->rows = fa_min(extent, MAX_ROWS);
        if (plan->rows * plan->length > CACHED) plan->rows = fa_max(CACHED / plan->length, 1);
        plan->steps = plan->rows;
        plan->tile_length = plan->tile_size;
        return;
    }
    /* As many rows as a block of lines, or a shorter axis, leaves room for. */
    ptrdiff_t lines = fa_max(fa_min(plan->length, BLOCK), 1);
    ptrdiff_t vectors =
        fa_min(plan->tile_size / LANES / lines, PARTIAL_SUMS / fa_min(lines, LANES));
    if (lines <= MAX_SHORT_ROW_LENGTH) vectors = fa_min(vectors, CACHED / LANES / lines);
    if (plan->bundle > 1)
        vectors = fa_min(vectors,
                         fa_max(CACHED / LANES / fa_max(plan->length, 1), LONGEST_BUNDLE / LANES));
    plan->steps = fa_min(fa_min(extent, MAX_ROWS), vectors * LANES) / plan->bundle;
    plan->rows = plan->steps * plan->bundle;
    plan->tile_length = fa_max(plan->tile_size / plan->rows / BLOCK * BLOCK, lines);
}

void BACKEND(run_rows)(fa_row_job *job) {
    fa_layout *layout = &job->layout;
    int row_dims = layout->ndim - job->axis_count;
    fa_dim *axis_dim = layout->dim + row_dims;
    if (!row_dims) { /* make room for the dimension of a single row */
        memmove(++axis_dim, layout->dim, job->axis_count * sizeof *axis_dim);
    }
    row_dims = fa_coalesce_dims(layout->dim, row_dims, FA_X);
    job->axis_count = fa_coalesce_dims(axis_dim, job->axis_count, FA_X);
    ptrdiff_t rows = fa_size(layout->dim, row_dims);
    if (!rows) return;

    row_plan plan;
    plan.job = job;
    plan.kernel = kernels[job->function];
    plan.all_rows = rows;
    plan.row_dim = layout->dim + row_dims - 1;
    plan.axis_dim = axis_dim;
    plan.outer = row_dims - 1;
    plan.length = fa_size(axis_dim, job->axis_count);
    /* An empty array may have any number of rows, and only a reduction writes to them. */
    if (!plan.length && fa_row_functions[job->function].result_shape == FA_SHAPE_FULL) return;
    plan.bundle = 1;
    if (plan.outer) bundle_small_stacks(&plan, layout->dim);
    plan.uneven = 0;
    for (const fa_dim *dim = axis_dim; dim < axis_dim + job->axis_count - 1; dim++) {
        for (int slot = 0; slot < FA_SLOT_COUNT; slot++) {
            plan.uneven |= (dim->stride[slot] != dim[1].stride[slot] * dim[1].extent) << slot;
        }
    }
    plan.streaming = rows * plan.length >= MIN_NONTEMPORAL_BYTES / REAL_SIZE &&
                     layout->operand[FA_OUT].data != layout->operand[FA_X].data;
    /* Whole blocks, so that the order of a sum does not depend on where tiles end. */
    plan.tile_size = job->tiled_input_count * (MAX_TILE_SIZE + TILE_PADDING) <= BUFFER_SIZE
                         ? MAX_TILE_SIZE
                         : (BUFFER_SIZE / job->tiled_input_count - TILE_PADDING) / BLOCK * BLOCK;
    for (int k = 0; k < FA_MAX_OPTIONS; k++) plan.option[k] = (real)job->option[k];
    choose_panels(&plan);

    ptrdiff_t extent = plan.row_dim->extent;
    plan.panels_in_stack = plan.steps == extent ? 1 : fa_ceil_div(extent, plan.steps);
    ptrdiff_t panels = fa_size(layout->dim, plan.outer) * plan.panels_in_stack;
    plan.shares_segments = plan.kernel->in_segments && is_better_in_segments(&plan, panels);
    if (plan.shares_segments) {
        plan.kernel->run(&plan, 0, panels);
    } else {
        /* With its several passes, a vector costs about twice what an elementwise one does. */
        fa_parallel_for(plan.kernel->run, &plan, panels, 2 * rows * plan.length / LANES);
    }
}
