"""The name and the arguments of each spec's operator.

An operator takes its spec's arguments in their order, without the outputs and `dtype`. Its operands
are all tensors, and None selects an operand's default.

Exported graphs hold these operators, so their results' dtypes and strides must not change. A new
rule is applied by the caller, or selected by a trailing argument such as keep_memory_format.
"""

from fastact._specs import REQUIRED, SPECS, Argument, FunctionSpec

_CALLER_ROLES = ("out", "sum_out", "sign", "dtype")
OPERATOR_ARGUMENTS = {
    qualified_name: {a.name: a for a in spec.arguments if a.role not in _CALLER_ROLES}
    for qualified_name, spec in SPECS.items()
}
_OPTION_TYPES = {
    "axis": "int",
    "axes": "int[1]?",
    "keepdims": "bool",
    "causal": "bool",
    "number": "float",
    "variant": "str",
}


def get_operator_name(spec: FunctionSpec, with_sign: bool = False) -> str:
    """An operator has a fixed number of results, so return_sign needs a separate operator."""
    return spec.qualified_name.replace(".", "_") + ("_with_sign" if with_sign else "")


def _format_argument(argument: Argument) -> str:
    if argument.role in _OPTION_TYPES:
        return f"{_OPTION_TYPES[argument.role]} {argument.name}={argument.default!r}"
    if argument.default is REQUIRED:
        return f"Tensor {argument.name}"
    return f"Tensor? {argument.name}=None"


def format_schema(spec: FunctionSpec, with_sign: bool) -> str:
    arguments = ", ".join(map(_format_argument, OPERATOR_ARGUMENTS[spec.qualified_name].values()))
    results = "(Tensor, Tensor)" if spec.result_count == 2 or with_sign else "Tensor"
    name = get_operator_name(spec, with_sign)
    return f"{name}({arguments}, bool keep_memory_format=False) -> {results}"
