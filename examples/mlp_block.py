"""One SwiGLU block of SmolLM2, with fastact and with NumPy: python -m examples.mlp_block"""

import fastact
from examples.common import compare_with_numpy
from examples.smollm import SmolLM

if __name__ == "__main__":
    model = SmolLM()
    tokens = model.tokenize("Activation functions are a small part of a transformer. " * 25)[:256]
    x = model.weights["embed_tokens"][tokens]
    x = fastact.rms_norm(x, model.weights["layers.0.post_attention_layernorm"])
    compare_with_numpy(
        f"MLP block on {len(x)} tokens", lambda ops: model.apply_mlp(ops, x, "layers.0.mlp"), 30
    )
