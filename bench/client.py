"""A compiled client of `cimport fastact`, and scalar C loops over libm as baselines."""

import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

import fastact
from tools.cython_client import build_extension
from tools.ulp import get_default_parameters

LIBM_FORMULAS = {
    "silu": "v / (one + expf(-v))",
    "sigmoid": "one / (one + expf(-v))",
    "tanh": "tanhf(v)",
    "gelu": "<float>0.5 * v * (one + erff(v * <float>0.70710678))",
    "gelu_tanh": "<float>0.5 * v * (one + tanhf(v * (<float>0.79788 + <float>0.035677 * v * v)))",
    "softplus": "log1pf(expf(v))",
    "mish": "v * tanhf(log1pf(expf(v)))",
    "elu": "v if v > 0 else expm1f(v)",
}
HEADER = """# cython: boundscheck=False, wraparound=False, cdivision=True
cimport fastact
from libc.math cimport erff, expf, expm1f, log1pf, tanhf
"""
ELEMENTWISE_TEMPLATE = """
def {name}(const float[:] x, float[:] out):
    fastact.{name}({arguments})
"""
ROW_TEMPLATE = """
def {name}(const float[:, :, :] x, float[:, :, :] out):
    fastact.{name}(x, out, 1.0)
"""
NORM_TEMPLATE = """
def {name}(const float[:, :, :] x, float[:, :, :] out, const float[:] weight):
    fastact.{name}[float](x, out, {parameters}, 1e-5)
"""
LIBM_LOOP_TEMPLATE = """
def libm_{name}(const float[::1] x, float[::1] out):
    cdef float v, one = 1
    for i in range(x.shape[0]):
        v = x[i]
        out[i] = {formula}
"""


@cache
def build_client() -> ModuleType:
    source = HEADER
    for name in fastact.activations:
        arguments = ", ".join(["x", "out", *map(str, get_default_parameters(name))])
        source += ELEMENTWISE_TEMPLATE.format(name=name, arguments=arguments)
    source += "".join(
        ROW_TEMPLATE.format(name=name)
        for name in ("softmax", "log_softmax", "logsumexp", "sparsemax")
    )
    source += NORM_TEMPLATE.format(name="layer_norm", parameters="weight, None")
    source += NORM_TEMPLATE.format(name="rms_norm", parameters="weight")
    source += "".join(
        LIBM_LOOP_TEMPLATE.format(name=name, formula=text) for name, text in LIBM_FORMULAS.items()
    )
    with tempfile.TemporaryDirectory() as directory:
        return build_extension("client", source, Path(directory))
