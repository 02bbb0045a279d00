#include "layout/layout.h"

static bool can_merge_dims(const fa_dim *outer, const fa_dim *inner) {
    for (int slot = 0; slot < FA_SLOT_COUNT; slot++) {
        if (outer->stride[slot] != inner->stride[slot] * inner->extent) return false;
    }
    return true;
}

int fa_coalesce_dims(fa_dim *dim, int ndim, int slot) {
    if (ndim == 1) return 1;
    if (!fa_size(dim, ndim)) {
        dim[0] = (fa_dim){.extent = 0};
        return 1;
    }
    int kept_count = 0;
    for (int d = 0; d < ndim; d++) {
        if (dim[d].extent == 1) continue;
        fa_dim next = dim[d];
        int insert_index = kept_count++;
        for (;
             insert_index && fa_abs(dim[insert_index - 1].stride[slot]) < fa_abs(next.stride[slot]);
             insert_index--) {
            dim[insert_index] = dim[insert_index - 1];
        }
        dim[insert_index] = next;
    }
    if (!kept_count) dim[0] = (fa_dim){.extent = 1};

    int last_index = 0;
    for (int d = 1; d < kept_count; d++) {
        if (can_merge_dims(&dim[last_index], &dim[d])) {
            dim[d].extent *= dim[last_index].extent;
        } else {
            last_index++;
        }
        dim[last_index] = dim[d];
    }
    return last_index + 1;
}
