/* Runs an elementwise job. Contiguous operands are passed directly to the kernel. All others, and
 * tails, are copied through tiles that stay in the L1 cache, and run by the same kernel. */
#include "elementwise/kernels.h"
#include "elementwise/parameters.h"
#include "elementwise/lut16.h"
#include "layout/gather_scatter.h"
#include "runtime/thread_pool.h"
#include "runtime/scratch.h"

#define TILE_SIZE (4096 / REAL_SIZE) /* the tiles of all slots fit in the L1 cache together */
/* A longer range exceeds the L1 cache, so aligning its stores is worth an extra partial block. */
#define MAX_UNALIGNED_COUNT (512 * LANES)
#define FOR_EACH_SLOT(slot, slot_mask)                                                             \
    for (unsigned remaining_ = (slot_mask), slot;                                                  \
         remaining_ && (slot = __builtin_ctz(remaining_), true); remaining_ &= remaining_ - 1)

static elementwise_kernel *const kernels[FA_ACTIVATION_COUNT][2] = {
#define ACTIVATION(name, family, f, ...) {BACKEND(f##_kernel), BACKEND(f##_grad_kernel)},
#define INTERNAL_KERNEL(f, ...) {BACKEND(f##_kernel), NULL},
#include "activations.def"
};

/* How one job is executed. Each mask has one bit per slot: a direct operand is accessed in its own
 * memory, a tiled one is copied through a tile, and a uniform one is a parameter that is constant
 * during a kernel call. */
typedef struct {
    const fa_layout *layout;
    elementwise_kernel *kernel, *out2_kernel; /* for OUT and OUT2 */
    const uint16_t *lut;                      /* if not NULL, replaces `kernel` */
    bool splits_at_rows;   /* batches stop at the end of the innermost dimension */
    bool has_uniform_rows; /* consecutive rows differ only by a stride */
    bool swaps_operands;   /* OUT2 is a commutative function's other derivative */
    bool has_where;        /* the WHERE operand is present */
    bool is_nontemporal, is_in_place;
    unsigned direct_mask, tiled_mask, uniform_mask;
    ptrdiff_t max_batch_size;        /* the maximum element count of one kernel call */
    ptrdiff_t period[FA_SLOT_COUNT]; /* a broadcast operand repeats after this many elements */
} elementwise_plan;

INLINE void init_kernel_args(kernel_args *args, bool has_array_parameters, bool is_nontemporal) {
    args->operand[FA_BIAS].data = args->operand[FA_FACTOR].data = args->operand[FA_FACTOR2].data =
        NULL;
    args->has_array_parameters = has_array_parameters, args->is_nontemporal = is_nontemporal;
}

/* The number of lanes of vector j that are among the first `count` elements of a block. */
INLINE int count_valid_lanes(int j, ptrdiff_t count) {
    return (int)fa_min(fa_max(count - j * LANES, 0), LANES);
}

static void run_partial_block(elementwise_kernel *kernel, const kernel_args *args,
                              unsigned slot_mask, ptrdiff_t start, ptrdiff_t count) {
    _Alignas(64) real padded[FA_SLOT_COUNT][BLOCK];
    kernel_args partial; /* not a copy of *args, whose vector loads would stall store forwarding */
    init_kernel_args(&partial, args->has_array_parameters, false);
    PRAGMA_UNROLL for (int k = 0; k < FA_MAX_PARAMETERS; k++) partial.parameter[k] =
        args->parameter[k];
    strided_2d out = {args->operand[FA_OUT], 1, count, 0, fa_item_size(args->operand[FA_OUT].type)};
    out.origin.data += start * out.stride;
    FOR_EACH_SLOT (slot, slot_mask) {
        partial.operand[slot] = (fa_operand){(char *)padded[slot], REAL_TYPE, false};
        if (slot == FA_OUT) continue;
        strided_2d in = {args->operand[slot], 1, count, 0, fa_item_size(args->operand[slot].type)};
        in.origin.data += start * in.stride;
        /* Stores whole vectors where possible, so that the kernel's loads are store-forwarded. */
        bool is_real_type = in.origin.type == REAL_TYPE;
        FOR_EACH_UNROLLED (j) {
            int lane_count = is_real_type ? count_valid_lanes(j, count) : 0;
            v_store(padded[slot] + j * LANES,
                    lane_count ? v_load_tail(in.origin.data + j * sizeof(vec), lane_count)
                               : v_splat(0));
        }
        if (!is_real_type) BACKEND(gather)(&in, padded[slot], count);
    }
    kernel(&partial, BLOCK);
    if (out.origin.type != REAL_TYPE) {
        BACKEND(scatter)(&out, padded[FA_OUT], count);
    } else if (count == 1) { /* a scalar result is read next, which would stall on a masked store */
        memcpy(out.origin.data, padded[FA_OUT], sizeof(real));
    } else {
        for (int j = 0; j * LANES < count; j++) {
            v_store_tail(out.origin.data + j * sizeof(vec), v_load(padded[FA_OUT] + j * LANES),
                         count_valid_lanes(j, count));
        }
    }
}

INLINE void run_blocks(elementwise_kernel *kernel, const kernel_args *args, unsigned slot_mask,
                       ptrdiff_t count, bool is_in_place) {
    /* A kernel handles a tail by recomputing part of the previous block, so that input must not
     * have been overwritten. */
    ptrdiff_t kernel_count =
        is_in_place || args->is_nontemporal || count < BLOCK ? count / BLOCK * BLOCK : count;
    if (kernel_count) kernel(args, kernel_count);
    if (kernel_count < count)
        run_partial_block(kernel, args, slot_mask, kernel_count, count - kernel_count);
}

INLINE void run_aligned(elementwise_kernel *kernel, const kernel_args *args, unsigned slot_mask,
                        ptrdiff_t count, bool is_in_place) {
    uintptr_t misalignment = (uintptr_t)args->operand[FA_OUT].data % sizeof(vec);
    if (!misalignment || (count <= MAX_UNALIGNED_COUNT && !args->is_nontemporal)) {
        run_blocks(kernel, args, slot_mask, count, is_in_place);
        return;
    }
    /* A store that crosses a cache line costs two stores, so a long range aligns OUT first. */
    kernel_args aligned_args = *args;
    if (args->operand[FA_OUT].type == REAL_TYPE && misalignment % REAL_SIZE == 0 && count > LANES) {
        ptrdiff_t head_count = LANES - misalignment / REAL_SIZE;
        run_partial_block(kernel, args, slot_mask, 0, head_count);
        FOR_EACH_SLOT (slot, slot_mask)
            aligned_args.operand[slot].data += head_count * fa_item_size(args->operand[slot].type);
        count -= head_count;
    } else {
        aligned_args.is_nontemporal = false;
    }
    run_blocks(kernel, &aligned_args, slot_mask, count, is_in_place);
}

INLINE void compute_output(const elementwise_plan *plan, const kernel_args *args,
                           unsigned slot_mask, ptrdiff_t count) {
    if (plan->lut) {
        apply_lut(plan->lut, args->operand[FA_X].data, args->operand[FA_OUT].data, count);
    } else {
        run_aligned(plan->kernel, args, slot_mask, count, plan->is_in_place);
    }
}

static void run_range(void *context, ptrdiff_t start, ptrdiff_t end) {
    const elementwise_plan *plan = context;
    const fa_layout *layout = plan->layout;
    const ptrdiff_t row_length = layout->dim[layout->ndim - 1].extent;
    real(*tiles)[TILE_SIZE + 64 / REAL_SIZE] = plan->tiled_mask ? fa_get_scratch() : NULL;
    struct {
        ptrdiff_t phase, count;
    } tile_contents[FA_SLOT_COUNT];
    FOR_EACH_SLOT (slot, plan->tiled_mask)
        tile_contents[slot].phase = tile_contents[slot].count = 0;

    for (ptrdiff_t count; start < end; start += count) {
        count = fa_min(end - start, plan->max_batch_size);
        if (plan->splits_at_rows && layout->ndim > 1)
            count = fa_min(count, row_length - start % row_length);
        kernel_args args;
        init_kernel_args(&args, !plan->uniform_mask, plan->is_nontemporal);
        memset(args.parameter, 0, sizeof args.parameter);
        FOR_EACH_SLOT (slot, plan->direct_mask | plan->uniform_mask) {
            args.operand[slot] = layout->operand[slot];
            args.operand[slot].data += fa_offset(layout->dim, layout->ndim, slot, start);
        }
        FOR_EACH_SLOT (slot, plan->uniform_mask)
            args.parameter[slot - FA_PARAMETER] = load_scalar(args.operand[slot]);
        FOR_EACH_SLOT (slot, plan->tiled_mask) {
            args.operand[slot] = (fa_operand){(char *)tiles[slot], REAL_TYPE, false};
            if (slot < FA_X) continue;
            ptrdiff_t phase = start % plan->period[slot];
            if (tile_contents[slot].phase == phase && tile_contents[slot].count >= count) continue;
            BACKEND(transfer_range)(BACKEND(gather), layout, slot, start, count, tiles[slot]);
            tile_contents[slot].phase = phase, tile_contents[slot].count = count;
        }

        unsigned slot_mask = (plan->direct_mask | plan->tiled_mask) & ~(1u << FA_OUT2);
        if (plan->out2_kernel) {
            /* OUT2 is computed first, into a tile if it aliases an input. */
            kernel_args out2_args = args;
            out2_args.operand[FA_OUT] = args.operand[FA_OUT2];
            if (plan->swaps_operands) {
                out2_args.operand[FA_X] = args.operand[FA_PARAMETER];
                out2_args.operand[FA_PARAMETER] = args.operand[FA_X];
            } else {
                out2_args.operand[FA_FACTOR] = args.operand[FA_FACTOR2];
            }
            out2_args.operand[FA_FACTOR2].data = NULL;
            out2_args.is_nontemporal = false;
            run_aligned(plan->out2_kernel, &out2_args, slot_mask & ~(1u << FA_FACTOR2), count,
                        false);
        }
        if (plan->has_uniform_rows && count == row_length) {
            /* Advancing by the outer stride is faster than calling fa_offset for each row. */
            const fa_dim *outer = &layout->dim[layout->ndim - 2];
            ptrdiff_t row_count = fa_min((end - start) / row_length,
                                         outer->extent - start / row_length % outer->extent);
            for (count = 0; count < row_count * row_length; count += row_length) {
                compute_output(plan, &args, slot_mask, row_length);
                FOR_EACH_SLOT (slot, slot_mask) args.operand[slot].data += outer->stride[slot];
            }
            continue;
        }
        compute_output(plan, &args, slot_mask, count);
        if (plan->has_where) {
            BACKEND(scatter_where)(layout, start, count, tiles[FA_OUT]);
            continue;
        }
        FOR_EACH_SLOT (slot, plan->tiled_mask & (1u << FA_OUT | 1u << FA_OUT2)) {
            BACKEND(transfer_range)(BACKEND(scatter), layout, slot, start, count, tiles[slot]);
        }
    }
    if (plan->is_nontemporal) v_store_fence();
}

bool BACKEND(run_contiguous)(const fa_contiguous_job *job) {
    kernel_args args;
    unsigned slot_mask = 0;
    PRAGMA_UNROLL for (int slot = 0; slot <= FA_PARAMETER; slot++) {
        args.operand[slot] = (fa_operand){job->data[slot], job->type, false};
        slot_mask |= !!job->data[slot] << slot;
    }
    PRAGMA_UNROLL for (int k = 0; k < FA_MAX_PARAMETERS; k++) args.parameter[k] =
        (real)job->parameter[k];
    const fa_activation *activation = &fa_activations[job->activation];
    if (find_invalid_scalar(args.parameter, activation->parameters, activation->parameter_count) >=
        0)
        return false;
    args.has_array_parameters = job->data[FA_PARAMETER], args.is_nontemporal = false;
    run_aligned(kernels[job->activation][job->derivative], &args, slot_mask, job->count, false);
    return true;
}

static bool is_aliased_with_input(const fa_layout *layout, unsigned present_mask, int output_slot) {
    FOR_EACH_SLOT (slot, present_mask >> FA_X << FA_X) {
        if (layout->operand[slot].data == layout->operand[output_slot].data) return true;
    }
    return false;
}

void BACKEND(run_elementwise)(fa_elementwise_job *job) {
    fa_layout *layout = &job->layout;
    layout->ndim = fa_coalesce_dims(layout->dim, layout->ndim, FA_OUT);
    ptrdiff_t size = fa_size(layout->dim, layout->ndim);
    ptrdiff_t row_length = layout->dim[layout->ndim - 1].extent;
    if (!size) return;

    elementwise_plan plan;
    plan.layout = layout;
    plan.kernel = kernels[job->activation][job->derivative];
    plan.swaps_operands =
        layout->operand[FA_OUT2].data && fa_activations[job->activation].is_commutative;
    plan.out2_kernel =
        layout->operand[FA_OUT2].data ? kernels[job->activation][plan.swaps_operands] : NULL;
    /* Short rows are packed into tiles, because each would cost a kernel call and a recomputed or
     * padded block. Rows of at least half a tile cannot share one, and rows of four or more whole
     * blocks have no tail. */
    plan.splits_at_rows = layout->ndim == 1 || row_length >= TILE_SIZE / 2 ||
                          (row_length >= 4 * BLOCK && row_length % BLOCK == 0);
    int first_dim = plan.splits_at_rows ? layout->ndim - 1 : 0;

    unsigned present_mask = 0;
    for (int slot = 0; slot < FA_SLOT_COUNT; slot++)
        present_mask |= !!layout->operand[slot].data << slot;
    plan.has_where = present_mask >> FA_WHERE & 1;
    present_mask &= ~(1u << FA_WHERE);
    plan.uniform_mask = plan.swaps_operands ? 0 : present_mask >> FA_PARAMETER << FA_PARAMETER;
    FOR_EACH_SLOT (slot, plan.uniform_mask)
        if (!fa_has_uniform_stride(layout, slot, first_dim, 0)) plan.uniform_mask = 0;
    plan.direct_mask = plan.tiled_mask = 0;
    FOR_EACH_SLOT (slot, present_mask & ~plan.uniform_mask) {
        fa_operand operand = layout->operand[slot];
        bool needs_buffer = slot == FA_OUT2 ? is_aliased_with_input(layout, present_mask, slot)
                                            : slot == FA_OUT && plan.has_where;
        if (!needs_buffer && can_kernel_load(operand) &&
            fa_has_uniform_stride(layout, slot, first_dim, fa_item_size(operand.type))) {
            plan.direct_mask |= 1u << slot;
            continue;
        }
        plan.tiled_mask |= 1u << slot;
        int d = 0;
        while (d < layout->ndim && !layout->dim[d].stride[slot]) d++;
        plan.period[slot] = fa_size(layout->dim + d, layout->ndim - d);
    }

    /* If a tile holds whole rows, a broadcast row is gathered only once. */
    plan.max_batch_size = !plan.tiled_mask && !plan.out2_kernel ? size
                          : plan.splits_at_rows ? TILE_SIZE
                                                : TILE_SIZE / row_length * row_length;
    plan.has_uniform_rows =
        plan.splits_at_rows && layout->ndim > 1 && !plan.tiled_mask && !plan.out2_kernel;
    FOR_EACH_SLOT (slot, plan.uniform_mask)
        plan.has_uniform_rows &= fa_has_uniform_stride(layout, slot, 0, 0);
    plan.is_in_place = job->is_sequential || is_aliased_with_input(layout, present_mask, FA_OUT);
    plan.is_nontemporal = (plan.direct_mask & 1u << FA_OUT) && !plan.is_in_place &&
                          size >= MIN_NONTEMPORAL_BYTES / REAL_SIZE;
    bool is_unfused = plan.direct_mask == (1u << FA_X | 1u << FA_OUT) && !plan.tiled_mask;
    plan.lut = is_unfused ? select_lut(job, plan.kernel, size) : NULL;
    if (job->is_sequential) {
        run_range(&plan, 0, size);
    } else {
        fa_parallel_for(run_range, &plan, size, size / LANES);
    }
}
