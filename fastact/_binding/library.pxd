# The C library in src_c/. Its headers document these names.

cdef extern from "fastact.h" nogil:
    ctypedef enum fa_type:
        FA_F32, FA_F64, FA_F16, FA_BF16, FA_BOOL, FA_I8, FA_U8, FA_I16, FA_U16
        FA_I32, FA_U32, FA_I64, FA_U64

    enum:
        FA_OUT, FA_OUT2, FA_X, FA_BIAS, FA_FACTOR, FA_FACTOR2, FA_WHERE, FA_PARAMETER, FA_SLOT_COUNT
        FA_DY, FA_OTHER_INPUT, FA_SINK, FA_WEIGHT, FA_NORM_BIAS, FA_ROW_INDEX
        FA_MAX_DIMS, FA_MAX_PARAMETERS, FA_MAX_ARGUMENTS, FA_MAX_OPTIONS
        FA_ACTIVATION_COUNT, FA_ROW_FUNCTION_COUNT

    ctypedef enum fa_domain:
        FA_FINITE, FA_NONZERO, FA_NONNEGATIVE, FA_NOT_NAN, FA_UPPER_BOUND

    ctypedef enum fa_role:
        FA_ROLE_DATA, FA_ROLE_EXTRA_DATA, FA_ROLE_WEIGHT, FA_ROLE_PARAMETER, FA_ROLE_MASK
        FA_ROLE_OUT, FA_ROLE_SUM_OUT
        FA_ROLE_AXIS, FA_ROLE_AXES, FA_ROLE_KEEPDIMS, FA_ROLE_NUMBER, FA_ROLE_CAUSAL, FA_ROLE_SIGN
        FA_ROLE_DTYPE

    ctypedef enum fa_shape:
        FA_SHAPE_FULL, FA_SHAPE_PER_ROW, FA_SHAPE_REDUCED, FA_SHAPE_HALVED, FA_SHAPE_DOUBLED
        FA_SHAPE_BROADCAST, FA_SHAPE_WEIGHT

    ctypedef struct fa_operand:
        char *data
        fa_type type
        bint is_byte_swapped

    ctypedef struct fa_dim:
        Py_ssize_t extent
        Py_ssize_t stride[FA_SLOT_COUNT]

    ctypedef struct fa_layout:
        fa_operand operand[FA_SLOT_COUNT]
        int ndim
        fa_dim dim[FA_MAX_DIMS]

    ctypedef struct fa_parameter:
        const char *name
        double default_value
        fa_domain domain

    ctypedef struct fa_activation:
        const char *name
        const char *formula
        const char *subgradient
        const char *gated_unit
        const char *variant_of
        const char *variant
        const char *linear_term
        bint is_commutative
        int value_ulp
        int grad_ulp
        double value_tolerance
        bint grad_crosses_zero
        int parameter_count
        fa_parameter parameters[FA_MAX_PARAMETERS]

    ctypedef struct fa_elementwise_job:
        int activation
        bint derivative
        bint is_sequential
        fa_layout layout

    ctypedef struct fa_contiguous_job:
        int activation
        bint derivative
        fa_type type
        Py_ssize_t count
        char *data[FA_SLOT_COUNT]
        double parameter[FA_MAX_PARAMETERS]

    ctypedef struct fa_argument:
        const char *name
        fa_role role
        int slot
        fa_shape shape
        double default_value
        bint must_be_finite
        double fill_value
        bint is_excludable
        bint keyword_only

    ctypedef struct fa_row_function:
        const char *kernel
        const char *name
        const char *doc
        fa_shape result_shape
        const fa_argument *arguments
        const char *first_kernel

    ctypedef struct fa_row_job:
        int function
        int axis_count
        int tiled_input_count
        double option[FA_MAX_OPTIONS]
        Py_ssize_t first_row_index
        fa_layout layout

    const fa_activation *fa_activations
    const fa_row_function *fa_row_functions

    Py_ssize_t fa_item_size(fa_type)
    Py_ssize_t fa_size(const fa_dim *, int)
    bint fa_run_elementwise(fa_elementwise_job *)
    bint fa_run_contiguous(const fa_contiguous_job *)
    bint fa_run_rows(fa_row_job *)
    int fa_find_invalid_parameter(const fa_layout *, const fa_parameter *, int)
    const char *fa_get_available_isa(int)
    void fa_select_isa(int)

cdef extern from "runtime/thread_pool.h" nogil:
    enum:
        FA_MAX_THREADS

    ctypedef void *fa_external_parallel_for
    ctypedef void *fa_external_get_thread_count

    ctypedef struct fa_external_pool:
        fa_external_parallel_for parallel_for
        fa_external_get_thread_count get_thread_count

    void fa_register_external_pool(fa_external_pool)
    bint fa_use_external_pool(bint)
    void fa_init_threads(int, int, int)
    void fa_set_thread_count(int)
    int fa_get_thread_count()

cdef extern from "scan/logaddexp.h" nogil:
    void fa_accumulate_logaddexp(const fa_layout *)

cdef extern from "runtime/team.h" nogil:
    bint fa_has_openmp()

cdef extern from "runtime/fpstate.h" nogil:
    ctypedef struct fa_fpstate:
        pass

    fa_fpstate fa_enter_default_fpstate()
    void fa_restore_fpstate(fa_fpstate)

cdef extern from "elementwise/lookup_count.h" nogil:
    size_t fa_lookup_count

cdef extern from "runtime/allocator.h":
    enum:
        FA_HUGE_PAGE_THRESHOLD

    void fa_set_alias_avoidance_hint(const void *)
    void fa_use_huge_pages(bint)
    void *fa_result_malloc(void *, size_t)
    void *fa_result_calloc(void *, size_t, size_t)
    void *fa_result_realloc(void *, void *, size_t)
    void fa_result_free(void *, void *, size_t)
