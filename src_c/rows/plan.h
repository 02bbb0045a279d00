/* How a job along an axis is cut up. walk.h says what panels and tiles are. */
#pragma once

#include "layout/gather_scatter.h"

/* Three inputs' tiles fill most of the scratch memory. More inputs get smaller tiles. */
#define MAX_TILE_SIZE (131072 / REAL_SIZE)
#define TILE_PADDING (64 / REAL_SIZE) /* a last vector may run past its tile */
#define BUFFER_SIZE (3 * (MAX_TILE_SIZE + TILE_PADDING))
#define MAX_ROWS (2048 / REAL_SIZE) /* across, a line of 2 KiB keeps the prefetchers going */
#define PARTIAL_SUMS 512
#define SEGMENT MAX_TILE_SIZE /* see segments.h */

typedef struct {
    void (*run)(void *plan, ptrdiff_t first, ptrdiff_t end); /* on the panels [first, end) */
    bool flushes;     /* its intermediates often underflow, and may be taken as 0 when they do */
    bool in_segments; /* its passes are sweeps of segments.h */
} row_kernel;

typedef struct {
    const fa_row_job *job;
    const row_kernel *kernel;
    const fa_dim *row_dim, *axis_dim; /* what a panel's rows run along; the first of the axis */
    int outer;                        /* how many dimensions come before row_dim */
    bool across, streaming;
    bool shares_segments;      /* threads share out each row, not the panels */
    unsigned uneven;           /* a bit for each slot whose axes do not step as one */
    ptrdiff_t length;          /* of a row */
    ptrdiff_t all_rows;        /* of the job */
    ptrdiff_t rows;            /* in a panel */
    ptrdiff_t bundle;          /* rows at each step of row_dim: 1, or all of row_dim[1] */
    ptrdiff_t steps;           /* of row_dim in a panel */
    ptrdiff_t panels_in_stack; /* a stack is the rows along row_dim */
    ptrdiff_t tile_length;     /* positions on the axis in a tile */
    ptrdiff_t tile_size;       /* the most reals in a tile */
    real option[FA_MAX_OPTIONS];
} row_plan;

#define ROW_FUNCTION(kernel, ...) extern const row_kernel BACKEND(kernel);
#define SPLIT_AXIS_FUNCTION(...)
#define COMPOSED_FUNCTION(first, ...) ROW_FUNCTION(__VA_ARGS__)
#include "rows.def"
