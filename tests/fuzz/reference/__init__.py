"""Expected results of each call, computed with mpmath and long doubles, independently of fastact.

Operands are already rounded to the compute dtype. Each function returns a list of `Expected`.
Each entry of rows.def has a function named after its kernel, which takes its operands, its scalar
options and `axes`. A reduced dy or result has the keepdims shape here.
"""

# ruff: noqa: F401
from tests.fuzz.reference.elementwise import (
    compute_activation,
    compute_gated_unit,
    crelu,
    crelu_backward,
    glu,
    glu_backward,
    logaddexp,
)
from tests.fuzz.reference.norms import (
    layer_norm,
    layer_norm_backward,
    layer_norm_weight_grad,
    prelu_weight_grad,
    rms_norm,
    rms_norm_backward,
    rms_norm_weight_grad,
)
from tests.fuzz.reference.softmax import (
    log_softmax,
    log_softmax_backward,
    logsumexp,
    logsumexp_backward,
    softmax,
    softmax_backward,
    sparsemax,
    sparsemax_backward,
)
from tests.fuzz.reference.tolerance import Expected
