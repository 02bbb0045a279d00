"""Differential tests: fastact.tanh against np.tanh, for each container and library option."""

import array
import collections
import warnings
from contextlib import nullcontext
from functools import partial
from operator import attrgetter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import fastact
from fastact._specs import SPECS
from tests.containers.test_every_container import CONTAINERS
from tests.operands import AXIS_LABELS, make_operands
from tests.support import assert_bitwise_equal, make_normal_array, run_python

X = make_normal_array((4, 6), np.float64, scale=1)
COLUMN = np.array([0.5, np.nan, -1.5, 0.0])
IS_MISSING = np.array([False, False, True, False])
UFUNC_NAMES = [name for name, spec in SPECS.items() if spec.ufunc_pattern]
AXIS_FUNCTION_NAMES = [name for name, spec in SPECS.items() if spec.get_arguments("axis", "axes")]


class ArraySubclass(np.ndarray):
    pass


class SeriesSubclass(pd.Series):
    _metadata = ["_name", "unit"]  # noqa: RUF012
    _constructor = property(lambda self: SeriesSubclass)


class FrameSubclass(pd.DataFrame):
    _constructor = property(lambda self: FrameSubclass)
    _constructor_sliced = property(lambda self: SeriesSubclass)


class Symbol:
    """A minimal expression: every attribute and comparison is another unhashable Symbol."""

    __hash__ = None

    def __init__(self, evaluate):
        self.evaluate = evaluate

    def __getattr__(self, name):
        return Symbol(lambda: getattr(self.evaluate(), name))

    def __eq__(self, other):
        return Symbol(lambda: self.evaluate() == other)

    def __bool__(self):
        raise TypeError("a Symbol has no truth value")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return Symbol(
            lambda: ufunc(*(v.evaluate() if type(v) is Symbol else v for v in inputs), **keywords)
        )


class ShiftTransform(xr.indexes.CoordinateTransform):
    def __init__(self, offset):
        super().__init__(["column"], {"column": X.shape[1]})
        self.offset = offset

    def forward(self, dim_positions):
        return {"column": dim_positions["column"] + self.offset}

    def equals(self, other, exclude=None):
        return self.offset == other.offset


class GridIndex(xr.Index):
    """One index for two dimensions, with metadata that its coordinates do not hold."""

    def __init__(self, origin):
        self.origin = origin

    @classmethod
    def from_variables(cls, variables, *, options):
        return cls(options["origin"])

    def equals(self, other, *, exclude=None):
        return self.origin == other.origin


def make_data_array(values=X, **coords):
    return xr.DataArray(values.copy(), coords, ("row", "column"), "h", {"units": "m"})


def make_point_indexed(offset=0):
    points = np.arange(6.0) + offset
    array = make_data_array(u=("column", points), v=("column", -points))
    return array.set_xindex(["u", "v"], xr.indexes.NDPointIndex)


def make_mesh_indexed(offset=0):
    array = make_data_array(u=(("row", "column"), X + offset), v=(("row", "column"), -X))
    return array.set_xindex(["u", "v"], xr.indexes.NDPointIndex)


def make_grid_indexed(offset=0):
    array = make_data_array(u=("row", np.arange(4)), v=("column", np.arange(6)))
    return array.set_xindex(["u", "v"], GridIndex, origin=offset)


def assign_index(index):
    return make_data_array().assign_coords(xr.Coordinates.from_xindex(index))


# Each takes an offset for its labels.
INDEXED_ARRAYS = {
    "NDPointIndex": make_point_indexed,
    "2-D NDPointIndex": make_mesh_indexed,
    "custom index": make_grid_indexed,
    "RangeIndex": lambda offset=0: assign_index(
        xr.indexes.RangeIndex.arange(offset, offset + 3, 0.5, dim="column")
    ),
    "CoordinateTransformIndex": lambda offset=0: assign_index(
        xr.indexes.CoordinateTransformIndex(ShiftTransform(offset))
    ),
    "non-dimension index": lambda offset=0: make_data_array(
        u=("column", np.arange(6) + offset)
    ).set_xindex("u"),
}


def make_annotated_array():
    return make_data_array(
        row=("row", list("abcd"), {"a": 1}),
        depth=("column", X[0], {"b": 2}),
        time=((), 3, {"c": 3}),
    )


def add_metadata(container):
    container = container.set_flags(allows_duplicate_labels=False).rename_axis("key")
    container.attrs = {"source": ["sensor"]}
    return container


def make_nullable(dtype=np.float64):
    """Holds both NaN and NA."""
    return pd.arrays.FloatingArray(COLUMN.astype(dtype), IS_MISSING.copy())


def make_arrow_series():
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(COLUMN, mask=IS_MISSING)), name="a")


def make_series_subclass():
    series = SeriesSubclass(COLUMN, name="a")
    series.unit = "m"
    return series


PANDAS_FRAME = pd.DataFrame({"a": COLUMN, "b": np.float32(X[:, 0]), "c": make_nullable()})
POLARS_FRAME = pl.DataFrame(
    {"a": [0.5, np.nan, None, 0.0], "b": np.float32(X[:, 0]), "g": [0, 1, 1, 0]}
)
NUMPY_VARIANTS = {
    "float": lambda: 0.5,
    "int": lambda: 2,
    "float32 scalar": lambda: np.float32(0.5),
    "0-d": lambda: np.array(0.5),
    "list": X.tolist,
    "range": lambda: range(3),
    "deque": lambda: collections.deque(COLUMN),
    "buffer": lambda: array.array("f", COLUMN),
    "float16": lambda: np.float16(X),
    "Fortran order": lambda: np.asfortranarray(X),
    "permuted": lambda: X.reshape(2, 3, 4).transpose(1, 2, 0),
    "reversed": lambda: X[::-1, ::2],
    "broadcast": lambda: np.broadcast_to(X[0], X.shape),
    "byte-swapped": lambda: X.astype(X.dtype.newbyteorder()),
    "empty": lambda: X[:0],
    "strings": lambda: np.array(["a"]),
    "datetime": lambda: np.array([1], "M8[s]"),
    "subclass": lambda: X.view(ArraySubclass),
    "0-d subclass": lambda: np.array(0.5).view(ArraySubclass),
    "matrix": lambda: X.view(np.matrix),
    "masked": lambda: np.ma.MaskedArray(X, X > 1, fill_value=7),
    "hard mask": lambda: np.ma.MaskedArray(X, X > 1, hard_mask=True),
    "masked, Fortran order": lambda: np.ma.MaskedArray(X, X > 1).T,
    "no mask": lambda: np.ma.MaskedArray(X),
    "rank 0, no mask": lambda: np.ma.MaskedArray(0.5),
    "masked constant": lambda: np.ma.masked,
    "Arrow array": lambda: pa.array(COLUMN, mask=IS_MISSING),
    "Arrow chunked array": lambda: pa.chunked_array([COLUMN, COLUMN]),
    "foreign expression": lambda: Symbol(lambda: X),
}
PANDAS_VARIANTS = {
    "Series": lambda: add_metadata(pd.Series(COLUMN, list("wxyz"), name="a")),
    "float16 Series": lambda: pd.Series(np.float16(COLUMN)),
    "int64 Series": lambda: pd.Series([1, 2]),
    "empty Series": lambda: pd.Series([], dtype=float),
    "Series subclass": make_series_subclass,
    "MultiIndex Series": lambda: pd.DataFrame(X).stack(),
    "time series": lambda: pd.Series(COLUMN, pd.date_range("2020", periods=4)),
    "Float64 Series": lambda: add_metadata(pd.Series(make_nullable(), name="a")),
    "Float32 Series": lambda: pd.Series(make_nullable(np.float32)),
    "Int64 Series": lambda: pd.Series([1, None], dtype="Int64"),
    "sparse Series": lambda: add_metadata(pd.Series(pd.arrays.SparseArray(COLUMN), name="a")),
    "float32 sparse Series": lambda: pd.Series(pd.arrays.SparseArray(np.float32(COLUMN))),
    "Arrow timestamps": lambda: pd.Series([1], dtype="timestamp[s][pyarrow]"),
    "sparse array": lambda: pd.arrays.SparseArray([1, 2, 1], fill_value=1),
    "sparse DataFrame": lambda: PANDAS_FRAME.astype({"a": pd.SparseDtype(float, 0.5)}),
    "categorical Series": lambda: pd.Series([1.0, 2.0], dtype="category"),
    "categorical DataFrame": lambda: pd.DataFrame({"a": [1.0], "b": [2.0]}, dtype="category"),
    "string Series": lambda: pd.Series(["1"]),
    "object Series": lambda: pd.Series([1.0], dtype=object),
    "datetime Series": lambda: pd.Series(pd.date_range("2020", periods=2)),
    "DataFrame": lambda: add_metadata(pd.DataFrame(X, columns=pd.Index(list("abcdef"), name="k"))),
    "DataFrame subclass": lambda: FrameSubclass(X),
    "one column": lambda: PANDAS_FRAME[["a"]],
    "one nullable column": lambda: PANDAS_FRAME[["c"]],
    "no columns": lambda: PANDAS_FRAME[[]],
    "no rows": lambda: PANDAS_FRAME[:0],
    "mixed DataFrame": lambda: add_metadata(PANDAS_FRAME),
    "duplicate columns": lambda: PANDAS_FRAME.set_axis(list("aab"), axis=1),
    "Index": lambda: pd.Index(COLUMN, name="a"),
    "pandas RangeIndex": lambda: pd.RangeIndex(3, name="a"),
    "nullable Index": lambda: pd.Index(make_nullable()),
    "FloatingArray": make_nullable,
    "NumpyExtensionArray": lambda: pd.Series(COLUMN).array,
    "NA": lambda: pd.NA,
    "pd.col": lambda: pd.col("a"),
    "nullable pd.col": lambda: pd.col("c"),
    "compound pd.col": lambda: pd.col("a") * pd.col("b").mean(),
    "scalar pd.col": lambda: pd.col("a").sum(),
    "dask Series": lambda: dd.from_pandas(PANDAS_FRAME, 2)["a"],
}
POLARS_VARIANTS = {
    "polars Series": lambda: POLARS_FRAME["a"],
    "Float32 polars Series": lambda: POLARS_FRAME["b"],
    "Int64 polars Series": lambda: pl.Series("a", [1, None]),
    "Int128 polars Series": lambda: pl.Series([1], dtype=pl.Int128),
    "chunked polars Series": lambda: pl.concat([POLARS_FRAME["a"]] * 2, rechunk=False),
    "empty polars Series": lambda: POLARS_FRAME["a"][:0],
    "pl.col": lambda: pl.col("a"),
    "pl.all": pl.all,
    "selector": pl.selectors.float,
    "window": lambda: pl.col("b").sum().over("g"),
    "when": lambda: pl.when(pl.col("g") == 0).then("a"),
    "literal": lambda: pl.lit(0.5),
}
XARRAY_VARIANTS = INDEXED_ARRAYS | {
    "DataArray": make_annotated_array,
    "transposed DataArray": lambda: make_annotated_array().T,
    "0-d DataArray": lambda: make_annotated_array()[0, 0],
    "stacked DataArray": lambda: make_annotated_array().stack(point=["row", "column"]),
    "chunked DataArray": lambda: make_annotated_array().chunk(3),
    "coordinate": lambda: make_annotated_array().depth,
    "Variable": lambda: make_annotated_array().variable,
    "IndexVariable": lambda: xr.IndexVariable("row", COLUMN, {"a": 1}),
    "Dataset": lambda: make_annotated_array().to_dataset(promote_attrs=True),
}
DASK_VARIANTS = {
    "dask": lambda: da.from_array(X, (3, 4)),
    "float32 dask": lambda: da.from_array(np.float32(X), 2),
    "0-d dask": lambda: da.from_array(X, 2).sum(),
    "empty dask": lambda: da.from_array(X[:0], 2),
    "masked dask": lambda: da.from_array(np.ma.MaskedArray(X, X > 1), 2, asarray=False),
}
VARIANTS = NUMPY_VARIANTS | PANDAS_VARIANTS | POLARS_VARIANTS | XARRAY_VARIANTS | DASK_VARIANTS
VARIANTS["unknown chunk sizes"] = lambda: (x := da.from_array(X, 2))[x[:, 0] > 0]

OPTIONS = {
    "default": (nullcontext, VARIANTS),
    **{
        name: (partial(pd.option_context, name, True), PANDAS_VARIANTS)
        for name in ("future.distinguish_nan_and_na", "future.python_scalars")
    },
    **{
        f"{name}={value}": (partial(xr.set_options, **{name: value}), XARRAY_VARIANTS)
        for name, value in [("keep_attrs", False), ("keep_attrs", True)]
    },
    "streaming": (partial(pl.Config, engine_affinity="streaming"), POLARS_VARIANTS),
    "array.chunk-size": (partial(dask.config.set, {"array.chunk-size": "16B"}), DASK_VARIANTS),
}


def describe_object(value):
    """The type, dtype, layout, labels and values, as nested containers that `==` can compare."""
    match value:
        case Symbol():
            details = describe_object(value.evaluate())
        case pd.api.typing.Expression():
            details = describe_object(PANDAS_FRAME.assign(result=value))
        case pl.Expr():
            details = describe_object(POLARS_FRAME.lazy().select(value).collect())
        case da.Array():
            details = (
                repr(value.chunks),
                describe_object(value._meta),
                describe_object(value.compute()),
            )
        case dd.Series():
            details = describe_object(value.compute())
        case pl.DataFrame():
            details = [describe_object(column) for column in value]
        case pl.Series():
            details = value.name, value.dtype, value.is_null().to_list(), describe_values(value)
        case pd.DataFrame():
            details = (
                describe_labels(value),
                [describe_object(column) for _, column in value.items()],
            )
        case pd.Series():
            details = describe_labels(value), value.name, describe_object(value.array)
        case pd.Index():
            details = value.name, describe_object(value.array)
        case pd.api.extensions.ExtensionArray():
            values = value.to_numpy(value.dtype.type, na_value=np.nan)
            fill_value = describe_values(getattr(value, "fill_value", 0))
            details = value.dtype.type, value.isna().tolist(), fill_value, describe_values(values)
        case xr.Dataset():
            details = value.attrs, {name: describe_object(array) for name, array in value.items()}
        case xr.DataArray():
            indexes = {name: type(index) for name, index in value.xindexes.items()}
            coords = {k: (v.dims, v.attrs, v.values.tolist()) for k, v in value.coords.items()}
            details = value.name, indexes, coords, describe_object(value.variable)
        case xr.Variable():
            details = value.dims, value.attrs, value.encoding, describe_object(value.data)
        case np.ma.MaskedArray() if value is not np.ma.masked:
            mask = np.ma.getmaskarray(value).tolist()
            details = mask, value.fill_value, value.hardmask, describe_object(value.filled(0))
        case np.ndarray() | np.generic() | float():
            strides = np.asarray(value).strides if np.size(value) else None
            details = np.result_type(value), np.shape(value), strides, describe_values(value)
        case _:
            details = repr(value)
    return type(value), details


def describe_labels(value):
    axes = [(type(a), a.names, a.dtype, getattr(a, "freq", None), a.tolist()) for a in value.axes]
    return axes, value.attrs, value.flags.allows_duplicate_labels, vars(value).get("unit")


class ApproximateValues(list):
    """Equal within the error bounds of both libraries."""

    def __eq__(self, other):
        return len(self) == len(other) and np.allclose(self, other, self.tolerance, 0, True)


def describe_values(value):
    array = np.asarray(value)
    values = ApproximateValues(array.ravel().tolist())
    values.tolerance = 6 * np.finfo(array.dtype if array.dtype.kind == "f" else float).eps
    return values


def describe_outcome(function, *arguments, **keywords):
    """An exception is described by its type."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)  # np.matrix
        try:
            result = function(*arguments, **keywords)
        except TypeError:  # of which NumPy has private subclasses
            return TypeError
        except (ValueError, NotImplementedError) as error:
            return type(error)
        return describe_object(result)


@pytest.mark.parametrize(
    ("option", "variant"),
    [(name, variant) for name, (_, variants) in OPTIONS.items() for variant in variants],
)
def test_tanh_matches_numpy(option, variant):
    with OPTIONS[option][0]():
        x = VARIANTS[variant]()
        assert describe_outcome(fastact.tanh, x) == describe_outcome(np.tanh, x)


# The differences that docs/containers.md promises: an input, and the expected result for it.
DOCUMENTED_DIFFERENCES = {
    "int8 gives float64": (lambda: np.int8([1, 2]), lambda x: np.tanh(x.astype(float))),
    "bool gives float64": (lambda: np.array([True]), lambda x: np.tanh(x.astype(float))),
    "Int8 gives Float64": (
        lambda: pd.Series([1, None], dtype="Int8"),
        lambda x: np.tanh(x.astype("Float64")),
    ),
    "boolean gives Float64": (
        lambda: pd.Series([True, None], dtype="boolean"),
        lambda x: np.tanh(x.astype("Float64")),
    ),
    "Arrow gives Float64": (
        make_arrow_series,
        lambda x: np.tanh(pd.Series(make_nullable(), name="a")),
    ),
    "polars Int8 gives Float64": (
        lambda: pl.Series([1, None], dtype=pl.Int8),
        lambda x: np.tanh(x.cast(pl.Float64)),
    ),
    "an Int16 expression gives Float64": (
        lambda: pl.col("g").cast(pl.Int16),
        lambda x: np.tanh(x.cast(pl.Float64)),
    ),
    "polars DataFrame gives DataFrame": (
        lambda: POLARS_FRAME,
        lambda x: x.select(np.tanh(pl.all())),
    ),
}


@pytest.mark.parametrize("distinguish", [False, True])
@pytest.mark.parametrize("case", DOCUMENTED_DIFFERENCES)
def test_documented_difference(case, distinguish):
    make_input, compute_expected = DOCUMENTED_DIFFERENCES[case]
    with pd.option_context("future.distinguish_nan_and_na", distinguish):
        x = make_input()
        assert describe_object(fastact.tanh(x)) == describe_object(compute_expected(x))
        assert describe_object(fastact.tanh(x)) != describe_outcome(np.tanh, x)


@pytest.mark.parametrize("container", [np.asarray, pd.Series, xr.DataArray, da.asarray])
def test_complex_input_raises_type_error_unlike_numpy(container):
    x = container(np.array([1j]))
    assert np.tanh(x).dtype == complex
    with pytest.raises(TypeError, match="complex"):
        fastact.tanh(x)


@pytest.mark.parametrize("variant", ["Series", "Index", "DataArray", "dask", "masked", "subclass"])
def test_dtype_keyword_matches_numpy(variant):
    x = VARIANTS[variant]()
    expected = np.tanh(x, dtype=np.float32)
    assert describe_object(fastact.tanh(x, dtype=np.float32)) == describe_object(expected)


def test_nan_is_distinct_from_na_in_rows_and_outputs():
    with pd.option_context("future.distinguish_nan_and_na", True):
        x, out = pd.Series(make_nullable()), pd.Series(np.zeros(4), dtype="Float64")
        frame_out, float64_out = x.to_frame(), pd.Series(np.zeros(4))
        for result in (
            fastact.softmax(x),
            fastact.layer_norm(x.to_frame(), axis=0)[0],
            fastact.swiglu(x, x),
            fastact.tanh(x, out=out),
            fastact.tanh(x.to_frame(), out=frame_out)[0],
        ):
            assert result.isna().tolist() == IS_MISSING.tolist()
            assert np.isnan(result[1])
        assert_bitwise_equal(fastact.relu(x, out=float64_out), [0.5, np.nan, np.nan, 0.0])
        assert not fastact.tanh(COLUMN, out=out).isna().any()


@pytest.mark.parametrize("python_scalars", [False, True])
def test_pandas_reduction_has_the_type_and_attrs_of_sum(python_scalars):
    x = add_metadata(FrameSubclass(X))
    with pd.option_context("future.python_scalars", python_scalars):
        assert type(fastact.logsumexp(x[0])) is type(x[0].sum())
        assert type(fastact.logsumexp(x)) is type(x.sum(axis=None))
        expected = np.log(np.exp(x).sum(axis=1))
        assert describe_object(fastact.logsumexp(x, 1)) == describe_object(expected)


def get_operands(qualified_name):
    return {
        a.name: values for a, values in make_operands(SPECS[qualified_name]) if a.name != "where"
    }


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("qualified_name", UFUNC_NAMES)
def test_each_operand_may_be_an_expression(qualified_name, library):
    function = attrgetter(qualified_name)(fastact)
    columns = {name: values[0] for name, values in get_operands(qualified_name).items()}
    frame = library.DataFrame(columns)
    evaluate = frame.assign if library is pd else frame.with_columns
    scalars = {name: float(values[0]) for name, values in columns.items()}
    x_name = next(iter(columns))
    for names in ([x_name], list(columns), *([x_name, name] for name in columns if name != x_name)):
        expression = function(**scalars | {name: library.col(name) for name in names})
        expected = function(**scalars | {name: columns[name] for name in names})
        assert_bitwise_equal(evaluate(result=expression)["result"], expected)


def test_expression_keeps_options_and_missing_values():
    frame = pl.DataFrame({"x": [1.0, 2.0, 3.0], "beta": [2.0, None, 3.0]})
    for expression, expected in [
        (fastact.softplus(pl.col("x"), pl.col("beta")), fastact.softplus(*frame)),
        (fastact.gelu(pl.col("x"), "tanh", bias=1), fastact.gelu(frame["x"] + 1, "tanh")),
        (fastact.hardtanh(pl.col("x"), 2.0, pl.col("beta")), pl.Series("x", [2.0, None, 3.0])),
    ]:
        assert frame.lazy().select(expression).collect().to_series().equals(expected)
    result = PANDAS_FRAME.assign(result=fastact.tanh(pd.col("a"), dtype=np.float32))["result"]
    assert_bitwise_equal(result, fastact.tanh(np.float32(COLUMN)))


def test_multi_column_and_scalar_polars_expressions_are_accepted():
    frame = pl.DataFrame({"a": [1.0, -2.0], "b": [3.0, -4.0]})
    assert frame.select(fastact.leaky_relu(pl.all(), 0.5)).rows() == [(1, 3), (-1, -2)]
    for bias in (pl.lit(2.0), pl.col("a").max() + 1):
        assert frame.select(fastact.relu(pl.col("b"), bias=bias)).rows() == [(5,), (0,)]
    grouped = frame.select(fastact.prelu(pl.col("b"), pl.col("a").mean()).over("a"))
    assert grouped.rows() == [(3,), (8,)]
    with pytest.raises(TypeError, match="'x' must select exactly one column"):
        fastact.relu(pl.all(), bias=pl.col("a"))


@pytest.mark.parametrize(
    "qualified_name", ["softplus", "gelu.grad", "elu.backward", "swiglu", "logaddexp"]
)
def test_foreign_expression_receives_a_ufunc(qualified_name):
    function, operands = attrgetter(qualified_name)(fastact), get_operands(qualified_name)
    symbols = {name: Symbol(values.copy) for name, values in operands.items()}
    assert_bitwise_equal(function(**symbols).evaluate(), function(**operands))


@pytest.mark.parametrize("column", [pd.col("a"), pl.col("a")], ids=["pandas", "polars"])
def test_invalid_call_with_an_expression_raises_eagerly(column):
    for qualified_name in SPECS.keys() - UFUNC_NAMES:
        with pytest.raises(TypeError, match=f"{qualified_name}: argument '.*' is an expression"):
            attrgetter(qualified_name)(fastact)(
                **dict.fromkeys(get_operands(qualified_name), column)
            )
    with pytest.raises(ValueError, match="beta"):
        fastact.softplus(column, 0)
    with pytest.raises(TypeError, match="no output argument"):
        fastact.tanh(column, out=np.zeros(4))
    with pytest.raises(TypeError, match="pandas and polars"):
        fastact.swiglu(column, pl.col("a"), pd.col("a"))


def call_in_c_order(function, *operands):
    """fastact documents the memory order of x, whereas NumPy considers every operand's."""
    result = function(*operands)
    return result.copy(data=np.ascontiguousarray(result))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keep_attrs": False},
        {"arithmetic_broadcast": False},
        *({"arithmetic_compat": compat} for compat in ("override", "identical")),
        *({"arithmetic_join": join} for join in ("outer", "left", "right", "exact")),
    ],
    ids=str,
)
def test_two_xarray_operands_match_numpy(options):
    x = make_annotated_array()
    pairs = [
        (x, x.T.rename("other")),
        (x, x[0]),
        (x[0], x),
        (x, x[::-1]),
        (x[:3], x[1:]),
        (x, x.assign_coords(time=4)),
        (x.variable, x),
        (x.variable, x.variable[0]),
        *(
            (make_array(), make_array(offset))
            for make_array in INDEXED_ARRAYS.values()
            for offset in (0, 1)
        ),
    ]
    with xr.set_options(**options), np.errstate(invalid="ignore"):
        for x1, x2 in pairs:
            x1, x2 = x1 + 3, x2 + 3  # away from the zero of logaddexp, for a relative tolerance
            actual = describe_outcome(call_in_c_order, fastact.logaddexp, x1, x2)
            assert actual == describe_outcome(call_in_c_order, np.logaddexp, x1, x2)
    assert describe_object(x) == describe_object(make_annotated_array())


@pytest.mark.parametrize("keep_attrs", [False, True])
@pytest.mark.parametrize("variant", ["DataArray", "Variable"])
def test_keep_attrs_applies_to_row_functions(variant, keep_attrs):
    x = VARIANTS[variant]()
    with xr.set_options(keep_attrs=keep_attrs):
        for function in (fastact.softmax, fastact.rms_norm, fastact.glu, fastact.logsumexp):
            assert function(x, axis="column").attrs == np.tanh(x).attrs
    assert describe_object(x) == describe_object(VARIANTS[variant]())


@pytest.mark.parametrize("variant", INDEXED_ARRAYS)
def test_row_functions_keep_any_xarray_index(variant):
    make_array = INDEXED_ARRAYS[variant]
    x, out = make_array(), make_array()
    for axis, dim in enumerate(x.dims):
        expected = x.copy(data=fastact.softmax.backward(X, X, axis))
        actual = fastact.softmax.backward(x, make_array(), dim)
        assert describe_object(actual) == describe_object(expected)
        assert fastact.softmax(x, dim, out=out) is out
        assert_bitwise_equal(out, fastact.softmax(X, axis))
        reduced = fastact.logsumexp(x, dim)
        expected = x.sum(dim).copy(data=fastact.logsumexp(X, axis))
        assert describe_object(reduced) == describe_object(expected)
        halved = x.isel({dim: np.arange(x.sizes[dim] // 2)}).copy(data=fastact.glu(X, axis))
        xr.testing.assert_identical(fastact.glu(x, dim), halved)
        for function in (fastact.logsumexp, fastact.glu, fastact.crelu):
            expected = function.backward(X, function(X, axis), axis)
            assert_bitwise_equal(function.backward(x, function(x, dim), dim), expected)
    assert fastact.logsumexp(x).item() == fastact.logsumexp(X)


@pytest.mark.parametrize("variant", INDEXED_ARRAYS)
def test_unequal_xarray_index_raises_value_error_without_writing_out(variant):
    x, other = INDEXED_ARRAYS[variant](), INDEXED_ARRAYS[variant](1)
    with pytest.raises(ValueError, match="labels of dy"):
        fastact.softmax.backward(x, other)
    for function in (fastact.tanh, fastact.softmax):
        with pytest.raises(ValueError, match="labels of out"):
            function(x, out=other)
    assert_bitwise_equal(other, X)


def check_dask_with_query_planning():
    assert da.array_expr_enabled()
    for make_array in DASK_VARIANTS.values():
        assert describe_object(fastact.tanh(make_array())) == describe_object(np.tanh(make_array()))
    for qualified_name in (
        name for name, spec in SPECS.items() if spec.result_shape != "broadcast" or "swi" in name
    ):
        function, operands = attrgetter(qualified_name)(fastact), get_operands(qualified_name)
        options = {argument.name: -1 for argument in SPECS[qualified_name].get_arguments("axes")}
        expected = function(**operands, **options)
        for names in (list(operands)[:1], list(operands)[1:] or list(operands), operands):
            lazy = {name: da.from_array(operands[name], 3) for name in names}
            result = function(**operands | lazy, **options)
            parts = result if isinstance(result, tuple) else [result]
            assert all(isinstance(part, da.Array) for part in parts), qualified_name
            actual = np.reshape([part.compute() for part in parts], np.shape(expected))
            np.testing.assert_allclose(actual, expected, 1e-5, err_msg=qualified_name)
    x, out = da.from_array(X, 3), np.zeros(X.shape)
    for keywords in ({}, {"axis": 0, "b": np.ones((2, 1, 1))}, {"axis": 1, "return_sign": True}):
        actual = dask.compute(fastact.logsumexp(x, **keywords))[0]
        np.testing.assert_allclose(actual, fastact.logsumexp(X, **keywords))
    assert_bitwise_equal(fastact.rms_norm(x, dtype="f4").compute(), fastact.rms_norm(np.float32(X)))
    weight = da.from_array(X[0], 3)
    actual = fastact.layer_norm(x, weight, dtype="f4").compute()
    assert_bitwise_equal(actual, fastact.layer_norm(np.float32(X), X[0]))
    assert_bitwise_equal(fastact.softmax(x, causal=True).compute(), fastact.softmax(X, causal=True))
    assert_bitwise_equal(fastact.swiglu(pd.DataFrame(X), x), fastact.swiglu(X, X))
    assert_bitwise_equal(
        fastact.softmax(xr.DataArray(x), "dim_0").data.compute(), fastact.softmax(X, 0)
    )
    fastact.rms_norm(x, residual=x, sum_out=out)
    assert_bitwise_equal(out, X + X)
    assert describe_outcome(fastact.tanh, x, out=x) == describe_outcome(np.tanh, x, out=x)
    with pytest.raises(NotImplementedError, match=r"array\.query-planning"):
        fastact.swiglu.backward(x, x, x, out=(out, x))
    assert_bitwise_equal(out, X + X)


def test_dask_with_query_planning():
    """dask reads the option once, at import."""
    code = f"import {__name__} as module; module.check_dask_with_query_planning()"
    run_python(code, DASK_ARRAY__QUERY_PLANNING="True")


@pytest.mark.parametrize(
    "make_frame",
    [pd.DataFrame, partial(pd.DataFrame, dtype="Float32"), pl.DataFrame],
    ids=["pandas", "nullable", "polars"],
)
@pytest.mark.parametrize("qualified_name", AXIS_FUNCTION_NAMES)
def test_default_axis_of_one_column_raises_value_error(qualified_name, make_frame):
    function, column = attrgetter(qualified_name)(fastact), make_normal_array((4, 1))
    operand_names = [
        a.name
        for a in SPECS[qualified_name].get_arguments("data", "weight")[1:]
        if a.default is not None
    ]
    operands = dict.fromkeys(operand_names, 1.0)
    if qualified_name in ("glu.backward", "crelu.backward"):
        operands["dy"] = attrgetter(qualified_name.removesuffix(".backward"))(fastact)(column, 0)
    elif "dy" in operands:
        operands["dy"] = (
            np.ones(1, np.float32) if qualified_name == "logsumexp.backward" else column
        )
    x = make_frame(column)
    for keywords in [{"axis": -1}] + [{}] * (not qualified_name.startswith("logsumexp")):
        with pytest.raises(ValueError, match=r"axis=0.*axis=1"):
            function(x, **operands, **keywords)
    actual = np.asarray(function(x, **operands, axis=0), np.float32)
    assert_bitwise_equal(actual, function(column, **operands, axis=0))


def test_explicit_axis_1_of_one_column_is_accepted():
    assert fastact.softmax(pd.DataFrame({"x": [1.0, 2.0]}), 1)["x"].tolist() == [1, 1]


def test_groupby_transform_of_one_column_normalizes_each_group():
    frame = pd.DataFrame({"g": [0, 1, 1], "x": [1.0, 1, 2]})
    result = frame.groupby("g").transform(fastact.softmax)
    assert result["x"].tolist() == pytest.approx([1, 0.26894142, 0.73105858])


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
@pytest.mark.parametrize(
    "first_group",
    [[[1.0]], [[0.0, 0.0]], [[1.0, np.nan]], [[np.nan, np.nan]], [[1.0, 2.0], [2.0, 1.0]]],
    ids=str,
)
@pytest.mark.parametrize(
    "function",
    [
        fastact.softmax,
        fastact.log_softmax,
        fastact.sparsemax,
        fastact.layer_norm,
        fastact.rms_norm,
        lambda x: fastact.softmax.backward(x / 2, x),
        lambda x: x - fastact.logsumexp(x),
        lambda x: fastact.softmax(pd.DataFrame({"a": x, "b": 0.0}))["a"],
    ],
)
def test_groupby_transform_is_columnwise_for_any_first_group(function, first_group, dtype):
    """On these first groups, pandas' probe cannot tell rows from columns."""
    rows = [*first_group, *X[:3, : len(first_group[0])]]
    frame = pd.DataFrame(rows, dtype=dtype)
    groups = frame.groupby(np.arange(len(rows)) >= len(first_group))
    expected = pd.concat(group.apply(function) for _, group in groups)
    pd.testing.assert_frame_equal(groups.transform(function), expected)


@pytest.mark.parametrize("column_count", [1, 2])
def test_pandas_apply_agg_transform_and_rolling_are_columnwise(column_count):
    values = X[:, :column_count]
    frame = pd.DataFrame(values)
    for method in (frame.apply, frame.agg, frame.transform):
        assert_bitwise_equal(method(fastact.softmax), fastact.softmax(values, 0))
    sums = [values[0], fastact.logsumexp(values[1:], 0)]
    assert_bitwise_equal(frame.groupby(np.arange(4) > 0).agg(fastact.logsumexp), sums)
    windows = frame.rolling(3).apply(fastact.logsumexp)
    assert_bitwise_equal(windows.iloc[-1], sums[1])


# For np.ma.masked, NumPy 2.5 returns the constant and NumPy 2.6 a 0-d masked array.
@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"masked constant"}))
def test_out_ellipsis_matches_numpy(variant):
    x = VARIANTS[variant]()
    assert describe_outcome(fastact.tanh, x, out=...) == describe_outcome(np.tanh, x, out=...)


@pytest.mark.parametrize("container", sorted(CONTAINERS.keys() - {"tensor"}))
@pytest.mark.parametrize(
    "qualified_name",
    [name for name, spec in SPECS.items() if spec.result_shape != "broadcast"],
)
def test_row_function_dtype_applies_to_containers(qualified_name, container):
    function, operands = attrgetter(qualified_name)(fastact), get_operands(qualified_name)
    options = {argument.name: -1 for argument in SPECS[qualified_name].get_arguments("axes")} | {
        "dtype": float
    }
    expected = function(**operands, **options)
    x = CONTAINERS[container](operands.pop("x"), AXIS_LABELS["full"], False)
    result = function(x, **operands, **options)
    if "dask" in container:
        assert result.dtype == np.float64  # the metadata, before any chunk is computed
    # Any float32 intermediate would exceed this tolerance.
    np.testing.assert_allclose(np.asarray(result, float), expected, 1e-13)


def test_lazy_weight_grad_casts_inputs_to_dtype_but_not_partial_sums():
    x, dy = np.array([-300.01, -300.01]), np.array([300.01, -299.01])
    result = fastact.prelu.weight_grad(da.from_array(x, 1), dy, 0.25, dtype=np.float16)
    assert result.dtype == np.float16
    assert_bitwise_equal(result.compute(), np.float16(-300))


@pytest.mark.parametrize("function", [fastact.softmax, fastact.layer_norm, fastact.sparsemax])
@pytest.mark.parametrize("dtype", ["float32", "float64", "Float64", "int64", "bool"])
def test_transform_applies_row_function_to_the_entire_series(function, dtype):
    series = pd.Series([0, 1, 3], name="x").astype(dtype)
    expected = function(series)
    for actual in (
        series.transform(function),
        series.transform(lambda values: function(values)),
        series.transform([function]).iloc[:, 0].rename("x"),
        series.to_frame().transform({"x": function})["x"],
        series.to_frame().apply({"x": function})["x"],
        series.to_frame().apply([function]).iloc[:, 0].rename("x"),
    ):
        pd.testing.assert_series_equal(actual, expected)
    assert series.transform(lambda values: values.astype(float) * 0 + fastact.softmax(1.0)).all()


@pytest.mark.parametrize("container", [np.array, list, pl.Series])
@pytest.mark.parametrize("row_count", [2, 1000])
def test_polars_expression_accepts_an_array_operand(container, row_count):
    frame, up = pl.DataFrame({"a": np.arange(float(row_count))}), np.linspace(1, 2, row_count)
    actual = frame.lazy().select(fastact.swiglu(pl.col("a"), container(up))).collect()
    np.testing.assert_array_equal(actual["a"], fastact.swiglu(frame["a"].to_numpy(), up))
    with pytest.raises(TypeError, match="2 dimensions"):
        fastact.swiglu(pl.col("a"), np.ones((2, 2)))
