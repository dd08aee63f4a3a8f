"""The demo's training loop, and its check of the trained weights on each device."""

from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import metalrnn as mr
from metalrnn import refimpl
from metalrnn._tools.demo.model import Adam, CharModel, Codes
from metalrnn._tools.demo.text import Corpus
from metalrnn.backend import accuracy

PEAK_RATE = 0.01


class Sizes(NamedTuple):
    window: int  # characters a row
    batch: int
    scored: int  # the most held-out characters that are scored
    sample: int


USUAL = Sizes(window=64, batch=32, scored=32768, sample=400)
# The emulator checks every memory access, and would take many seconds for one usual step.
EMULATED = Sizes(window=8, batch=2, scored=128, sample=24)


def spread_windows(codes: Codes, total: int) -> Codes:
    """(T + 1, B) windows, evenly spaced and not overlapping, over at most `total` characters."""
    T = min(128, total, len(codes) - 1)
    starts = np.linspace(0, len(codes) - 1 - T, min(total, len(codes) - 1) // T, dtype=np.intp)
    return _windows(codes, starts, T)


def _windows(codes: Codes, starts: Codes, T: int) -> Codes:
    return np.stack([codes[start : start + T + 1] for start in starts], axis=1)


def train(
    model: CharModel, corpus: Corpus, steps: int, sizes: Sizes, rng: np.random.Generator
) -> int:
    """Leave the model with the weights that validated best, and return their step.

    On a short text the model overfits long before the last step.
    """
    adam, codes = Adam(model.weights), corpus.training
    T = min(sizes.window, len(codes) - 1)
    validation = spread_windows(corpus.validation, sizes.scored // 8)
    best_loss, best_step, best_weights = np.inf, 0, model.weights
    with tqdm(range(1, steps + 1), desc="training", unit="step", mininterval=0.5) as bar:
        for step in bar:
            starts = rng.integers(len(codes) - T, size=sizes.batch)
            loss, gradients = model.loss_and_gradients(_windows(codes, starts, T), step)
            rate = PEAK_RATE * min(1.0, 2 * (1 - (step - 1) / steps))
            model.load(adam.step(model.weights, gradients, rate))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if step % (5 if step < 100 else 25) == 0 or step == steps:
                score = model.loss(validation)
                if score < best_loss:
                    best_loss, best_step, best_weights = score, step, model.weights
    model.load(best_weights)
    return best_step


def device_errors(model: CharModel, codes: Codes, device: str) -> tuple[float, float]:
    """The worst error of the outputs, and of the gradients, against the golden reference."""
    weights, x = model.lstm.state_dict(), model.embed(codes[:24].reshape(2, 12).T)
    want_y, want_state = refimpl.lstm_forward(weights, x)
    want = refimpl.lstm_backward(weights, x, grad_y=want_y)

    lstm = mr.LSTM.from_state_dict(weights, device=device)
    y, state, tape = lstm.forward(x)
    got = lstm.backward(tape, want_y)
    outputs = map(accuracy.error, (y, *state), (want_y, *want_state))
    gradients = [accuracy.error(got.weights[name], want.weights[name]) for name in weights]
    gradients.append(accuracy.error(got.x, want.x))
    return float(np.max(list(outputs))), float(np.max(gradients))  # np.max keeps a NaN
