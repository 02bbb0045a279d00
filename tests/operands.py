"""Generates valid operands for any function spec, with rows along the last axis."""

import numpy as np

import fastact
from tests.support import make_normal_array
from tools.ulp import get_default_parameters

ROW_LABELS, COLUMN_LABELS = list("fbadce"), list("zstywvux")
# The axis labels for each operand shape. None marks a length-1 axis that an ndarray needs for
# broadcasting and a labeled container does not.
AXIS_LABELS = {
    "broadcast": {"row": ROW_LABELS, "column": COLUMN_LABELS},
    "full": {"row": ROW_LABELS, "column": COLUMN_LABELS},
    "halved": {"row": ROW_LABELS, "column": COLUMN_LABELS[:4]},
    "doubled": {"row": ROW_LABELS, "column": COLUMN_LABELS * 2},
    "per_row": {"row": ROW_LABELS, "column": None},
    "reduced": {"row": ROW_LABELS},
    "weight": {"column": COLUMN_LABELS},
}


def get_axes(argument):
    return AXIS_LABELS["weight" if argument.role == "weight" else argument.shape]


def make_operands(spec):
    parameters = iter(
        get_default_parameters(spec.kernel) if spec.kernel in fastact.activations else []
    )
    for seed, argument in enumerate(spec.get_operands().values()):
        values = make_normal_array(
            [len(labels or "1") for labels in get_axes(argument).values()], seed=seed
        )
        if argument.role in ("mask", "where"):
            values = values > -2
        elif argument.name == "b" and spec.result_shape != "broadcast":
            values = np.abs(values)
        elif argument.role == "parameter":
            values = np.float32(next(parameters, 1)) * (1 + np.abs(values) / 9)
        yield argument, values
