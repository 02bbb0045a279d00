"""Trains a classifier and its PReLU slopes on three spirals: python -m examples.train_prelu"""

import numpy as np

import fastact

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    radius, labels = rng.uniform(0.1, 1, 600), np.arange(600) % 3
    angle = 4 * radius + 2 * np.pi / 3 * labels + rng.normal(0, 0.15, 600)
    x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    dlog_p = -np.eye(3)[labels] / len(x)  # gradient of the mean negative log-likelihood

    w1, bias, w2 = rng.normal(0, 1, (2, 64)), rng.normal(0, 0.5, 64), rng.normal(0, 0.1, (64, 3))
    slopes = np.full(64, 0.25)
    for step in range(1001):
        z = x @ w1 + bias
        h = fastact.prelu(z, slopes)
        logits = h @ w2
        if step % 200 == 0:
            loss = (fastact.log_softmax(logits) * dlog_p).sum()
            accuracy = (logits.argmax(1) == labels).mean()
            print(f"step {step:4}: loss {loss:.3f}, accuracy {accuracy:.0%}")

        dlogits = fastact.log_softmax.backward(logits, dlog_p)
        dh = dlogits @ w2.T
        dz = fastact.prelu.backward(z, dh, slopes)
        slopes -= 0.3 * fastact.prelu.weight_grad(z, dh, slopes)
        w2 -= 0.3 * h.T @ dlogits
        w1 -= 0.3 * x.T @ dz
        bias -= 0.3 * dz.sum(0)
    print(f"PReLU slopes: initially 0.25, now in [{slopes.min():.2f}, {slopes.max():.2f}]")
