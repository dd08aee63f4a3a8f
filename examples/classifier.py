"""Train a bidirectional classifier with Adam, beside torch.nn.LSTM from the same seed.

python examples/classifier.py
torchrun --standalone --nproc-per-node 2 examples/classifier.py
"""

import copy
from collections.abc import Iterator
from pathlib import Path

import click
import torch
import torch.distributed as dist
from torch import Tensor, nn

import metalrnn as mr
import metalrnn.torch as mt

VOCABULARY, CLASSES = 32, 4
LENGTH, BATCH, WIDTH, HIDDEN = 48, 32, 32, 64


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, HIDDEN, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * HIDDEN, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        """From tokens (B, T) to scores (B, CLASSES)."""
        y, _ = self.lstm(self.embedding(tokens))
        scores: Tensor = self.head(y.amax(dim=1))
        return scores


def batches(steps: int, length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Random tokens with one 0 a row. The label is the parity of that token's two neighbours."""
    generator, rows = torch.Generator().manual_seed(1), torch.arange(BATCH)
    for _ in range(steps):
        tokens = torch.randint(1, VOCABULARY, (BATCH, length), generator=generator)
        mark = torch.randint(1, length - 1, (BATCH,), generator=generator)
        tokens[rows, mark] = 0
        yield tokens, tokens[rows, mark - 1] % 2 * 2 + tokens[rows, mark + 1] % 2


def train(model: nn.Module, steps: int, length: int = LENGTH) -> Iterator[float]:
    """Yield each step's loss. Under torchrun, every process takes a share of each batch."""
    rank, processes = 0, 1
    if dist.is_initialized():
        rank, processes = dist.get_rank(), dist.get_world_size()
        model = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for tokens, labels in batches(steps, length):
        optimiser.zero_grad()
        scores = model(tokens[rank::processes])
        loss = nn.functional.cross_entropy(scores, labels[rank::processes], reduction="sum") / BATCH
        (loss * processes).backward()  # DistributedDataParallel averages, and we want the sum
        optimiser.step()
        loss = loss.detach()
        if processes > 1:
            dist.all_reduce(loss)
        yield loss.item()


@click.command()
@click.option("--steps", type=click.IntRange(min=1), default=150, show_default=True)
@click.option("--length", type=click.IntRange(min=3), default=LENGTH, show_default=True)
@click.option("--backend", type=click.Choice(mr.devices()), help="Where the LSTM runs.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the weights and the last step's gradients here.",
)
def main(steps: int, length: int, backend: str | None, save: Path | None) -> None:
    """Print the loss of the converted model and of the plain one."""
    if save and not save.parent.is_dir():
        raise click.BadParameter(f"there is no folder {save.parent}", param_hint="--save")
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    speaks = not dist.is_initialized() or dist.get_rank() == 0

    torch.manual_seed(0)
    plain = Classifier()
    model = mt.convert(copy.deepcopy(plain), backend=backend)  # the one line about metalrnn

    curves = zip(train(model, steps, length), train(plain, steps, length), strict=True)
    for step, (ours, theirs) in enumerate(curves, start=1):
        if speaks and (step % 10 == 0 or step in (1, steps)):
            click.echo(f"step {step:4}   metalrnn {ours:.4f}   torch.nn {theirs:.4f}")
    if speaks and save:
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.save({"weights": model.state_dict(), "gradients": gradients}, save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
