"""Greedy text generation with SmolLM2 in NumPy: python -m examples.smollm [PROMPT]"""

import sys
from typing import Any

import numpy as np

import fastact
from examples.common import QUERY_BLOCK_SIZE, Array, compare_with_numpy, load_model


class SmolLM:
    def __init__(self, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
        self.config, weights, self.tokenizer = load_model(name)
        self.weights = {
            k.removeprefix("model.").removesuffix(".weight"): v for k, v in weights.items()
        }
        self.layers = [f"layers.{i}" for i in range(self.config["num_hidden_layers"])]
        for layer in self.layers:
            for submodule, names in (("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"])):
                projections = [
                    self.weights.pop(f"{layer}.{submodule}.{name}_proj") for name in names
                ]
                self.weights[f"{layer}.{submodule}.in_proj"] = np.concatenate(projections)
        self.head_count = self.config["num_attention_heads"]
        self.kv_head_count = self.config["num_key_value_heads"]
        self.head_size = self.config["hidden_size"] // self.head_count

        # Rotary position embedding: each head becomes halves * cos + swapped halves * sin.
        frequencies = self.config["rope_theta"] ** -np.arange(0, 1, 2 / self.head_size)
        angles = (
            np.arange(self.config["max_position_embeddings"])[:, None, None, None] * frequencies
        )
        self.cos = np.cos(angles).astype(np.float32)
        self.sin = (np.sin(angles) * [[-1], [1]]).astype(np.float32)

    def allocate_cache(self, length: int) -> Array:
        """Returns an uninitialized KV cache for `length` tokens."""
        return np.empty(
            (len(self.layers), 2, self.kv_head_count, length, self.head_size), np.float32
        )

    def add_and_normalize(self, ops: Any, h: Array, residual: Array, name: str) -> Any:
        eps = self.config["rms_norm_eps"]
        return ops.rms_norm(
            h, self.weights[name], eps=eps, residual=residual, sum_out=residual, out=h
        )

    def apply_attention(self, ops: Any, h: Array, name: str, cache: Array, start: int) -> Any:
        token_count, end = len(h), start + len(h)
        qkv = (h @ self.weights[f"{name}.in_proj"].T).reshape(token_count, -1, self.head_size)
        qk = qkv[:, : -self.kv_head_count].reshape(token_count, -1, 2, self.head_size // 2)
        qk[...] = qk * self.cos[start:end] + qk[:, :, ::-1] * self.sin[start:end]
        new_kv = qkv[:, self.head_count :].reshape(token_count, 2, self.kv_head_count, -1)
        cache[:, :, start:end] = new_kv.transpose(1, 2, 0, 3)
        q, context = (
            array.reshape(token_count, self.kv_head_count, -1, self.head_size).transpose(1, 2, 0, 3)
            for array in (qkv[:, : self.head_count], h)
        )
        for block_start in range(0, token_count, QUERY_BLOCK_SIZE):
            rows = np.s_[:, :, block_start : block_start + QUERY_BLOCK_SIZE]
            k, v = cache[:, :, None, : min(start + block_start + QUERY_BLOCK_SIZE, end)]
            scores = q[rows] @ k.swapaxes(2, 3)
            probabilities = ops.softmax(scores, scale=self.head_size**-0.5, causal=True, out=scores)
            np.matmul(probabilities, v, out=context[rows])
        return h @ self.weights[f"{name}.o_proj"].T

    def apply_mlp(self, ops: Any, h: Array, name: str) -> Any:
        gate, up = (h @ self.weights[f"{name}.in_proj"].T).reshape(len(h), 2, -1).swapaxes(0, 1)
        return ops.swiglu(gate, up) @ self.weights[f"{name}.down_proj"].T

    def compute_next_logits(self, ops: Any, tokens: list[int], cache: Array, start: int = 0) -> Any:
        h = self.weights["embed_tokens"][tokens]
        residual = np.zeros_like(h)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            h = self.add_and_normalize(ops, h, residual, f"{layer}.input_layernorm")
            h = self.apply_attention(ops, h, f"{layer}.self_attn", layer_cache, start)
            h = self.add_and_normalize(ops, h, residual, f"{layer}.post_attention_layernorm")
            h = self.apply_mlp(ops, h, f"{layer}.mlp")
        return self.weights["embed_tokens"] @ self.add_and_normalize(
            ops, h[-1], residual[-1], "norm"
        )

    def generate_logits(self, ops: Any, tokens: list[int], max_new_tokens: int = 32) -> Array:
        """Decodes greedily and returns the logits of each new token."""
        cache, start = self.allocate_cache(len(tokens) + max_new_tokens), 0
        logits: list[Array] = []
        while len(logits) < max_new_tokens and tokens != [self.config["eos_token_id"]]:
            logits.append(self.compute_next_logits(ops, tokens, cache, start))
            start, tokens = start + len(tokens), [int(logits[-1].argmax())]
        return np.array(logits)

    def tokenize(self, question: str) -> list[int]:
        chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        return list(self.tokenizer.encode(chat).ids)


if __name__ == "__main__":
    model = SmolLM()
    prompt = model.tokenize(" ".join(sys.argv[1:]) or "What is the capital of France?")
    print(model.tokenizer.decode(model.generate_logits(fastact, prompt).argmax(-1).tolist()))
    compare_with_numpy("generation", lambda ops: model.generate_logits(ops, prompt))
    long_prompt, cache = (prompt * 1024)[:1024], model.allocate_cache(1024)
    compare_with_numpy(
        "1,024-token prefill", lambda ops: model.compute_next_logits(ops, long_prompt, cache)
    )
