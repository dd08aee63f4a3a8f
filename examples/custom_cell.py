"""Train a cell that torch lacks on real text, fused and as a Python loop, and plot both curves.

python examples/custom_cell.py
"""

import copy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import click
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import metalrnn as mr
import metalrnn.torch as mt

BYTES, WIDTH, HIDDEN, BATCH, DROPOUT = 256, 32, 96, 16, 0.1

Curve = list[tuple[float, float]]  # after each step: the seconds so far, and the loss


class NormedGRUCell(nn.Module):
    """A GRU with layer norm, and with recurrent dropout by one mask for all steps."""

    def __init__(self) -> None:
        super().__init__()
        self.from_x = nn.Sequential(nn.Linear(WIDTH, 3 * HIDDEN), nn.LayerNorm(3 * HIDDEN))
        self.from_h = nn.Sequential(nn.Linear(HIDDEN, 3 * HIDDEN), nn.LayerNorm(3 * HIDDEN))

    def forward(self, x: Tensor, h: Tensor, mask: Tensor) -> Tensor:
        x_reset, x_keep, x_new = self.from_x(x).chunk(3, 1)
        h_reset, h_keep, h_new = self.from_h(h * mask).chunk(3, 1)
        new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
        return torch.lerp(new, h, torch.sigmoid(x_keep + h_keep))


class Loop(nn.Module):
    """What `mt.Scan` replaces."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, h: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return torch.stack([h := self.cell(step, h, mask) for step in x.unbind()]), h


class LanguageModel(nn.Module):
    def __init__(self, recurrence: Callable[[nn.Module], nn.Module]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(BYTES, WIDTH), nn.Linear(HIDDEN, BYTES)
        self.rnn = recurrence(NormedGRUCell())

    def forward(self, windows: Tensor) -> Tensor:
        """The loss in predicting each byte of (T + 1, B) from those before it."""
        mask = F.dropout(torch.ones(BATCH, HIDDEN), DROPOUT)
        y, _ = self.rnn(self.embedding(windows[:-1]), torch.zeros(BATCH, HIDDEN), mask)
        return F.cross_entropy(self.head(y).flatten(0, 1), windows[1:].flatten())


def batches(steps: int, length: int) -> Iterator[Tensor]:
    """Random windows of Python's help topics."""
    text = torch.tensor([*"".join(topics.values()).encode()])
    windows = text.unfold(0, length + 1, 1)
    for _ in range(steps):
        yield windows[torch.randint(len(windows), (BATCH,))].T


def train(model: nn.Module, steps: int, length: int) -> Curve:
    """The clock starts after a first call, which compiles."""
    copy.deepcopy(model)(next(batches(1, length))).backward()
    torch.manual_seed(1)
    optimiser, curve = torch.optim.Adam(model.parameters(), lr=0.005), []
    start = time.perf_counter()
    for windows in batches(steps, length):
        optimiser.zero_grad()
        loss = model(windows)
        loss.backward()
        optimiser.step()
        curve.append((time.perf_counter() - start, loss.item()))
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), label=name)
    axes.set(xlabel="seconds", ylabel="training loss, in nats a byte", title="Layer-norm GRU")
    axes.legend()
    figure.savefig(path, format="png")


@click.command()
@click.option("--steps", type=click.IntRange(min=1), default=200, show_default=True)
@click.option("--length", type=click.IntRange(1, 10_000), default=128, show_default=True)
@click.option("--backend", type=click.Choice(mr.devices()), help="Where the fused cell runs.")
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), default="cell.png", show_default=True
)
def main(steps: int, length: int, backend: str | None, out: Path) -> None:
    """Train the same model twice, and plot each loss against time."""
    if not out.parent.is_dir():
        raise click.BadParameter(f"there is no folder {out.parent}", param_hint="--out")
    fused = LanguageModel(lambda cell: mt.Scan(cell, backend=backend))  # the line about metalrnn
    curves = {}
    for name, model in ("mt.Scan", fused), ("Python loop", LanguageModel(Loop)):
        curves[name] = curve = train(model, steps, length)
        click.echo(
            f"{name:12} loss {curve[0][1]:.3f} to {curve[-1][1]:.3f} in {curve[-1][0]:.1f} s"
        )
    plot(curves, out)
    click.echo(f"Both curves are in {out}.")


if __name__ == "__main__":
    main()
