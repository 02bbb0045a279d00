/* A layout is a set of operands that share one index space, each with its own type and strides. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The order matters: floating types come before FA_BOOL, integers grow in size, and each unsigned
 * type follows its signed one. The binding's promotion rules compare these values. */
typedef enum {
    FA_F32,
    FA_F64,
    FA_F16,
    FA_BF16,
    FA_BOOL,
    FA_I8,
    FA_U8,
    FA_I16,
    FA_U16,
    FA_I32,
    FA_U32,
    FA_I64,
    FA_U64,
} fa_type;

static inline ptrdiff_t fa_item_size(fa_type type) {
    static const char sizes[] = {4, 8, 2, 2, 1, 1, 1, 2, 2, 4, 4, 8, 8};
    return sizes[type];
}

#define FA_MAX_PARAMETERS 3

/* A slot is an operand's index in a layout. These slots are common to all jobs. */
enum { FA_OUT, FA_OUT2, FA_X };

/* The other slots of an elementwise job. */
enum {
    FA_BIAS = FA_X + 1,
    FA_FACTOR,
    FA_FACTOR2,
    FA_WHERE,
    FA_PARAMETER,
    FA_SLOT_COUNT = FA_PARAMETER + FA_MAX_PARAMETERS,
};

/* The other slots of a row job. FA_ROW_INDEX has strides but no data. */
enum { FA_DY = FA_X + 1, FA_OTHER_INPUT, FA_ROW_INDEX = FA_SLOT_COUNT - 1 };

typedef struct {
    char *data; /* NULL if absent; may be unaligned */
    fa_type type;
    bool is_byte_swapped;
} fa_operand;

typedef struct {
    ptrdiff_t extent;
    ptrdiff_t stride[FA_SLOT_COUNT]; /* in bytes */
} fa_dim;

/* NumPy's limit of 64, plus a placeholder each for an empty set of row or axis dimensions. */
#define FA_MAX_DIMS 66

typedef struct {
    fa_operand operand[FA_SLOT_COUNT];
    int ndim;
    fa_dim dim[FA_MAX_DIMS];
} fa_layout;

/* Sorts the dimensions by decreasing absolute stride of `slot`, and merges those that are
 * contiguous in every operand. Returns the new ndim, which is at least 1. An empty index space
 * becomes one dimension, so that fa_offset never divides by 0. */
int fa_coalesce_dims(fa_dim *dim, int ndim, int slot);

static inline ptrdiff_t fa_abs(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }
static inline ptrdiff_t fa_min(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t fa_max(ptrdiff_t a, ptrdiff_t b) { return a < b ? b : a; }
static inline ptrdiff_t fa_ceil_div(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }

static inline ptrdiff_t fa_size(const fa_dim *dim, int ndim) {
    ptrdiff_t size = 1;
    for (int d = 0; d < ndim; d++) size *= dim[d].extent;
    return size;
}

/* The byte offset of the element with this flat index, in C order. */
static inline ptrdiff_t fa_offset(const fa_dim *dim, int ndim, int slot, ptrdiff_t index) {
    ptrdiff_t offset = 0;
    for (int d = ndim - 1; d > 0; d--) {
        offset += index % dim[d].extent * dim[d].stride[slot];
        index /= dim[d].extent;
    }
    return ndim ? offset + index * dim[0].stride[slot] : 0;
}

/* Whether consecutive elements of the dimensions from first_dim on are all expected_stride bytes
 * apart. */
static inline bool fa_has_uniform_stride(const fa_layout *layout, int slot, int first_dim,
                                         ptrdiff_t expected_stride) {
    for (int d = layout->ndim - 1; d >= first_dim; d--) {
        if (layout->dim[d].stride[slot] != expected_stride) return false;
        expected_stride *= layout->dim[d].extent;
    }
    return true;
}
