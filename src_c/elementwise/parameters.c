/* Validates a job's scalar or array parameters before any output is written. */
#include "elementwise/parameters.h"

#include "layout/gather_scatter.h"

#define TILE_SIZE 256 /* small, because the tiles are on the stack */

static int find_invalid_array(const fa_layout *layout, const fa_parameter *specs, int spec_count) {
    _Alignas(64) real tiles[FA_MAX_PARAMETERS][TILE_SIZE + LANES];
    ptrdiff_t size = fa_size(layout->dim, layout->ndim);
    for (ptrdiff_t start = 0; start < size; start += TILE_SIZE) {
        ptrdiff_t count = fa_min(TILE_SIZE, size - start);
        for (int k = 0; k < spec_count; k++) {
            real *tile = tiles[k];
            BACKEND(transfer_range)(BACKEND(gather), layout, FA_PARAMETER + k, start, count, tile);
            v_store(tile + count, v_splat(tile[0]));
            for (ptrdiff_t i = 0; i < count; i += LANES) {
                vec previous = v_load(tiles[k ? k - 1 : 0] + i);
                if (!v_all(is_in_domain(specs[k].domain, v_load(tile + i), previous))) {
                    return k;
                }
            }
        }
    }
    return -1;
}

int BACKEND(find_invalid_parameter)(const fa_layout *layout, const fa_parameter *specs,
                                    int spec_count) {
    /* Keeps only the dimensions along which at least one parameter varies. */
    fa_layout parameter_layout;
    parameter_layout.ndim = 0;
    for (int d = 0; d < layout->ndim; d++) {
        const ptrdiff_t *stride = layout->dim[d].stride + FA_PARAMETER;
        bool varies = false;
        for (int k = 0; k < spec_count; k++) varies |= stride[k] != 0;
        if (varies) {
            fa_dim *dim = &parameter_layout.dim[parameter_layout.ndim++];
            *dim = (fa_dim){.extent = layout->dim[d].extent};
            memcpy(dim->stride + FA_PARAMETER, stride, FA_MAX_PARAMETERS * sizeof *stride);
        }
    }
    if (parameter_layout.ndim) {
        memcpy(parameter_layout.operand, layout->operand, sizeof parameter_layout.operand);
        parameter_layout.ndim =
            fa_coalesce_dims(parameter_layout.dim, parameter_layout.ndim, FA_PARAMETER);
        return find_invalid_array(&parameter_layout, specs, spec_count);
    }
    real values[FA_MAX_PARAMETERS];
    for (int k = 0; k < spec_count; k++) {
        values[k] = load_scalar(layout->operand[FA_PARAMETER + k]);
    }
    return find_invalid_scalar(values, specs, spec_count);
}
