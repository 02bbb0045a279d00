"""Shared by the examples: model loading, pure NumPy implementations and a timing comparison."""

import json
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import fastact

Array = NDArray[Any]
QUERY_BLOCK_SIZE = 128  # query rows per block, so that their attention scores fit in the CPU cache


def load_model(name: str) -> tuple[dict[str, Any], dict[str, Array], Any]:
    """Returns a model's config, float32 weights and tokenizer from the Hugging Face Hub."""
    with open(hf_hub_download(name, "config.json")) as file:
        config = json.load(file)
    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key: tensor.astype(np.float32) for key, tensor in tensors.items()}
    tokenizer = Tokenizer.from_pretrained(name)
    if hasattr(tokenizer, "no_padding"):  # tokenizers < 1.0, which transformers installs
        tokenizer.no_padding()
        return config, weights, tokenizer
    tokenizer.padding = None
    return config, weights, tokenizer.compile()


class NumPyOps:
    """Pure NumPy versions of fastact's functions. Each ignores `out` and returns a new array."""

    @staticmethod
    def swiglu(gate: Array, up: Array) -> Any:
        return gate / (1 + np.exp(-gate)) * up

    @staticmethod
    def gelu(x: Array, bias: Array, out: Array) -> Any:
        from scipy.special import erf

        x = x + bias
        return 0.5 * x * (1 + erf(x * 0.5**0.5))

    @staticmethod
    def softmax(
        x: Array, scale: float, out: Array, mask: Array | None = None, causal: bool = False
    ) -> Any:
        query_count, key_count = x.shape[-2:]
        attention_mask = (
            np.tri(query_count, key_count, key_count - query_count, bool) if causal else mask
        )
        x = np.where(np.asarray(attention_mask), x * scale, -np.inf)
        exponentials = np.exp(x - x.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)

    @staticmethod
    def layer_norm(
        x: Array, weight: Array, bias: Array, eps: float, residual: Array, out: Array
    ) -> Any:
        x = x + residual
        x -= x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight + bias

    @staticmethod
    def rms_norm(
        x: Array, weight: Array, eps: float, residual: Array, sum_out: Array, out: Array
    ) -> Any:
        x = np.add(x, residual, out=sum_out)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def compare_with_numpy(label: str, run: Callable[[Any], Array], round_count: int = 3) -> None:
    """Alternates `run(fastact)` and `run(NumPyOps)`; prints the difference and minimum times."""
    min_seconds, results = [np.inf, np.inf], []
    for _ in range(round_count):
        for i, ops in enumerate((fastact, NumPyOps)):
            start = time.perf_counter()
            results.append(run(ops))
            min_seconds[i] = min(min_seconds[i], time.perf_counter() - start)
    difference = np.abs(results[0] - results[1]).max() / np.abs(results[1]).max()
    print(f"{label}: largest difference {difference:.1e}, relative to the largest magnitude")
    print(
        f"  fastact {min_seconds[0] * 1e3:.1f} ms, NumPy {min_seconds[1] * 1e3:.1f} ms "
        f"({min_seconds[1] / min_seconds[0]:.2f}x)"
    )
