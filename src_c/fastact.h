/* The interface of the C library to the Cython binding. Nothing here needs Python or the GIL. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "layout/layout.h"

#define FA_NONE __builtin_nan("") /* as a default value: a required parameter, or axis=None */

typedef enum {
    FA_FINITE,
    FA_NONZERO,     /* and finite */
    FA_NONNEGATIVE, /* and finite */
    FA_NOT_NAN,
    FA_UPPER_BOUND, /* >= the previous parameter */
} fa_domain;

typedef struct {
    const char *name;
    double default_value;
    fa_domain domain;
} fa_parameter;

typedef struct {
    const char *name, *formula;
    const char *subgradient; /* the derivative at non-differentiable points, or NULL */
    int value_ulp;           /* the value's error bound in float32 and float64; 0 is exact */
    int grad_ulp;            /* the same for the derivative */
    double value_tolerance;  /* if nonzero, the error bound is this times |x| instead */
    bool grad_crosses_zero;  /* if true, grad_ulp is in ULPs of max(|f'(x)|, |f(x)/x|) */
    const char *linear_term; /* names a parameter p: the ULP is at least that of p x (p for f') */
    bool is_commutative;     /* a binary function, whose parameter is its second operand */
    int grad_factor;         /* applied after dy, to avoid an intermediate overflow */
    const char *gated_unit;  /* its gated unit, if any; then the derivative accepts FACTOR2 */
    const char *variant_of, *variant; /* it equals variant_of(x, approximate=variant) */
    int parameter_count;
    fa_parameter parameters[FA_MAX_PARAMETERS];
} fa_activation;

enum {
#define ACTIVATION(name, ...) FA_ID_##name,
#define INTERNAL_KERNEL(name, ...) FA_ID_##name,
#include "activations.def"
    FA_ACTIVATION_COUNT
};

/* An internal kernel has no formula text and no derivative. */
static const fa_activation fa_activations[FA_ACTIVATION_COUNT] = {
#define ACTIVATION(id, family, function, count, ...)                                               \
    {.name = #id, .parameter_count = count, __VA_ARGS__},
#define INTERNAL_KERNEL(id, family, count) {.name = #id, .parameter_count = count},
#include "activations.def"
};

/* Computes OUT = f(X + BIAS; PARAMETER...) * FACTOR * FACTOR2, where f is an activation or its
 * derivative and absent operands are skipped. OUT2, if present, receives activation(X) * FACTOR2,
 * or for a commutative function, the value of OUT with the operands swapped. WHERE, if present,
 * holds a boolean per element of OUT; elements where it is false are not written. */
typedef struct {
    int activation;
    bool derivative;
    bool is_sequential; /* outputs overlap later inputs: use one thread, in index order */
    fa_layout layout;
} fa_elementwise_job;

/* The role of an argument of a row function (one along an axis). Operand roles come first. */
typedef enum {
    FA_ROLE_DATA,       /* required; determines the result's dtype */
    FA_ROLE_EXTRA_DATA, /* like FA_ROLE_DATA, but optional */
    FA_ROLE_WEIGHT,     /* required; the rows are the axes that it is broadcast over */
    FA_ROLE_PARAMETER,  /* optional; rounded to the compute dtype */
    FA_ROLE_MASK,       /* optional; booleans and integers select elements, and floats are added */
    FA_ROLE_OUT,
    FA_ROLE_SUM_OUT, /* an optional second output, in slot FA_OUT2 */
    FA_ROLE_AXIS,
    FA_ROLE_AXES, /* an int, a tuple or None */
    FA_ROLE_KEEPDIMS,
    FA_ROLE_NUMBER, /* a finite scalar >= 0 */
    FA_ROLE_CAUSAL, /* a flag; requires the last axis, and indexes rows by the second last */
    FA_ROLE_SIGN,   /* a flag that makes the result and `out` a pair */
    FA_ROLE_DTYPE,  /* the result's dtype, to which the data operands are cast */
} fa_role;

/* The shape of a result, or the shape that an operand broadcasts to. */
typedef enum {
    FA_SHAPE_FULL,    /* x's shape */
    FA_SHAPE_PER_ROW, /* x's shape, with length 1 along the axes */
    FA_SHAPE_REDUCED, /* like FA_SHAPE_PER_ROW with keepdims, else without the axes */
    FA_SHAPE_HALVED,  /* x's shape, with half the length along the axis */
    FA_SHAPE_DOUBLED,
    FA_SHAPE_BROADCAST, /* the broadcast shape of all operands, as in a ufunc */
    FA_SHAPE_WEIGHT,    /* the weight's shape */
} fa_shape;

/* The slots and option indices that rows.def assigns, and that the kernels read. Each slot up to a
 * job's last tiled input takes a buffer, so a function's slots are consecutive. */
enum { FA_MASK = FA_OTHER_INPUT, FA_SCALE, FA_SINK, FA_COEFFICIENT };
enum { FA_WEIGHT = FA_OTHER_INPUT, FA_NORM_BIAS, FA_LAYER_NORM_RESIDUAL };
enum { FA_RMS_NORM_RESIDUAL = FA_WEIGHT + 1 };
enum { FA_OPTION_CAUSAL = 0, FA_OPTION_EPS = 0 };

typedef struct {
    const char *name; /* NULL terminates the list */
    fa_role role;
    int slot; /* of an operand; for a number or the causal flag, its index among the options */
    fa_shape shape;
    double default_value; /* of an option, or of a parameter with must_be_finite */
    bool must_be_finite;  /* such a parameter is omitted if it equals default_value */
    double fill_value;    /* replaces an operand's masked or NA elements */
    bool is_excludable;   /* fill_value excludes the element; else its results are masked */
    bool keyword_only;
} fa_argument;

#define FA_MAX_ARGUMENTS 12
#define FA_MAX_OPTIONS 4

typedef struct {
    const char *kernel, *name, *doc;
    fa_shape result_shape;
    fa_argument arguments[FA_MAX_ARGUMENTS];
    const char *first_kernel; /* if not NULL, this kernel is applied to x first */
} fa_row_function;

enum {
#define ROW_FUNCTION(kernel, ...) FA_ROW_ID_##kernel,
#define SPLIT_AXIS_FUNCTION ROW_FUNCTION
#define COMPOSED_FUNCTION(first_kernel, ...) ROW_FUNCTION(__VA_ARGS__)
#include "rows.def"
    FA_ROW_FUNCTION_COUNT
};

extern const fa_row_function fa_row_functions[FA_ROW_FUNCTION_COUNT];

/* A row function along the last axis_count dimensions of the layout. */
typedef struct {
    int function, axis_count;
    int tiled_input_count; /* the number of slots, starting at FA_X, that need a buffer */
    double option[FA_MAX_OPTIONS];
    ptrdiff_t first_row_index; /* if causal; relative to the end, so the last row is -1 */
    fa_layout layout;
} fa_row_job;

/* An elementwise job whose operands are contiguous, have one floating type and do not overlap
 * `out`. This is the common small call, for which building a layout would take longer than the
 * computation. Runs on one thread. */
typedef struct {
    int activation;
    bool derivative;
    fa_type type;
    ptrdiff_t count;
    char *data[FA_SLOT_COUNT]; /* slots up to FA_PARAMETER, a binary function's second operand */
    double parameter[FA_MAX_PARAMETERS];
} fa_contiguous_job;

/* Returns false without writing anything if a parameter is outside its domain. */
bool fa_run_contiguous(const fa_contiguous_job *job);

/* These reorder the layout's dimensions. The compute dtype is float64 if OUT is float64, else
 * float32. They return false without writing anything if memory allocation fails. */
bool fa_run_elementwise(fa_elementwise_job *job);
bool fa_run_rows(fa_row_job *job);

/* Returns the index of the first parameter with an element outside its domain after rounding to the
 * compute dtype, or -1. Parameter k is in slot FA_PARAMETER + k. */
int fa_find_invalid_parameter(const fa_layout *layout, const fa_parameter *specs, int spec_count);

/* The instruction sets that this build and CPU support, best first. Returns NULL after the last. */
const char *fa_get_available_isa(int index);
void fa_select_isa(int index);
