"""Describes every public callable once, from the two registries in src_c/.

A spec is one callable: silu, silu.grad and softmax.backward are three. The binding, the containers,
the ufuncs, the stubs and the tests all read these descriptions.
"""

from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any, Literal, NamedTuple

from fastact import _core

# src_c/fastact.h explains these. "where" and "variant" are only for elementwise specs.
Role = Literal[
    "data", "extra_data", "weight", "parameter", "mask", "where",
    "out", "sum_out", "axis", "axes", "keepdims", "number", "causal", "sign", "dtype", "variant",
]  # fmt: skip
ShapeKind = Literal["full", "per_row", "reduced", "halved", "doubled", "broadcast", "weight"]
OPERAND_ROLES = ("data", "extra_data", "weight", "parameter", "mask", "where")
REQUIRED = Parameter.empty


class Argument(NamedTuple):
    name: str
    role: Role
    shape: ShapeKind = "broadcast"
    default: Any = REQUIRED
    keyword_only: bool = False
    fill_value: float = 0  # a valid value that replaces a masked or NA element
    is_excludable: bool = False  # fill_value excludes the element, so no result is masked


class FunctionSpec(NamedTuple):
    qualified_name: str  # relative to the fastact package
    doc: str
    kernel: str  # a kernel name from activations.def or rows.def
    arguments: tuple[Argument, ...]
    result_shape: ShapeKind = "broadcast"
    result_count: int = 1
    # The remaining fields are for elementwise specs.
    derivative: bool = False
    ufunc_keywords: bool = False
    ufunc_pattern: str | None = None  # formatted with the kernel, gives the name of the ufunc

    def get_arguments(self, *roles: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role in roles]

    def get_operands(self) -> dict[str, Argument]:
        """The arguments that may be arrays, except the outputs."""
        operands = {arg.name: arg for arg in self.arguments if arg.role in OPERAND_ROLES}
        return (
            operands | {"where": Argument("where", "where", default=True)}
            if self.ufunc_keywords
            else operands
        )

    def get_signature(self) -> Signature:
        parameters = [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY
                if argument.keyword_only
                else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default,
            )
            for argument in self.arguments
        ]
        var_keyword = [Parameter("ufunc_keywords", Parameter.VAR_KEYWORD)]
        return Signature(parameters + var_keyword * self.ufunc_keywords)

    def get_variants(self) -> dict[str, str]:
        """The kernel that each value of `approximate` selects."""
        return _VARIANTS.get(self.kernel, {})


ELEMENTWISE = {definition["name"]: definition for definition in _core.get_activation_registry()}
ACTIVATIONS = {
    name: definition for name, definition in ELEMENTWISE.items() if not definition["is_commutative"]
}
_VARIANTS: dict[str, dict[str, str]] = {}
for _definition in ACTIVATIONS.values():
    if _base := _definition["variant_of"]:
        _VARIANTS.setdefault(_base, {"none": _base})[_definition["variant"]] = _definition["name"]

_OUT = Argument("out", "out", default=None)
_BIAS = Argument("bias", "parameter", default=None, keyword_only=True)
_KEYWORD_NOTES = """
out: an array for the result, which may be one of the inputs.
where, dtype, casting, order, subok: as for a NumPy ufunc."""
_PAIR_NOTE = "\nout: a pair of arrays, which may be among the inputs."


def _make_arguments(definition: dict[str, Any], *data_names: str) -> tuple[Argument, ...]:
    arguments = [Argument(name, "data") for name in data_names]
    for name, default in definition["parameters"].items():
        default = REQUIRED if default is None else default
        arguments.append(
            Argument(name, "parameter", default=default, fill_value=definition["fill_values"][name])
        )
    if definition["name"] in _VARIANTS:
        arguments.append(Argument("approximate", "variant", default="none"))
    return (*arguments, _OUT)


def _format_parameter_notes(definition: dict[str, Any]) -> str:
    notes = [f"\n{name}: {domain}." for name, domain in definition["domains"].items()]
    if variants := _VARIANTS.get(definition["name"]):
        choices = ", ".join(f"{option!r} for {name}" for option, name in variants.items())
        notes.append(f"\napproximate: {choices}.")
    return "".join(notes)


def _generate_activation_specs(definition: dict[str, Any]) -> Iterator[FunctionSpec]:
    name, formula = definition["name"], definition["formula"]
    notes = (
        _format_parameter_notes(definition)
        + "\nbias: added to x first, in the same pass."
        + _KEYWORD_NOTES
    )
    subgradient = definition["subgradient"]
    subgradient_note = (
        f"\nAt a non-differentiable point, the derivative is {subgradient}.\n"
        if subgradient
        else ""
    )
    for suffix, data_names, summary in (
        ("", ["x"], f"{name}(x) = {formula}\n"),
        (".grad", ["x"], f"f'(x), where f(x) = {formula}\n{subgradient_note}"),
        (".backward", ["x", "dy"], f"dy · f'(x), where f(x) = {formula}\n{subgradient_note}"),
    ):
        yield FunctionSpec(
            name + suffix,
            summary + notes,
            name,
            (*_make_arguments(definition, *data_names), _BIAS),
            derivative=bool(suffix),
            ufunc_keywords=True,
            ufunc_pattern="{}" + suffix.replace(".", "_"),
        )


def _generate_gated_specs(definition: dict[str, Any]) -> Iterator[FunctionSpec]:
    unit, name = definition["gated_unit"], definition["name"]
    notes = _format_parameter_notes(definition)
    doc = f"{unit}(gate, up) = {name}(gate) · up\n{notes}"
    yield FunctionSpec(
        unit, doc, name, _make_arguments(definition, "gate", "up"), ufunc_pattern="_gated_{}"
    )
    doc = f"(dgate, dup) = (dy · up · {name}'(gate), dy · {name}(gate))\n{notes}{_PAIR_NOTE}"
    arguments = _make_arguments(definition, "gate", "up", "dy")
    yield FunctionSpec(f"{unit}.backward", doc, name, arguments, result_count=2, derivative=True)


def _generate_commutative_specs(definition: dict[str, Any]) -> Iterator[FunctionSpec]:
    name, formula = definition["name"], definition["formula"]
    doc = f"{name}(x1, x2) = {formula}\n{_KEYWORD_NOTES}"
    yield FunctionSpec(
        name,
        doc,
        name,
        _make_arguments(definition, "x1", "x2"),
        ufunc_keywords=True,
        ufunc_pattern="{}",
    )
    doc = f"(dx1, dx2): dy times each derivative of {formula}\n{_PAIR_NOTE}"
    arguments = _make_arguments(definition, "x1", "x2", "dy")
    yield FunctionSpec(f"{name}.backward", doc, name, arguments, result_count=2, derivative=True)


def _generate_specs() -> Iterator[FunctionSpec]:
    row_specs = {
        qualified_name: FunctionSpec(
            qualified_name,
            doc,
            kernel,
            tuple(Argument(**fields) for fields in arguments),
            result_shape,
        )
        for qualified_name, doc, kernel, arguments, result_shape in _core.get_row_registry()
    }
    for definition in ELEMENTWISE.values():
        yield from (
            _generate_commutative_specs(definition)
            if definition["is_commutative"]
            else _generate_activation_specs(definition)
        )
    for definition in ACTIVATIONS.values():
        if (
            definition["gated_unit"]
            and definition["gated_unit"] not in row_specs
            and not definition["variant_of"]
        ):
            yield from _generate_gated_specs(definition)
    yield from row_specs.values()


SPECS = {spec.qualified_name: spec for spec in _generate_specs()}
