"""An embedding, a 2-layer LSTM and a softmax, trained with Adam. Only the LSTM is metalrnn's."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import metalrnn as mr

EMBEDDING, HIDDEN, LAYERS, DROPOUT = 32, 128, 2, 0.1

Codes: TypeAlias = NDArray[np.intp]
Named: TypeAlias = dict[str, NDArray[Any]]


class CharModel:
    """Windows are (T + 1, B) character numbers: each row of them predicts the next."""

    def __init__(self, alphabet_size: int, device: str, rng: np.random.Generator) -> None:
        self.lstm = mr.LSTM(EMBEDDING, HIDDEN, LAYERS, dropout=DROPOUT, device=device, seed=0)
        self._lstm_names = list(self.lstm.state_dict())
        self.weights: Named = self.lstm.state_dict() | {
            "embedding": rng.standard_normal((alphabet_size, EMBEDDING), np.float32),
            "head": rng.standard_normal((HIDDEN, alphabet_size), np.float32) / HIDDEN**0.5,
            "head_bias": np.zeros(alphabet_size, np.float32),
        }

    def load(self, weights: Named) -> None:
        self.weights = weights
        self.lstm.load_state_dict({name: weights[name] for name in self._lstm_names})

    def embed(self, codes: Codes) -> NDArray[Any]:
        return self.weights["embedding"][codes]

    def loss(self, windows: Codes) -> float:
        y, _ = self.lstm(self.embed(windows[:-1]))
        return _cross_entropy(self._predict(y), windows[1:].ravel())

    def loss_and_gradients(self, windows: Codes, seed: int) -> tuple[float, Named]:
        inputs, targets = windows[:-1], windows[1:].ravel()
        y, _, tape = self.lstm.forward(self.embed(inputs), seed=seed)
        p = self._predict(y)
        loss = _cross_entropy(p, targets)

        p[np.arange(len(p)), targets] -= 1
        grad_logits = p / len(p)
        g = self.lstm.backward(tape, (grad_logits @ self.weights["head"].T).reshape(y.shape))
        grad_embedding = np.zeros_like(self.weights["embedding"])
        np.add.at(grad_embedding, inputs, g.x)
        return loss, g.weights | {
            "embedding": grad_embedding,
            "head": y.reshape(-1, HIDDEN).T @ grad_logits,
            "head_bias": grad_logits.sum(axis=0),
        }

    def sample(self, prompt: Codes, length: int, rng: np.random.Generator) -> list[int]:
        """Continue the prompt, one character a call with the state carried."""
        codes: list[int] = []
        y, state = self.lstm(self.embed(prompt))
        for _ in range(length):
            p = self._predict(y[-1], temperature=0.6)[0].astype(np.float64)
            codes.append(int(rng.choice(len(p), p=p / p.sum())))
            y, state = self.lstm(self.embed(np.array(codes[-1:])), state)
        return codes

    def _predict(self, y: NDArray[Any], temperature: float = 1.0) -> NDArray[Any]:
        """(positions, alphabet) probabilities."""
        logits = y.reshape(-1, HIDDEN) @ self.weights["head"] + self.weights["head_bias"]
        p: NDArray[Any] = np.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
        p /= p.sum(axis=1, keepdims=True)
        return p


class Adam:
    def __init__(self, weights: Named) -> None:
        self._mean = {name: np.zeros_like(w) for name, w in weights.items()}
        self._square = {name: np.zeros_like(w) for name, w in weights.items()}
        self._steps = 0

    def step(self, weights: Named, gradients: Named, rate: float) -> Named:
        """The new weights. The old ones are left as they are."""
        self._steps += 1
        rate *= (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        updated = {}
        for name, gradient in gradients.items():
            mean, square = self._mean[name], self._square[name]
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient * gradient - square)
            updated[name] = weights[name] - rate * mean / (np.sqrt(square) + 1e-8)
        return updated


def bigram_loss(training: Codes, windows: Codes, alphabet_size: int) -> float:
    """The baseline: counts of pairs, smoothed towards each character's own frequency."""
    pairs = np.bincount(training[:-1] * alphabet_size + training[1:], minlength=alphabet_size**2)
    pairs = pairs.reshape(alphabet_size, alphabet_size)
    singles = pairs.sum(axis=0) + 1
    p = (pairs + singles / singles.sum()) / (pairs.sum(axis=1, keepdims=True) + 1)
    return float(-np.log(p[windows[:-1], windows[1:]]).mean())


def _cross_entropy(p: NDArray[Any], targets: Codes) -> float:
    return float(-np.log(np.maximum(p[np.arange(len(p)), targets], 1e-30)).mean())
