"""Every function, with every container type as each operand and as `out`, labels shuffled."""

from functools import partial
from operator import attrgetter

import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import fastact
from fastact._specs import SPECS
from tests.operands import AXIS_LABELS, COLUMN_LABELS, ROW_LABELS, get_axes, make_operands
from tests.support import assert_bitwise_equal, make_normal_array


class ArraySubclass(np.ndarray):
    pass


def to_data_array(values, axes, shuffled):
    """A DataArray. If `shuffled`, its dimensions and each axis with unique labels are permuted."""
    axes = {dim: labels for dim, labels in axes.items() if labels}
    array = xr.DataArray(values.reshape([len(labels) for labels in axes.values()]).copy(), axes)
    for dim, labels in axes.items():
        if shuffled and len(set(labels)) == len(labels):
            array = array.isel({dim: np.roll(np.arange(len(labels)), 1)})
    return array.T if shuffled else array


def to_pandas(values, axes, shuffled):
    return (
        to_data_array(values, axes, shuffled)
        .transpose("row", ..., missing_dims="ignore")
        .to_pandas()
        .copy()
    )


def to_nullable(values, axes, shuffled):
    return to_pandas(values, axes, shuffled).astype(
        "boolean" if values.dtype == bool else "Float32"
    )


def to_polars(values, axes, shuffled):
    """polars has no row labels and no duplicate column names, and a Series is a column."""
    if "row" not in axes:
        return values
    if not axes.get("column"):
        return pl.Series(values.ravel())
    names = [name + "_2" * (j >= len(COLUMN_LABELS)) for j, name in enumerate(axes["column"])]
    return pl.DataFrame(values, names, orient="row").select(sorted(names) if shuffled else names)


def to_tensor(values, axes, shuffled):
    return pytest.importorskip("torch").tensor(values)


CONTAINERS = {
    "subclass": lambda values, *_: values.copy().view(ArraySubclass),
    "masked": lambda values, *_: np.ma.MaskedArray(values.copy(), False),
    "dask": lambda values, *_: da.from_array(values, 3),
    "tensor": to_tensor,
    "pandas": to_pandas,
    "nullable": to_nullable,
    "polars": to_polars,
    "xarray": to_data_array,
    "xarray of dask": lambda *arguments: to_data_array(*arguments).chunk(3),
    "Variable": lambda values, axes, shuffled: (
        to_data_array(values, axes, False).variable.T
        if shuffled
        else to_data_array(values, axes, False).variable
    ),
}


def to_ndarray(container):
    if isinstance(container, pd.DataFrame | pd.Series):
        return container.to_numpy(np.float32)
    return np.asarray(container)


def fail_on_compute(*arguments, **options):
    raise AssertionError("a lazy call triggered a dask computation")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("qualified_name", SPECS)
def test_container_as_any_operand_matches_ndarray_result(qualified_name, container):
    spec, wrap = SPECS[qualified_name], CONTAINERS[container]
    options = {argument.name: -1 for argument in spec.get_arguments("axes")}
    arrays = {argument.name: values for argument, values in make_operands(spec)}
    arguments, where = spec.get_operands(), arrays.pop("where", None)
    x_name = spec.arguments[0].name

    def call(**operands):
        results = attrgetter(qualified_name)(fastact)(**arrays | operands, **options)
        return results if spec.result_count > 1 else [results]

    def wrap_operand(name, shuffled):
        values = where if name == "where" else arrays[name]
        return wrap(values, get_axes(arguments[name]), shuffled)

    def assert_results_match(results, expected):
        for result, reference in zip(results, expected, strict=True):
            if spec.result_shape == "weight":  # chunks are summed in another order
                np.testing.assert_allclose(to_ndarray(result), reference, 1e-5)
            else:
                assert_bitwise_equal(to_ndarray(result), reference)

    expected, x = call(), wrap_operand(x_name, False)
    with dask.config.set(scheduler=fail_on_compute):
        results = call(**{x_name: x})
    assert_results_match(results, expected)
    if spec.result_shape not in ("reduced", "weight"):
        assert {type(result) for result in results} == {type(x)}
    for name in arrays.keys() - {x_name}:
        assert_results_match(call(**{name: wrap_operand(name, False)}), expected)
        operand = wrap_operand(name, True)
        if (
            arguments[name].role == "weight"
            and hasattr(operand, "to_numpy")
            and container != "Variable"
        ):
            # The gradient has the label order of the weight.
            assert_results_match(call(**{x_name: x, name: operand}), [np.roll(expected[0], 1)])
        else:
            assert_results_match(call(**{x_name: x, name: operand}), expected)

    outs = [
        wrap(np.zeros_like(reference), AXIS_LABELS[spec.result_shape], True)
        for reference in expected
    ]
    where_keyword = {} if where is None else {"where": wrap_operand("where", True)}
    if isinstance(outs[0], pl.DataFrame | pl.Series):
        with pytest.raises(TypeError, match="immutable"):
            call(**{x_name: x}, out=tuple(outs))
        return
    assert all(
        a is b
        for a, b in zip(call(**{x_name: x}, **where_keyword, out=tuple(outs)), outs, strict=True)
    )
    expected_outs = [
        reference if where is None else np.where(where, reference, 0) for reference in expected
    ]
    assert_results_match(
        outs,
        [
            to_ndarray(wrap(reference, AXIS_LABELS[spec.result_shape], True))
            for reference in expected_outs
        ],
    )


@pytest.mark.parametrize("container", sorted(CONTAINERS.keys() - {"polars"}))
def test_sign_and_sum_out_support_containers(container):
    wrap, (x, residual) = (
        CONTAINERS[container],
        make_normal_array((2, len(ROW_LABELS), len(COLUMN_LABELS))),
    )
    wrapped_x, wrapped_residual = (
        wrap(x, AXIS_LABELS["full"], False),
        wrap(residual, AXIS_LABELS["full"], True),
    )
    value_and_sign = fastact.logsumexp(wrapped_x, -1, b=wrapped_residual, return_sign=True)
    assert_bitwise_equal(
        [*map(to_ndarray, value_and_sign)], fastact.logsumexp(x, -1, b=residual, return_sign=True)
    )
    result = fastact.rms_norm(
        wrapped_x, residual=wrapped_residual, sum_out=wrapped_residual, out=wrapped_x
    )
    assert result is wrapped_x
    assert_bitwise_equal(to_ndarray(wrapped_x), fastact.rms_norm(x + residual))
    assert_bitwise_equal(
        to_ndarray(wrapped_residual), to_ndarray(wrap(x + residual, AXIS_LABELS["full"], True))
    )


@pytest.mark.parametrize("container", ["masked", "dask", "tensor", "subclass"])
def test_logsumexp_broadcasts_x_against_b(container):
    x, b = make_normal_array((6, 1)), np.abs(make_normal_array((2, 6, 8)))
    result = fastact.logsumexp(CONTAINERS[container](x, None, False), (0, 1), b=b)
    np.testing.assert_allclose(to_ndarray(result), fastact.logsumexp(x, (0, 1), b=b), 1e-6)


@pytest.mark.parametrize("norm", [fastact.layer_norm, fastact.rms_norm])
def test_norm_excludes_masked_elements(norm):
    (x, residual, dy), weight = make_normal_array((3, 6, 8)), make_normal_array(8, seed=1)
    is_masked = x > 1.5
    is_masked[0], is_masked[1] = False, True
    masked = np.ma.MaskedArray(np.where(is_masked, np.nan, x), is_masked)
    sum_out = np.ma.zeros(x.shape)
    y = norm(masked, weight, residual=residual, sum_out=sum_out)
    dx = norm.backward(masked, dy, weight)
    assert all((a.mask == is_masked).all() for a in (y, dx, sum_out))
    assert (sum_out == x + residual).all()
    dw = np.zeros(8)
    for i, is_valid in enumerate(~is_masked):
        assert_bitwise_equal(y[i].compressed(), norm((x + residual)[i, is_valid], weight[is_valid]))
        operands = x[i, is_valid], dy[i, is_valid], weight[is_valid]
        assert_bitwise_equal(dx[i].compressed(), norm.backward(*operands))
        dw[is_valid] += norm.weight_grad(*operands)
    np.testing.assert_allclose(norm.weight_grad(masked, dy, weight), dw, 1e-5)
    assert (norm(x, np.ma.MaskedArray(weight, is_masked[2])).mask == is_masked[2]).all()


def test_masked_scale_masks_its_row():
    scale = np.ma.MaskedArray([[1.0], [2]], [[True], [False]])
    assert fastact.softmax(np.ones((2, 2)), scale=scale).tolist() == [[None, None], [0.5, 0.5]]
    assert fastact.logsumexp(np.ones((2, 1)), 1, scale=scale).tolist() == [None, 2]


def test_logsumexp_broadcasts_named_dimensions_of_b():
    x, b = make_normal_array(6), np.abs(make_normal_array((6, 8)))
    data_arrays = (
        to_data_array(x, {"row": ROW_LABELS}, False),
        to_data_array(b, AXIS_LABELS["full"], True),
    )
    for axis, dim in enumerate(["row", "column"]):
        result = fastact.logsumexp(data_arrays[0], dim, b=data_arrays[1])
        expected = to_data_array(
            fastact.logsumexp(x[:, None], axis, b=b),
            {result.dims[0]: [COLUMN_LABELS, ROW_LABELS][axis]},
            False,
        )
        xr.testing.assert_allclose(result.reindex_like(expected), expected)


@pytest.mark.parametrize("b", [2.0, np.arange(1.0, 9), np.ones((2, 1, 8))])
def test_logsumexp_accepts_b_with_unknown_chunk_sizes(b):
    x = make_normal_array((6, 8), float)
    lazy = da.from_array(x, 3)
    result = fastact.logsumexp(lazy[lazy[:, 0] > 0], -1, b=b).compute()
    assert_bitwise_equal(result, fastact.logsumexp(x[x[:, 0] > 0], -1, b=b))


@pytest.mark.parametrize("wrap", [xr.DataArray, partial(pd.DataFrame, copy=False)])
def test_overlapping_outputs_in_containers_raise_value_error(wrap):
    x, out = make_normal_array((2, 3, 4))
    with pytest.raises(ValueError, match="overlap"):
        fastact.rms_norm(x, residual=x, sum_out=wrap(out), out=out)
    with pytest.raises(ValueError, match="overlap"):
        fastact.swiglu.backward(x, x, x, out=(wrap(out), wrap(out)))
