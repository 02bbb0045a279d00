"""Inputs of the activation functions in real models, captured on first use and cached in build/."""

import json
import subprocess
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any

import numpy as np

import fastact
from tools.ulp import Array

CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "bench"
TEXT = (
    "The ferry left the harbour an hour before dawn, with forty passengers and a load of timber. "
    "By noon the wind had turned to the north, and the captain chose the longer route behind the "
    "islands. Nobody complained, since the coffee was free and the view was better. A boy counted "
    "seals from the upper deck, and lost his place twice. When they reached the mainland the last "
    "train had gone, so the station master opened the waiting room and found blankets for all of "
    "them. In the morning it was snowing, and the timber was still on board."
)


def wrap_with_capture(function: Callable[..., Any], captured: list[Array]) -> Callable[..., Any]:
    def capture_and_call(x: Array, *args: Array, **kwargs: Array) -> Any:
        captured.append(x + kwargs.get("bias", 0))
        return function(captured[-1], *args)

    return capture_and_call


def capture_minilm(captured: list[Array]) -> None:
    from examples.minilm import MiniLM

    ops = SimpleNamespace(**vars(fastact) | {"gelu": wrap_with_capture(fastact.gelu, captured)})
    MiniLM().embed_sentences(ops, [TEXT])


def capture_smollm(captured: list[Array]) -> None:
    from examples.smollm import SmolLM

    model = SmolLM()
    ops = SimpleNamespace(**vars(fastact) | {"swiglu": wrap_with_capture(fastact.swiglu, captured)})
    tokens = model.tokenize(TEXT)
    model.compute_next_logits(ops, tokens, model.allocate_cache(len(tokens)))


def compute_log_mel_spectrogram(mel_filters: Array) -> Any:
    """Returns Whisper's input features for the first 30 s of TEXT, synthesized by espeak-ng."""
    from scipy.io import wavfile
    from scipy.signal import get_window, resample_poly

    with NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-w", file.name, TEXT], check=True)
        sample_rate, samples = wavfile.read(file.name)
    waveform = np.pad(
        np.resize(resample_poly(samples / 2**15, 16000, sample_rate), 480000), 200, "reflect"
    )
    frames = np.lib.stride_tricks.sliding_window_view(waveform, 400)[:-1:160]
    power = np.abs(np.fft.rfft(frames * get_window("hann", 400))) ** 2
    log_power = np.log10(np.maximum(power @ mel_filters.T, 1e-10))
    return (np.maximum(log_power, log_power.max() - 8) / 4 + 1).astype(np.float32)


def capture_whisper(captured: list[Array]) -> None:
    """Runs only the encoder."""
    from huggingface_hub import hf_hub_download

    from examples.common import load_model

    name = "openai/whisper-tiny"
    config, model_weights, _ = load_model(name)
    weights = {key.removeprefix("model.encoder."): tensor for key, tensor in model_weights.items()}

    def apply_linear(x: Array, name: str) -> Any:
        return x @ weights[f"{name}.weight"].reshape(-1, x.shape[1]).T + weights.get(
            f"{name}.bias", 0
        )

    def apply_layer_norm(x: Array, name: str) -> Any:
        return fastact.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    preprocessor_config = json.loads(
        Path(hf_hub_download(name, "preprocessor_config.json")).read_text()
    )
    x = compute_log_mel_spectrogram(np.array(preprocessor_config["mel_filters"]))
    for convolution, stride in (("conv1", 1), ("conv2", 2)):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, 0)
        x = fastact.gelu(apply_linear(windows.reshape(len(x), -1)[::stride], convolution))
    x += weights["embed_positions.weight"]
    for layer in (f"layers.{i}" for i in range(config["encoder_layers"])):
        h = apply_layer_norm(x, f"{layer}.self_attn_layer_norm")
        q, k, v = (
            apply_linear(h, f"{layer}.self_attn.{part}_proj")
            .reshape(len(x), config["encoder_attention_heads"], -1)
            .swapaxes(0, 1)
            for part in "qkv"
        )
        context = fastact.softmax(q @ k.swapaxes(1, 2), scale=q.shape[2] ** -0.5) @ v
        x += apply_linear(context.swapaxes(0, 1).reshape(x.shape), f"{layer}.self_attn.out_proj")
        captured.append(
            apply_linear(apply_layer_norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
        )
        x += apply_linear(fastact.gelu(captured[-1]), f"{layer}.fc2")


CAPTURE_FUNCTIONS = {
    "MiniLM": capture_minilm,
    "SmolLM2": capture_smollm,
    "Whisper": capture_whisper,
}


def get_available_models() -> Iterator[str]:
    if find_spec("tokenizers"):
        yield from (name for name in CAPTURE_FUNCTIONS if name != "Whisper" or which("espeak-ng"))


def load_sample(model: str) -> Array:
    """Returns 64K elements, sampled equally from each layer.

    Each token's elements stay in order, because a kernel branches on vectors of adjacent elements.
    """
    path = CACHE_DIRECTORY / f"{model}.npy"
    if not path.exists():
        layer_inputs: list[Array] = []
        CAPTURE_FUNCTIONS[model](layer_inputs)
        rng, count_per_layer = np.random.default_rng(0), -(-(2**16) // len(layer_inputs))
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(
            path,
            np.ravel([rng.permutation(x).ravel()[:count_per_layer] for x in layer_inputs])[: 2**16],
        )
    sample: Array = np.load(path)
    return sample
