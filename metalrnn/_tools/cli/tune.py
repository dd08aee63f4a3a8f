"""`metalrnn tune`."""

import sys
import time
from typing import cast

import click
from tqdm import tqdm

from metalrnn._tools.cli._common import announcing_compiles, open_device
from metalrnn.backend import registry
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import tune_launchers
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.gpu.tune import Tuner


@click.command()
@click.option("--device", default="auto", help="What to tune.  [default: a GPU, or else cpu]")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=120,
    show_default=True,
    help="On a GPU, start no further size after this long. The smallest come first.",
)
def command(device: str, seconds: float) -> None:
    """Time the kernel variants on this machine, and keep the winners for later runs.

    On a Mac with both launchers it first times those, and "auto" then takes the faster one.
    """
    target = open_device(device)
    try:
        with announcing_compiles():
            # First, since metalcompute gets slower with every launch.
            if target.name in registry.METALS and (winner := _tune_launchers()):
                target = open_device(winner) if device == "auto" else target
            click.echo(f"Tuning {target.name}: {target.description}")
            if isinstance(target, GpuDevice):
                _tune_gpu(target, seconds)
            else:
                _tune_cpu()
    except (DeviceError, MemoryError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _tune_launchers() -> str | None:
    try:
        standard, direct = (cast(GpuDevice, registry.get(name)) for name in registry.METALS)
    except DeviceError:  # so there is nothing to choose
        return None
    timing = tune_launchers.compare(standard, direct)
    if timing:
        click.echo(_line(*timing))
    return timing.winner if timing else None


def _tune_gpu(device: GpuDevice, seconds: float) -> None:
    tuner, deadline, winners = Tuner(device), time.monotonic() + seconds, {}
    problems = tuner.problems()
    for problem in tqdm(problems, unit="size", leave=False, disable=None):
        if timing := tuner.time(problem):
            winners[timing.problem] = timing.winner
            tqdm.write(_line(*timing))
        if time.monotonic() > deadline:
            break
    place = device.chooser.retune(winners)
    click.echo(
        f"Stored the winners for {len(winners)} of {len(problems)} classes of size in {place}"
    )
    for name, cause in tuner.failures.items():
        click.echo(f"Left out {name}: {cause}", err=True)
    if tuner.failures:
        sys.exit(1)


def _tune_cpu() -> None:
    from metalrnn.backend.cpu.tune import tune  # imports numba, which a GPU can do without

    for timing in tune(lambda steps: tqdm(steps, leave=False, disable=None)):
        click.echo(_line(*timing))


def _line(problem: str, seconds: dict[str, float], winner: str) -> str:
    others = [time for name, time in seconds.items() if name != winner]
    lead = f", {min(others) / seconds[winner]:.2f}x as fast as the next" if others else ""
    return f"{problem}: {winner} in {1e6 * seconds[winner]:,.0f} us{lead}"
