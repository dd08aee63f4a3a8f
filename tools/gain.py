"""Times whole calls on torch's kernels and on ours, for the table in docs/pytorch.md.

python -m tools.gain
"""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn.torch as mt


class Workload(NamedTuple):
    title: str
    model: nn.Module
    shape: tuple[int, ...]  # of the input
    call: Callable[[Any, Tensor], Tensor] = lambda rnn, x: rnn(x)[0]
    has_inference: bool = True


def packed(rnn: nn.Module, x: Tensor) -> Any:
    T, B, _ = x.shape
    return rnn(pack_padded_sequence(x, torch.linspace(T, 5, B).long()))[0].data


def rollout(lstm: nn.LSTM, x: Tensor) -> Any:
    starts = x[..., 0] > 2
    if isinstance(lstm, mt.LSTM):
        return lstm(x, resets=starts)[0]
    h = c = x.new_zeros(1, x.shape[1], lstm.hidden_size)
    outputs = []
    for step, keep in zip(x.split(1), (~starts)[..., None].float(), strict=True):
        y, (h, c) = lstm(step, (h * keep, c * keep))
        outputs.append(y)
    return torch.cat(outputs)


def stream(lstm: nn.Module, x: Tensor) -> Any:
    state = None
    for step in x.split(1):
        y, state = lstm(step, state)
    return y


def cell_loop(cell: nn.Module, x: Tensor) -> Any:
    state = cell(x[0])
    for step in x[1:]:
        state = cell(step, state)
    return state[0]


def with_head(model: nn.ModuleList, x: Tensor) -> Any:
    return model[1](model[0](x)[0]).logsumexp(-1)


def penalty(lstm: nn.Module, x: Tensor) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(lstm(x)[0].sum(), x, create_graph=True)[0].square()


def workloads() -> list[Workload]:
    tagger = nn.LSTM(100, 200, 2, bidirectional=True)
    language_model = nn.ModuleList([nn.LSTM(128, 128), nn.Linear(128, 10_000)])
    return [
        Workload("RNN", nn.RNN(8, 32), (100, 32, 8)),
        Workload("GRU", nn.GRU(8, 64), (200, 32, 8)),
        Workload("LSTM", nn.LSTM(32, 128), (100, 32, 32)),
        Workload("Packed bidirectional LSTM, two layers", tagger, (40, 32, 100), packed),
        Workload("LSTM rollout with episode starts", nn.LSTM(64, 256), (128, 8, 64), rollout),
        Workload("LSTM, one call a step", nn.LSTM(64, 128), (30, 1, 64), stream),
        Workload("Wide LSTM", nn.LSTM(1024, 1024), (20, 32, 1024)),
        Workload("Python loop over LSTMCell", nn.LSTMCell(64, 128), (30, 16, 64), cell_loop),
        Workload("LSTM under a 10,000-word softmax", language_model, (35, 20, 128), with_head),
        Workload("LSTM with a gradient penalty", nn.LSTM(32, 128), (50, 16, 32), penalty, False),
    ]


def ratios(work: Workload, training: bool, seconds: float) -> list[float]:
    """Torch's time over that with `convert` and with `install`: medians of alternating rounds."""
    x, converted = torch.randn(work.shape), mt.convert(copy.deepcopy(work.model))

    def timed(model: nn.Module, context: Callable[[], Any] = contextlib.nullcontext) -> float:
        with context(), torch.set_grad_enabled(training):
            for _ in range(2):  # the first call brings the weights into the cache
                model.zero_grad()
                start = time.process_time()
                result = work.call(model, x)
                if training:
                    result.sum().backward()
                elapsed = time.process_time() - start
        return elapsed

    timed(converted)  # compiles
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        theirs = timed(work.model)
        rounds.append((theirs / timed(converted), theirs / timed(work.model, mt.install)))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


@click.command()
@click.option("--seconds", default=3.0, show_default=True, help="For each workload and pass.")
def main(seconds: float) -> None:
    """Print torch's time over ours: inference and training with convert, then with install."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # so that CPU time, which other programs disturb less, is a fair clock
    click.echo(f"torch {torch.__version__}, one thread")
    for work in workloads():
        inference = ratios(work, False, seconds) if work.has_inference else [None, None]
        pairs = zip(inference, ratios(work, True, seconds), strict=True)
        figures = ["" if ratio is None else f"{ratio:.1f}x" for pair in pairs for ratio in pair]
        click.echo(f"| {' | '.join([work.title, str(work.shape), *figures])} |")


if __name__ == "__main__":
    main()
