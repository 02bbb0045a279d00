"""Sentence embeddings with MiniLM in NumPy: python -m examples.minilm"""

from typing import Any

import numpy as np

import fastact
from examples.common import QUERY_BLOCK_SIZE, Array, compare_with_numpy, load_model

SENTENCES = [
    "A cat is sleeping on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
    "The central bank has made borrowing more expensive.",
]


class MiniLM:
    def __init__(self, name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
        self.config, self.weights, self.tokenizer = load_model(name)

    def apply_linear(self, x: Array, name: str) -> Any:
        y = x @ self.weights[f"{name}.weight"].T
        return np.add(y, self.weights[f"{name}.bias"], out=y)

    def add_and_normalize(self, ops: Any, h: Array, residual: Array, name: str) -> Any:
        weight, bias = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        eps = self.config["layer_norm_eps"]
        return ops.layer_norm(h, weight, bias, eps=eps, residual=residual, out=h)

    def apply_attention(self, ops: Any, x: Array, attention_mask: Array, name: str) -> Any:
        context, head_count = np.empty_like(x), self.config["num_attention_heads"]
        projected = [
            self.apply_linear(x, f"{name}.self.{part}") for part in ("query", "key", "value")
        ]
        q, k, v, out = (
            array.reshape(*attention_mask.shape, head_count, -1).swapaxes(1, 2)
            for array in [*projected, context]
        )
        for i in range(len(attention_mask)):
            for block_start in range(0, attention_mask.shape[1], QUERY_BLOCK_SIZE):
                rows = np.s_[i, :, block_start : block_start + QUERY_BLOCK_SIZE]
                scores = q[rows] @ k[i].swapaxes(1, 2)
                probabilities = ops.softmax(
                    scores, scale=q.shape[3] ** -0.5, mask=attention_mask[i], out=scores
                )
                np.matmul(probabilities, v[i], out=out[rows])
        return self.apply_linear(context, f"{name}.output.dense")

    def apply_layer(self, ops: Any, x: Array, attention_mask: Array, name: str) -> Any:
        h = self.apply_attention(ops, x, attention_mask, f"{name}.attention")
        x = self.add_and_normalize(ops, h, x, f"{name}.attention.output")
        h = x @ self.weights[f"{name}.intermediate.dense.weight"].T
        h = ops.gelu(h, bias=self.weights[f"{name}.intermediate.dense.bias"], out=h)
        return self.add_and_normalize(
            ops, self.apply_linear(h, f"{name}.output.dense"), x, f"{name}.output"
        )

    def tokenize(self, sentences: list[str]) -> Array:
        sequences = [self.tokenizer.encode(sentence).ids for sentence in sentences]
        return np.array(
            [np.pad(ids, (0, max(map(len, sequences)) - len(ids))) for ids in sequences]
        )

    def embed_sentences(self, ops: Any, sentences: list[str]) -> Any:
        ids = self.tokenize(sentences)
        attention_mask = ids != self.config["pad_token_id"]
        position_embeddings = (
            self.weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
            + self.weights["embeddings.token_type_embeddings.weight"][0]
        )
        x = self.weights["embeddings.word_embeddings.weight"][ids]
        x = self.add_and_normalize(ops, x, position_embeddings, "embeddings").reshape(ids.size, -1)
        for i in range(self.config["num_hidden_layers"]):
            x = self.apply_layer(ops, x, attention_mask, f"encoder.layer.{i}")
        pooled = np.asarray(x).reshape(*ids.shape, -1).sum(1, where=attention_mask[..., None])
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


PASSAGES = [" ".join(SENTENCES * repeats) for repeats in (1, 2, 3, 4) * 2]

if __name__ == "__main__":
    model = MiniLM()
    embeddings = model.embed_sentences(fastact, SENTENCES)
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        print(*(f"{value:5.2f}" for value in similarities), sentence)
    compare_with_numpy(
        "8 passages of up to 128 tokens", lambda ops: model.embed_sentences(ops, PASSAGES)
    )
