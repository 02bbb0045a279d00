"""The example models in eager PyTorch, with the same weights, rotary tables and KV cache."""

from typing import Any

import torch
from torch.nn import functional

from examples.common import Array
from examples.minilm import MiniLM
from examples.smollm import SmolLM


class EagerMiniLM(MiniLM):
    def __init__(self, model: MiniLM) -> None:
        vars(self).update(vars(model))
        self.tensors = {name: torch.from_numpy(array) for name, array in model.weights.items()}

    def get_parameters(self, name: str) -> list[Any]:
        return [self.tensors[f"{name}.{part}"] for part in ("weight", "bias")]

    def apply_linear(self, x: Any, name: str) -> Any:
        return functional.linear(x, *self.get_parameters(name))

    def add_and_normalize(self, ops: Any, h: Any, residual: Any, name: str) -> Any:
        h = torch.as_tensor(h).add_(torch.as_tensor(residual))
        weight, bias = self.get_parameters(f"{name}.LayerNorm")
        return torch.layer_norm(h, h.shape[-1:], weight, bias, self.config["layer_norm_eps"])

    def apply_layer(self, ops: Any, x: Any, attention_mask: Array, name: str) -> Any:
        q, k, v = (
            self.apply_linear(x, f"{name}.attention.self.{part}")
            .view(*attention_mask.shape, self.config["num_attention_heads"], -1)
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        h = functional.scaled_dot_product_attention(
            q, k, v, torch.from_numpy(attention_mask[:, None, None])
        )
        h = self.apply_linear(h.transpose(1, 2).reshape(x.shape), f"{name}.attention.output.dense")
        x = self.add_and_normalize(ops, h, x, f"{name}.attention.output")
        h = functional.gelu(self.apply_linear(x, f"{name}.intermediate.dense"))
        return self.add_and_normalize(
            ops, self.apply_linear(h, f"{name}.output.dense"), x, f"{name}.output"
        )


class EagerSmolLM(SmolLM):
    def __init__(self, model: SmolLM) -> None:
        vars(self).update(vars(model))
        self.tensors = {name: torch.from_numpy(array) for name, array in model.weights.items()}

    def compute_next_logits(self, ops: Any, tokens: list[int], cache: Array, start: int = 0) -> Any:
        """Supports more than one token only at `start` == 0."""
        weights, token_count, end = self.tensors, len(tokens), start + len(tokens)
        cos, sin = (torch.from_numpy(table[start:end]) for table in (self.cos, self.sin))

        def apply_rms_norm(x: Any, name: str) -> Any:
            return torch.rms_norm(x, x.shape[-1:], weights[name], self.config["rms_norm_eps"])

        x = weights["embed_tokens"][tokens]
        for name, layer_cache in zip(self.layers, torch.from_numpy(cache), strict=True):
            h = functional.linear(
                apply_rms_norm(x, f"{name}.input_layernorm"), weights[f"{name}.self_attn.in_proj"]
            )
            qkv = h.view(token_count, -1, self.head_size)
            qk = qkv[:, : -self.kv_head_count].unflatten(2, (2, -1))
            torch.addcmul(qk * cos, qk.flip(2), sin, out=qk)
            layer_cache[:, :, start:end] = (
                qkv[:, self.head_count :].unflatten(1, (2, -1)).permute(1, 2, 0, 3)
            )
            q, (k, v) = (
                qkv[None, :, : self.head_count].transpose(1, 2),
                layer_cache[:, None, :, :end],
            )
            h = functional.scaled_dot_product_attention(
                q, k, v, is_causal=token_count > 1, enable_gqa=True
            )
            x.addmm_(h.transpose(1, 2).reshape(x.shape), weights[f"{name}.self_attn.o_proj"].T)
            h = apply_rms_norm(x, f"{name}.post_attention_layernorm")
            gate, up = functional.linear(h, weights[f"{name}.mlp.in_proj"]).chunk(2, 1)
            x.addmm_(functional.silu(gate).mul_(up), weights[f"{name}.mlp.down_proj"].T)
        return (weights["embed_tokens"] @ apply_rms_norm(x[-1], "norm")).numpy()
