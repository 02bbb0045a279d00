"""A result has the container type of its input, and the same values as for an ndarray."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray as xr

import fastact
from tests.support import assert_bitwise_equal, make_normal_array, run_python

X = make_normal_array((6, 8))
COLUMN_MASK = np.arange(8) != 2
CALLS = {
    "silu": fastact.silu,
    "parameter": lambda x: fastact.leaky_relu.grad(x, 0.2),
    "bias": lambda x: fastact.gelu(x, "tanh", bias=np.linspace(0, 1, 8)),
    "backward": lambda x: fastact.softplus.backward(x, x, 2),
    "array_parameter": lambda x: fastact.softplus(x, np.linspace(1, 2, 8)),
    "swiglu": lambda x: fastact.swiglu(x, x),
    "dgate": lambda x: fastact.geglu.backward(x, x, x)[0],
    "dup": lambda x: fastact.swiglu.backward(x, x, x, 1.5)[1],
    "softmax": fastact.softmax,
    "softmax_0": lambda x: fastact.softmax(x, 0, scale=0.5, sink=1),
    "masked": lambda x: fastact.log_softmax(x, mask=COLUMN_MASK, causal=True, sink=X[:, :1]),
    "softmax_backward": lambda x: fastact.softmax.backward(x, x, 0),
    "keepdims": lambda x: fastact.logsumexp(x, 1, keepdims=True),
    "logsumexp_backward": lambda x: fastact.logsumexp.backward(x, fastact.logsumexp(x, 1), 1),
    "glu": fastact.glu,
    "glu_backward": lambda x: fastact.glu.backward(x, fastact.glu(x, 0), 0),
    "crelu": lambda x: fastact.crelu(x, 0),
    "crelu_backward": lambda x: fastact.crelu.backward(x, fastact.crelu(x)),
}


class TaggedArray(np.ndarray):
    def __array_finalize__(self, parent):
        self.tag = getattr(parent, "tag", None)


def make_dataframe(x):
    return pd.DataFrame(x, list("abcdef"), list("stuvwxyz"))


def make_data_array(x):
    return xr.DataArray(x, {"row": list("abcdef"), "column": range(8)}, name="h", attrs={"a": 1})


CONTAINERS = {
    "subclass": lambda x: x.view(TaggedArray),
    "masked": np.ma.MaskedArray,
    "pandas": make_dataframe,
    "xarray": make_data_array,
    "dask": lambda x: da.from_array(x, (4, 3)),
    "xarray of dask": lambda x: make_data_array(x).chunk(3),
}


def fail_on_compute(*arguments, **options):
    raise AssertionError("a lazy call triggered a dask computation")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("call_name", CALLS)
def test_result_has_input_container_type_and_ndarray_values(container, call_name):
    x = CONTAINERS[container](X)
    with dask.config.set(scheduler=fail_on_compute):
        result = CALLS[call_name](x)
    assert type(result) is type(x)
    assert result.shape == CALLS[call_name](X).shape
    assert_bitwise_equal(np.asarray(result), CALLS[call_name](X))


@pytest.mark.parametrize("container", CONTAINERS)
def test_reductions_match_ndarray_results(container):
    x = CONTAINERS[container](X)
    assert_bitwise_equal(np.asarray(fastact.logsumexp(x, 0)), fastact.logsumexp(X, 0))
    assert float(fastact.logsumexp(x)) == pytest.approx(fastact.logsumexp(X))
    expected = fastact.prelu.weight_grad(X, X, X[0])
    np.testing.assert_allclose(fastact.prelu.weight_grad(x, x, X[0]), expected, rtol=1e-6)
    dy = CONTAINERS[container](np.where(X > 0, np.float32("inf"), X))
    np.testing.assert_allclose(fastact.prelu.weight_grad(x, dy, X[0]), expected, rtol=1e-6)


@pytest.mark.parametrize("container", CONTAINERS)
def test_invalid_arguments_raise_eagerly(container):
    x = CONTAINERS[container](X)
    with pytest.raises(ValueError, match="beta"):
        fastact.softplus(x, 0)
    with pytest.raises(ValueError, match="out of bounds"):
        fastact.softmax(x, 2)
    with pytest.raises(ValueError, match="broadcast"):
        fastact.softmax(x, mask=np.ones(5, bool))
    with pytest.raises(ValueError, match="even"):
        fastact.glu(CONTAINERS[container](X)[:5], 0)


def test_pandas_result_keeps_labels():
    x = make_dataframe(X)
    pd.testing.assert_frame_equal(fastact.softmax(x), make_dataframe(fastact.softmax(X)))
    pd.testing.assert_index_equal(fastact.logsumexp(x, 1).index, x.index)
    pd.testing.assert_frame_equal(fastact.softmax(x, "index"), fastact.softmax(x, 0))
    assert "".join(fastact.glu(x).columns) == "stuv"
    assert "".join(fastact.crelu(x, 0).index) == "abcdefabcdef"
    for function in (fastact.silu, fastact.softmax):
        expected = pd.Series(function(X[:, 0]), x.index, name="s")
        pd.testing.assert_series_equal(function(x["s"]), expected)


def test_pandas_operands_align_by_label():
    x = make_dataframe(X)
    shuffled = x.iloc[::-1, ::-1]
    for function in (fastact.silu.backward, fastact.softmax.backward):
        pd.testing.assert_frame_equal(function(x, shuffled), function(x, x))
    mask = pd.Series(COLUMN_MASK, x.columns)[::-1]
    assert_bitwise_equal(fastact.softmax(x, mask=mask), fastact.softmax(X, mask=COLUMN_MASK))
    bias = x.iloc[0]
    pd.testing.assert_frame_equal(fastact.gelu(x, bias=bias[::-1]), fastact.gelu(x + bias))
    with pytest.raises(ValueError, match="labels of mask"):
        fastact.softmax(x, mask=pd.Series(COLUMN_MASK))


def test_pandas_result_dtype_is_resolved_per_column():
    x = pd.DataFrame({"a": np.float32([1, -2]), "b": [3, -4], "c": pd.array([1.5, None])})
    result = fastact.leaky_relu(x, 0.5)
    assert list(map(str, result.dtypes)) == ["float32", "float64", "Float64"]
    assert result.iloc[1].tolist() == [-1, -2, pd.NA]
    assert fastact.softmax(x).iloc[0].sum() == pytest.approx(1)


def test_xarray_axes_and_operands_are_matched_by_dimension_name():
    x = make_data_array(X)
    xr.testing.assert_identical(fastact.softmax(x, "row"), make_data_array(fastact.softmax(X, 0)))
    reduced = fastact.logsumexp(x, ("column",))
    assert reduced.dims == tuple(reduced.coords) == ("row",)
    mask = xr.DataArray(COLUMN_MASK[:6], {"row": x.row})
    assert_bitwise_equal(
        fastact.softmax(x, 0, mask=mask), fastact.softmax(X, 0, mask=COLUMN_MASK[:6, None])
    )
    xr.testing.assert_identical(fastact.softmax.backward(x, x.T), fastact.softmax.backward(x, x))
    assert fastact.glu(x, "column").column.values.tolist() == [0, 1, 2, 3]


def test_masked_elements_are_excluded():
    is_masked = np.broadcast_to(~COLUMN_MASK, X.shape).copy()
    is_masked[0] = True
    x = np.ma.MaskedArray(np.where(is_masked, np.nan, X), is_masked)
    for function in (fastact.silu, fastact.softmax, fastact.log_softmax):
        assert (function(x).mask == is_masked).all()
        np.testing.assert_allclose(
            function(x).compressed(), function(X[1:, COLUMN_MASK]).ravel(), 1e-6
        )
    for mask in (np.zeros(8), np.ones(8, int)):
        assert_bitwise_equal(fastact.softmax(x, mask=mask).filled(0), fastact.softmax(x).filled(0))
    assert fastact.logsumexp(x, 1).mask.tolist() == [True] + [False] * 5
    assert fastact.logsumexp(x) == pytest.approx(fastact.logsumexp(X[1:, COLUMN_MASK]))
    assert fastact.glu(x).mask[1].tolist() == [False, False, True, False]
    assert fastact.crelu(x).mask[1].tolist() == [*~COLUMN_MASK, *~COLUMN_MASK]


def test_subclass_attributes_are_preserved():
    x = X.view(TaggedArray)
    x.tag = "kept"
    assert fastact.silu(x).tag == fastact.softmax(x).tag == fastact.glu(x).tag == "kept"


@pytest.mark.parametrize("function", [fastact.silu, fastact.softmax])
def test_in_place_call_on_memmap_writes_the_file(tmp_path, function):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    assert function(mapped, out=mapped) is mapped
    mapped.flush()
    assert_bitwise_equal(np.load(tmp_path / "x.npy"), function(X))


def test_dask_cluster_result_matches_ndarray_result():
    code = """
        import dask.array as da, numpy as np, fastact
        from dask.distributed import Client, LocalCluster

        x = np.random.default_rng(0).standard_normal((64, 96), np.float32)
        def run_model(x):
            return fastact.softmax(fastact.swiglu(fastact.gelu(x, bias=0.5), x), 0, scale=2.0)

        with LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster, Client(cluster) as client:
            client.wait_for_workers(2)
            assert np.array_equal(run_model(da.from_array(x, 16)).compute(), run_model(x))
    """
    run_python(code)


def test_lazy_weight_grad_partial_sums_do_not_overflow():
    x = da.from_array(np.float16([-300, -300]), 1)
    assert fastact.prelu.weight_grad(x, np.float16([300, -299]), 10**30).compute() == -300


@pytest.mark.parametrize("container", [np.ma.MaskedArray, xr.DataArray, da.asarray])
def test_rank_0_container_is_a_row_of_length_1(container):
    assert float(fastact.logsumexp(container(np.array(1.0)), (0,))) == 1


@pytest.mark.parametrize("container", [pd.Series, da.asarray])
def test_where_accepts_a_container(container):
    out = np.zeros(2)
    assert fastact.relu([1.0, 1.0], out, where=container([True, False])) is out
    assert out.tolist() == [1, 0]


def test_nullable_mask_excludes_false_and_missing_elements():
    x = pd.DataFrame([[1.0, -1.0, 2.0]], dtype="Float64")
    assert fastact.softmax(x.iloc[:, :2], mask=x.iloc[:, :2] > 0).iloc[0].tolist() == [1, 0]
    for dtype_name in ("boolean", "Int64", "Float64"):
        mask = pd.Series([True, None, None]).astype(dtype_name)
        for mask_operand in (mask, mask.array):
            assert fastact.softmax(x, mask=mask_operand).iloc[0].tolist() == [1, 0, 0]
        assert fastact.softmax(x.astype(float), mask=mask).dtypes.tolist() == [np.float64] * 3
    assert fastact.softmax(pl.Series([1, 2]), mask=pl.Series([None, True])).to_list() == [0, 1]
    with pytest.raises(TypeError, match="both floating columns"):
        fastact.softmax(np.zeros((1, 2)), mask=pd.DataFrame({"a": [True], "b": [0.0]}))


def test_missing_values_propagate_and_are_excluded_from_reductions():
    x = pd.Series([0, None, 0], dtype="Int64")
    pd.testing.assert_series_equal(fastact.softmax(x), pd.Series([0.5, None, 0.5], dtype="Float64"))
    assert fastact.logsumexp(x[1:2]) is pd.NA
    result = fastact.prelu(pd.DataFrame({"a": x - 4, "b": x - 4}), np.array([0.5, 0.25]))
    assert result.to_dict("list") == {"a": [-2, None, -2], "b": [-1, None, -1]}
    assert fastact.softmax(pl.Series("s", [0, None, 0])).equals(pl.Series("s", [0.5, None, 0.5]))
    dy = np.ma.MaskedArray([1.0, 2, 3, 4], [0, 0, 1, 1])
    assert fastact.crelu.backward([-1.0, 1.0], dy).tolist() == [None, 2]
    assert fastact.softplus(0.0, np.ma.MaskedArray([1.0, 0.0], [0, 1])).mask.tolist() == [0, 1]


def test_weight_grad_operands_and_sink_align_by_label():
    a = pd.Series([1.0, 2, 3], list("abc"))
    assert fastact.prelu.weight_grad(-a, a[::-1], 0.25) == -14
    out = np.zeros(3)
    assert fastact.prelu.weight_grad(-a, a, a[::-1], out) is out
    assert out.tolist() == [-9, -4, -1]
    x = make_dataframe(X)
    sink = pd.Series(np.arange(6.0) * 9, x.index)
    expected = fastact.logsumexp(x.to_numpy(), 1, sink=sink.to_numpy()[:, None])
    assert_bitwise_equal(fastact.logsumexp(x, 1, sink=sink[::-1]), expected)
    with pytest.raises(TypeError, match="pandas and xarray"):
        fastact.softmax(make_data_array(X), mask=x > 0)


def test_different_labels_join_as_in_pandas_and_xarray_arithmetic():
    a, b = pd.Series([1.0, 2], list("ba")), pd.Series([3.0, 4], list("cb"))
    pd.testing.assert_series_equal(fastact.reglu(a, b), a * b)
    xr.testing.assert_equal(
        fastact.reglu(a.to_xarray(), b.to_xarray()), a.to_xarray() * b.to_xarray()
    )


def test_xarray_variable_aligns_by_dimension_name():
    x = xr.Variable(("a", "b"), X[:, :6])
    assert_bitwise_equal(fastact.softmax(x, mask=x.T > 0), fastact.softmax(x.data, mask=x.data > 0))
    assert fastact.logsumexp(x, "a").dims == ("b",)


class Quantity(np.ndarray):
    """Rejects unknown ufuncs, as unit libraries do."""

    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class ThirdPartyMaskedArray(np.ndarray):
    mask = True


class LegacyWrapArray(np.ndarray):
    def __array_wrap__(self, array, context=None):
        return array.view(LegacyWrapArray)


@pytest.mark.parametrize("subclass", [Quantity, ThirdPartyMaskedArray])
@pytest.mark.parametrize("call_name", ["softmax", "softmax_backward", "keepdims", "glu", "dgate"])
def test_subclass_with_units_or_mask_raises_type_error(subclass, call_name):
    with pytest.raises(TypeError, match=subclass.__name__):
        CALLS[call_name](X.view(subclass))
    with pytest.raises(TypeError, match=subclass.__name__):
        fastact.softmax(X, mask=X.view(subclass))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_legacy_array_wrap_and_matrix_subclasses_are_preserved():
    assert type(fastact.softmax(X.view(LegacyWrapArray))) is LegacyWrapArray
    matrix = np.matrix(X)
    for axis in (0, 1):
        reduced = fastact.logsumexp(matrix, axis)
        assert (type(reduced), reduced.shape) == (np.matrix, matrix.sum(axis).shape)
        expected = fastact.logsumexp.backward(X, fastact.logsumexp(X, axis), axis)
        assert_bitwise_equal(fastact.logsumexp.backward(matrix, reduced, axis), expected)
    assert fastact.logsumexp(matrix) == fastact.logsumexp(X)


@pytest.mark.parametrize(
    "call_name",
    ["silu", "dup", "softmax", "softmax_backward", "keepdims", "logsumexp_backward", "crelu"],
)
def test_dask_with_unknown_chunk_sizes_stays_lazy(call_name):
    x = da.from_array(X, 3)
    with dask.config.set(scheduler=fail_on_compute):
        lazy = CALLS[call_name](x[x[:, 0] > 0])
    assert_bitwise_equal(lazy.compute(), CALLS[call_name](X[X[:, 0] > 0]))


def test_numpy_ufuncs_accept_dask_and_polars():
    beta = np.full(8, 2.0)
    with dask.config.set(scheduler=fail_on_compute):
        lazy = fastact.ufuncs.softplus(da.from_array(X, 3), beta)
    assert_bitwise_equal(lazy.compute(), fastact.softplus(X, beta))
    with pytest.raises(ValueError, match="beta"):
        fastact.ufuncs.softplus(np.zeros(1), np.zeros(1))
    for sigmoid in (fastact.sigmoid, fastact.ufuncs.sigmoid):
        assert sigmoid(pl.Series([1, 2])).to_list() == fastact.sigmoid([1, 2]).tolist()


@pytest.mark.parametrize("container", CONTAINERS)
def test_invalid_call_on_a_container_raises_without_writing_out(container):
    x, out = CONTAINERS[container](X), np.ones_like(X)
    with pytest.raises(ValueError, match="overlap"):
        fastact.swiglu.backward(x, x, x, out=(out, out))
    with pytest.raises(ValueError, match="shape"):
        fastact.swiglu.backward(x, x, x, out=(out, out[:5].copy()))
    with pytest.raises(TypeError, match="cast"):
        fastact.softmax(x, out=np.ones(X.shape, int))
    with pytest.raises(ValueError, match="weight"):
        fastact.prelu(X, CONTAINERS[container](np.where(X[-1, -1] == X, np.nan, X)), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("function", [fastact.relu, fastact.softmax])
def test_unsupported_container_raises_type_error_naming_it(function):
    with pytest.raises(TypeError, match="dia_array"):
        function(scipy.sparse.eye_array(3))


@pytest.mark.parametrize("make_series", [lambda v: pd.Series(v, dtype="Int64"), pl.Series])
def test_a_missing_value_never_becomes_a_number(make_series):
    x = make_series([1, None, 3])
    results = [
        fastact.sigmoid(x, out=np.zeros(3)),
        fastact.softmax(x, out=np.zeros(3)),
        fastact.prelu(-np.ones(3), x, out=np.zeros(3)),
        fastact.crelu(x, out=np.zeros(6))[:3],
        fastact.sigmoid(x, subok=False),
        fastact.sigmoid.backward(x, da.ones(3)),
    ]
    for result in results:
        assert pd.isna(list(result)).tolist() == [False, True, False]
    assert fastact.logsumexp(x[:0], sink=1.0) == 1


def test_index_joins_and_multiindex_levels_match_pandas():
    x = pd.Series([1.0, 2, 3, 4], pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["p", "q"]))
    short, repeated = pd.Series([1.0, 2], list("ba")), pd.Series([1.0, 2, 3], list("aab"))
    by_group = pd.Series([10.0, 20], pd.Index([0, 1], name="q"))
    for a, b in [
        (x, x.swaplevel()),
        (x, by_group),
        (short, repeated),
        (repeated, short),
        (short, short[:1]),
    ]:
        pd.testing.assert_series_equal(fastact.relu(a, bias=b), a + b)
    assert fastact.softmax(x, mask=(x == 2).swaplevel()).tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match="labels of mask"):
        fastact.softmax(short, mask=short[:1] > 0)


def test_mixed_dtype_dataframe_is_accepted_as_mask_and_out():
    mask = pd.DataFrame({"a": np.uint64([0]), "b": [1]})
    assert fastact.softmax(np.zeros((1, 2)), mask=mask).tolist() == [[0, 1]]
    x = pd.DataFrame({"a": [0.0], "b": np.float32([0]), "c": pd.array([None], "Float64")})
    assert fastact.softmax(x, out=x).iloc[0].tolist() == [0.5, 0.5, pd.NA]
    assert list(map(str, x.dtypes)) == ["float64", "float32", "Float64"]
    x = pd.DataFrame({"a": [0.0], "b": [0]})
    with pytest.raises(TypeError, match="cast"):
        fastact.sigmoid(x, out=x)
    assert not x.any(axis=None)


def test_read_only_second_output_leaves_first_output_unchanged():
    writable, read_only = (
        make_data_array(np.ones_like(X)),
        make_data_array(np.broadcast_to(X, X.shape)),
    )
    with pytest.raises(ValueError, match="read-only"):
        fastact.swiglu.backward(X, X, X, out=(writable, read_only))
    assert (writable == 1).all()


def test_where_and_casting_apply_to_dask_input():
    x = np.ma.MaskedArray(X, X < -2)
    lazy, outs = da.from_array(x, 3, asarray=False), [np.ma.MaskedArray(0 * X, X > 2) for _ in "ab"]
    for operand, out in zip((x, lazy), outs, strict=True):
        fastact.sigmoid(operand, out, where=X < 0)
    assert outs[0].tolist() == outs[1].tolist()
    with pytest.raises(TypeError, match="cast"):
        fastact.sigmoid(lazy, np.zeros(X.shape, int), casting="safe")


def test_masked_subclass_keeps_attributes_set_by_array_wrap():
    class AnnotatedMaskedArray(np.ma.MaskedArray):
        def __array_wrap__(self, *arguments):
            wrapped = super().__array_wrap__(*arguments)
            wrapped.note = "seen"
            return wrapped

    result = fastact.relu(np.ma.MaskedArray([1.0, 2.0], [0, 1]).view(AnnotatedMaskedArray))
    assert (result.note, result.tolist()) == ("seen", [1, None])


def test_dask_sum_out_with_masked_constant_as_residual():
    x, sum_out = da.ones((4, 6), chunks=2), da.zeros((4, 6))
    result = fastact.rms_norm(x, residual=np.ma.masked, sum_out=sum_out)
    assert result.compute().mask.all()
    assert sum_out.compute().mask.all()
