"""Evaluate a recurrent policy on a rollout in which episodes start midway.

The usual way is a Python loop that zeroes the state before each step. `resets=` makes it one call.

python examples/rollout.py
"""

import copy
import timeit
from collections.abc import Callable

import click
import torch
from torch import Tensor, nn

import metalrnn as mr
import metalrnn.torch as mt

State = tuple[Tensor, Tensor]


def step_by_step(lstm: nn.Module, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
    """x is (T, B, I), and starts (T, B) is true at the first step of each episode."""
    outputs = []
    for step, keep in zip(x.split(1), (~starts)[..., None].float(), strict=True):
        y, state = lstm(step, (state[0] * keep, state[1] * keep))
        outputs.append(y)
    return torch.cat(outputs), state


def at_once(lstm: nn.Module, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
    y, state = lstm(x, state, resets=starts)
    return y, state


def milliseconds(call: Callable[[], object]) -> float:
    return 1000 * min(timeit.repeat(call, number=1, repeat=5))


@click.command()
@click.option("--steps", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--environments", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--width", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--backend", type=click.Choice(mr.devices()), help="Where the LSTM runs.")
@torch.no_grad()
def main(steps: int, environments: int, width: int, backend: str | None) -> None:
    """Compare the two ways, in their results and their time."""
    torch.manual_seed(0)
    plain, actor = nn.LSTM(width, width), nn.Linear(width, 4)
    converted = mt.convert(copy.deepcopy(plain), backend=backend)
    observations = torch.randn(steps, environments, width)
    state = torch.randn(1, environments, width), torch.randn(1, environments, width)
    starts = torch.rand(steps, environments) < 0.05

    def loop() -> Tensor:
        return torch.softmax(actor(step_by_step(plain, observations, state, starts)[0]), dim=-1)

    def one_call() -> Tensor:
        return torch.softmax(actor(at_once(converted, observations, state, starts)[0]), dim=-1)

    difference = (loop() - one_call()).abs().max()
    click.echo(f"episode starts: {starts.sum()}")
    click.echo(f"largest difference in an action's probability: {difference:.1e}")
    click.echo(f"loop over torch.nn.LSTM: {milliseconds(loop):.2f} ms")
    click.echo(f"one call with resets=: {milliseconds(one_call):.2f} ms")


if __name__ == "__main__":
    main()
