/* Copies operands of any type, stride and byte order to and from contiguous reals. */
#pragma once

#include "backend.h"

/* Rows of up to MAX_SHORT_ROW_LENGTH elements are faster to process transposed. A backend with
 * two-register lookups transposes them a vector at a time. */
#define HAS_LOOKUP_TRANSPOSE (1 << LOOKUP_BITS == 2 * LANES)
#define MAX_SHORT_ROW_LENGTH (HAS_LOOKUP_TRANSPOSE ? LANES - 3 : 2 * LANES - 1)

/* A region of an operand: `lines` lines of `width` elements, starting at origin. Strides are in
 * bytes. */
typedef struct {
    fa_operand origin;
    ptrdiff_t lines, width, line_stride, stride;
} strided_2d;

/* Copy between a region and a buffer whose lines are `pitch` reals apart. scatter may read up to
 * LANES - 1 reals past the end of each line. */
void BACKEND(gather)(const strided_2d *src, real *dst, ptrdiff_t pitch);
void BACKEND(scatter)(const strided_2d *dst, real *src, ptrdiff_t pitch);
typedef void transfer_function(const strided_2d *, real *, ptrdiff_t);

/* Gathers or scatters the elements [start, start + count) of one operand, in C order. */
void BACKEND(transfer_range)(transfer_function *transfer, const fa_layout *layout, int slot,
                             ptrdiff_t start, ptrdiff_t count, real *tile);

/* Scatters the elements [start, start + count) of OUT where WHERE is true. Accesses no others. */
void BACKEND(scatter_where)(const fa_layout *layout, ptrdiff_t start, ptrdiff_t count,
                            const real *tile);

INLINE real load_scalar(fa_operand operand) {
    real values[LANES];
    if (operand.type == FA_F64 && !operand.is_byte_swapped) { /* the type of a Python number */
        double value;
        memcpy(&value, operand.data, sizeof value);
        return (real)value;
    }
    BACKEND(gather)(&(strided_2d){operand, 1, 1, 0, 0}, values, 1);
    return values[0];
}
