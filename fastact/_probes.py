"""Detects probe calls, with which pandas and dask determine how to call a function.

Neither library has a public API for this. This is the only module that inspects the
stack, and the container tests fail if one of these names changes.
"""

import sys
from types import CodeType, FrameType


def _find_callee(*caller_names: str) -> CodeType | None:
    """The code that the innermost frame with one of these qualified names is calling."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back:
        if frame.f_back.f_code.co_qualname in caller_names:
            return frame.f_code
        frame = frame.f_back
    return None


def is_groupby_transform_probing() -> bool:
    """pandas tries a function on the first group as one DataFrame. If the result equals the
    column-wise result, it passes every other group that way too; an exception prevents that."""
    callee = _find_callee("DataFrameGroupBy._choose_path")
    # The column path is a lambda too, and only that one calls DataFrame.apply.
    return callee is not None and "apply" not in callee.co_names


def is_series_transform_probing() -> bool:
    """Series.transform, and apply with a list or dict, pass one Python number at a time, and the
    entire Series only after an exception."""
    callee = _find_callee("Apply.transform_str_or_callable", "SeriesApply.apply_compat")
    return callee is not None and callee.co_qualname == "Series.apply"


def is_dask_inferring_dtype() -> bool:
    """dask calls a ufunc once on zeros, which may be outside a parameter's domain."""
    return _find_callee("apply_infer_dtype") is not None
