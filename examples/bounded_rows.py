"""Train a linear classifier on the rows that `nonzero` picks, without reading their number back.

    python examples/bounded_rows.py [DEVICE]

79 of the 80 rows have a label. The other is all NaN, and must not reach the loss or a gradient.
"""

import sys

import numpy as np

import metalrnn as mr

ROWS, FEATURES = 80, 10
STEPS, LEARNING_RATE = 50, 0.5


def make_data(unlabelled: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features (80, 10), labels (80, 1), and the mask of the rows that have a label."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((ROWS, FEATURES), np.float32)
    labels = (features @ rng.standard_normal((FEATURES, 1)) > 0.5).astype(np.float32)
    features[unlabelled] = labels[unlabelled] = np.nan
    return features, labels, ~np.isnan(labels[:, 0])


def train(features: mr.Tensor, labels: mr.Tensor, mask: mr.Tensor) -> tuple[mr.Tensor, ...]:
    """Gradient descent from zero. Returns the weights, the bias and each step's loss."""
    (rows,) = mr.nonzero(mask)
    x, target = mr.take(features, rows, axis=0), mr.take(labels, rows, axis=0)  # (<=80, ...)
    weights = mr.zeros((FEATURES, 1), device=x.device)
    bias = mr.zeros(1, device=x.device)
    losses = []
    for _ in range(STEPS):
        p = mr.sigmoid(x @ weights + bias)
        losses.append(mr.binary_cross_entropy(p, target))
        grad_logits = mr.sigmoid_backward(mr.binary_cross_entropy_backward(p, target), p)
        weights -= LEARNING_RATE * (x.T @ grad_logits)
        bias -= LEARNING_RATE * mr.sum(grad_logits, axis=0)
    return weights, bias, mr.stack(losses)


def main(device: str = "auto") -> None:
    for unlabelled in ([17], [3, 40, 41, 79]):
        features, labels, mask = (mr.asarray(array, device) for array in make_data(unlabelled))
        with mr.profile() as counts:
            _, _, losses = train(features, labels, mask)
        print(
            f"{int(mr.sum(mask))} of {ROWS} rows on {mask.device}: "
            f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, {counts.launches} launches, "
            f"{counts.compiles} compiles, {counts.readbacks} readbacks"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
