# Which kernel an elementwise spec runs, and the slot of each of its inputs.

cimport fastact._binding.library as lib


cdef struct ElementwiseOperandMap:
    int activation
    bint derivative
    bint returns_pair  # whether there are two results
    int data_count  # inputs that determine the result dtype; parameters follow
    int input_count  # without the bias, which would come last
    signed char slot[lib.FA_MAX_ARGUMENTS]


cdef ElementwiseOperandMap make_operand_map(
    const char *activation,
    bint derivative,
    list data_slots,
    int parameter_count=0,
    bint returns_pair=False,
) except *:
    cdef ElementwiseOperandMap operand_map
    operand_map.activation = find_activation(activation)
    operand_map.derivative, operand_map.returns_pair = derivative, returns_pair
    operand_map.data_count = len(data_slots)
    operand_map.input_count = len(data_slots) + parameter_count
    slots = data_slots + [lib.FA_PARAMETER + k for k in range(parameter_count)] + [lib.FA_BIAS]
    for i, slot in enumerate(slots):
        operand_map.slot[i] = slot
    return operand_map


cdef ElementwiseOperandMap make_operand_map_from_spec(spec) except *:
    """The data operands are x, a commutative function's second operand, and then the factors that
    multiply the result."""
    cdef const lib.fa_activation *definition = &lib.fa_activations[find_activation(spec.kernel)]
    slots = [lib.FA_X, lib.FA_PARAMETER] if definition.is_commutative else [lib.FA_X]
    slots += [lib.FA_FACTOR, lib.FA_FACTOR2]
    return make_operand_map(
        spec.kernel,
        spec.derivative,
        slots[:len(spec.get_arguments("data"))],
        0 if definition.is_commutative else definition.parameter_count,
        spec.result_count == 2,
    )
