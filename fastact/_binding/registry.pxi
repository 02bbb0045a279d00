# Reads src_c/activations.def and src_c/rows.def, and validates parameters against their domains.

from libc.math cimport INFINITY, isnan
from libc.string cimport strcmp

cimport fastact._binding.library as lib

import numpy as np

# In the order of fastact.h's enums.
cdef tuple ROLES = (
    "data", "extra_data", "weight", "parameter", "mask",
    "out", "sum_out", "axis", "axes", "keepdims", "number", "causal", "sign", "dtype",
)
cdef tuple SHAPE_KINDS = ("full", "per_row", "reduced", "halved", "doubled", "broadcast", "weight")
# By fa_domain. The last, FA_UPPER_BOUND, gets its text from format_domain.
cdef tuple DOMAINS = ("finite", "finite and nonzero", "finite and not negative", "a number")
# A value in each domain, which replaces the masked elements of a parameter.
cdef tuple DOMAIN_FILL_VALUES = (1.0, 1.0, 1.0, -INFINITY, INFINITY)
cdef str DTYPE_CHARACTERS = "fdef?bBhHiIqQ"  # by fa_type; bfloat16 is widened to float32


cdef inline str decode_string(const char *string):
    return <str>string if string else ""


def get_activation_registry():
    """A dict for each activation. A required parameter's default is None."""
    cdef const lib.fa_activation *definition
    definitions = []
    for index in range(lib.FA_ACTIVATION_COUNT):
        definition = &lib.fa_activations[index]
        if not definition.formula:
            continue
        parameters, domains, fill_values = {}, {}, {}
        for k in range(0 if definition.is_commutative else definition.parameter_count):
            name = decode_string(definition.parameters[k].name)
            default = definition.parameters[k].default_value
            parameters[name] = None if isnan(default) else default
            domains[name] = format_domain(definition, k)
            fill_values[name] = DOMAIN_FILL_VALUES[<int>definition.parameters[k].domain]
        definitions.append({
            "name": definition.name,
            "formula": definition.formula,
            "subgradient": decode_string(definition.subgradient),
            "value_ulp": definition.value_ulp,
            "value_tolerance": definition.value_tolerance,
            "grad_ulp": definition.grad_ulp,
            "grad_crosses_zero": definition.grad_crosses_zero,
            "linear_term": decode_string(definition.linear_term),
            "is_commutative": definition.is_commutative,
            "gated_unit": decode_string(definition.gated_unit),
            "variant_of": decode_string(definition.variant_of),
            "variant": decode_string(definition.variant),
            "parameters": parameters,
            "domains": domains,
            "fill_values": fill_values,
        })
    return definitions


cdef dict get_argument_fields(const lib.fa_argument *argument):
    cdef dict fields = {
        "name": argument.name,
        "role": ROLES[<int>argument.role],
        "shape": SHAPE_KINDS[<int>argument.shape],
        "keyword_only": argument.keyword_only,
        "fill_value": argument.fill_value,
        "is_excludable": argument.is_excludable,
    }
    if argument.role in (lib.FA_ROLE_AXIS, lib.FA_ROLE_AXES):
        fields["default"] = None if isnan(argument.default_value) else int(argument.default_value)
    elif argument.role in (lib.FA_ROLE_KEEPDIMS, lib.FA_ROLE_CAUSAL, lib.FA_ROLE_SIGN):
        fields["default"] = argument.default_value != 0
    elif argument.role == lib.FA_ROLE_NUMBER or argument.must_be_finite:
        fields["default"] = argument.default_value
    elif argument.role not in (lib.FA_ROLE_DATA, lib.FA_ROLE_WEIGHT):
        fields["default"] = None
    return fields


def get_row_registry():
    """Each function's name, docstring, kernel, arguments and the shape of its result."""
    cdef const lib.fa_row_function *definition
    cdef int i
    definitions = []
    for index in range(lib.FA_ROW_FUNCTION_COUNT):
        definition = &lib.fa_row_functions[index]
        arguments = [
            get_argument_fields(&definition.arguments[i])
            for i in range(lib.FA_MAX_ARGUMENTS) if definition.arguments[i].name
        ]
        definitions.append((
            definition.name, definition.doc, definition.kernel, arguments,
            SHAPE_KINDS[<int>definition.result_shape],
        ))
    return definitions


cdef str format_domain(const lib.fa_activation *definition, int k):
    cdef lib.fa_domain domain = definition.parameters[k].domain
    if domain == lib.FA_UPPER_BOUND:
        return f"at least {<str>definition.parameters[k - 1].name}"
    return DOMAINS[<int>domain]


cdef int find_activation(const char *name) except -1 nogil:
    cdef int index
    for index in range(lib.FA_ACTIVATION_COUNT):
        if lib.fa_activations[index].name[0] == name[0]:
            if not strcmp(lib.fa_activations[index].name, name):
                return index
    with gil:
        raise ValueError(f"this version of fastact has no activation {<str>name!r}")


cdef int find_row_function(const char *kernel) except -1 nogil:
    cdef int index
    for index in range(lib.FA_ROW_FUNCTION_COUNT):
        if not strcmp(lib.fa_row_functions[index].kernel, kernel):
            return index
    with gil:
        raise ValueError(f"this version of fastact has no function {<str>kernel!r}")


cdef inline int find_invalid_parameter(const lib.fa_elementwise_job *job) noexcept nogil:
    """Returns its index, or -1. The parameter slots of an internal kernel or a commutative
    function hold data, which has no domain."""
    cdef const lib.fa_activation *definition = &lib.fa_activations[job.activation]
    if not definition.parameter_count or not definition.formula or definition.is_commutative:
        return -1
    return lib.fa_find_invalid_parameter(
        &job.layout, definition.parameters, definition.parameter_count
    )


cdef str format_first_element(lib.fa_operand operand):
    cdef bytes element = operand.data[:lib.fa_item_size(operand.type)]
    if operand.is_byte_swapped:
        element = element[::-1]
    if operand.type == lib.FA_BF16:  # the high half of a little-endian float32
        element = bytes(2) + element
    return str(np.frombuffer(element, DTYPE_CHARACTERS[<int>operand.type])[0])


cdef int locate_invalid_element(
    lib.fa_layout *layout, const lib.fa_parameter *parameters, int parameter_count
) noexcept:
    """Bisects each dimension until the parameters' first elements are invalid. Returns the index of
    the parameter that is invalid there."""
    cdef:
        int d, slot
        Py_ssize_t extent, half
    for d in range(layout.ndim):
        while layout.dim[d].extent > 1:
            extent = layout.dim[d].extent
            layout.dim[d].extent = half = extent // 2
            if lib.fa_find_invalid_parameter(layout, parameters, parameter_count) < 0:
                layout.dim[d].extent = extent - half
                for slot in range(lib.FA_PARAMETER, lib.FA_PARAMETER + parameter_count):
                    layout.operand[slot].data += half * layout.dim[d].stride[slot]
    return lib.fa_find_invalid_parameter(layout, parameters, parameter_count)


cdef object make_parameter_error(const lib.fa_elementwise_job *job):
    cdef:
        const lib.fa_activation *definition = &lib.fa_activations[job.activation]
        lib.fa_layout layout = job.layout
        int k = locate_invalid_element(&layout, definition.parameters, definition.parameter_count)
    domain = format_domain(definition, k)
    if definition.parameters[k].domain == lib.FA_UPPER_BOUND:
        domain += f"={format_first_element(layout.operand[lib.FA_PARAMETER + k - 1])}"
    return make_domain_error(
        definition.parameters[k].name,
        domain,
        layout.operand[lib.FA_OUT].type == lib.FA_F64,
        format_first_element(layout.operand[lib.FA_PARAMETER + k]),
    )


cdef object make_domain_error(const char *name, str domain, bint is_float64, str value):
    compute_dtype = "float64" if is_float64 else "float32"
    return ValueError(f"{<str>name} must be {domain} (as {compute_dtype}), got {value}")


cdef inline int check_parameters(const lib.fa_elementwise_job *job) except -1 nogil:
    if find_invalid_parameter(job) < 0:
        return 0
    with gil:
        raise make_parameter_error(job)
