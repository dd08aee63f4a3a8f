"""`metalrnn bench`."""

import os
import re
import sys
from unittest import mock

import click
from tqdm import tqdm

from metalrnn._tools.bench import machine, plan, suites
from metalrnn._tools.bench.cases import Case
from metalrnn._tools.bench.measure import ROUNDS, Meter
from metalrnn._tools.bench.report import Report, Table
from metalrnn._tools.bench.workers import WorkerError, Workers
from metalrnn._tools.cli._common import Unusable, open_device
from metalrnn.backend.launchers.cuda import LIKE_VARIABLE
from metalrnn.backend.registry import METALS
from metalrnn.backend.resources import memory

_LEGEND = (
    "mr is metalrnn, mt is metalrnn.torch, mm is metalrnn.mlx. "
    "A ratio above 1 means that we are faster."
)


def _parse_shape(text: str) -> Case:
    if text in plan.CASES:
        return plan.CASES[text]
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*){3}(,[1-9]\d*(,[12])?)?", text):
        raise click.BadParameter(
            f"expected T,B,I,H[,LAYERS[,1 or 2 DIRECTIONS]] or one of {', '.join(plan.CASES)}; "
            f"got {text!r}"
        )
    T, B, I, H, layers, directions = [*map(int, text.split(",")), 1, 1][:6]
    # All libraries hold the case at once, each with its weights, activations and gradients.
    floats = layers * directions * (4 * H * (I + 2 * H) + T * B * (I + 4 * H))
    if (nbytes := 16 * 4 * floats) > memory.PHYSICAL_BYTES:
        raise click.BadParameter(str(memory.too_large(f"comparing on {text}", nbytes)))
    return Case(text, T, B, I, H, layers, directions)


@click.command()
@click.option("--device", default="auto", help="Where to run.  [default: a GPU, or else cpu]")
@click.option(
    "--like",
    type=click.Choice(METALS),
    help="On cuda: choose kernels with this launcher's costs, and use no CUDA graph.",
)
@click.option(
    "--suite",
    "suite_names",
    type=click.Choice([*plan.SUITES, "all"]),
    multiple=True,
    default=["shapes"],
    show_default=True,
    help="What to measure (repeatable).",
)
@click.option(
    "--shape",
    "shapes",
    metavar="SHAPE",
    multiple=True,
    callback=lambda context, option, texts: tuple(map(_parse_shape, texts)),
    help="Only this named shape, or T,B,I,H[,LAYERS[,DIRECTIONS]] (repeatable).",
)
@click.option("--task", type=click.Choice(plan.TASKS), help="Only this one of the two.")
@click.option(
    "--library",
    "libraries",
    type=click.Choice(plan.LIBRARY_NAMES),
    metavar="NAME",
    multiple=True,
    help="Only the library of this column, such as mr, mt, torch or ORT (repeatable).",
)
@click.option(
    "--rounds",
    type=click.IntRange(min=1),
    default=ROUNDS,
    show_default=True,
    help="How many turns each library gets on each shape.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(
    device: str,
    like: str | None,
    suite_names: tuple[str, ...],
    shapes: tuple[Case, ...],
    task: plan.Task | None,
    libraries: tuple[str, ...],
    rounds: int,
    as_json: bool,
) -> None:
    """Compare speed with the other libraries that are installed.

    Exits with 1 if a library failed, or if two gave different results.
    """
    opened = open_device(device)
    device = opened.name
    if like and device != "cuda":
        raise Unusable(f"--like needs --device cuda, got {device!r}")
    tasks = (task,) if task else plan.TASKS
    chosen = _suites(suite_names, device)
    selection = suites.Selection(device, chosen, tasks, shapes, libraries, graphs=not like)
    measurements = list(suites.measurements(selection))
    if not measurements:
        raise Unusable(
            "nothing to measure: these suites have no such shape, task or installed library "
            "(`pip install 'metalrnn[torch,bench]'` adds the peers)"
        )

    if (load := os.getloadavg()[0]) > 0.5 * (os.cpu_count() or 1):
        click.echo(f"Warning: the machine is busy (load {load:.1f}), which skews ratios.", err=True)
    report = Report(device, machine.describe(opened), like=like)
    if like:
        report.machine["Kernels"] = (
            f"chosen with the launch costs of {like!r}, and launched one by one with no CUDA "
            "graph. A launch still costs what it costs on this GPU"
        )
    # The workers inherit the environment, and open the device themselves.
    with mock.patch.dict(os.environ, {LIKE_VARIABLE: like or ""}):
        _measure(measurements, rounds, report)
    click.echo(report.to_json() if as_json else _text(report))
    for problem in report.problems:
        click.echo(f"Problem: {problem}", err=True)
    sys.exit(1 if report.problems else 0)


def _suites(names: tuple[str, ...], device: str) -> tuple[str, ...]:
    offered = tuple(name for name, devices in plan.SUITES.items() if device in devices)
    for name in names:
        if name not in (*offered, "all"):
            raise Unusable(f"device {device!r} has no suite {name!r}, only {', '.join(offered)}")
    return tuple(name for name in offered if name in names or "all" in names)


def _measure(measurements: list[suites.Measurement], rounds: int, report: Report) -> None:
    tables: dict[str, Table] = {}
    with (
        Workers() as workers,
        tqdm(measurements, leave=False, disable=None, unit="measurement") as progress,
    ):
        meter = Meter(workers, rounds, progress.set_postfix_str)
        for measurement in progress:
            progress.set_description(measurement.title)
            try:
                rows = measurement.measure(meter)
            except WorkerError as failure:
                meter.problems.append(f"{measurement.title}: {failure}")
            else:
                tables.setdefault(
                    measurement.title, Table(measurement.suite, measurement.title)
                ).rows.update(rows)
        if "peak_flops" in vars(meter):
            report.machine["FMA peak"] = f"{meter.peak_flops / 1e9:.0f} GFLOP/s"
    report.tables, report.problems = list(tables.values()), meter.problems


def _text(report: Report) -> str:
    facts = "\n".join(f"{name}: {fact}" for name, fact in report.machine.items())
    return "\n\n".join([facts, *(f"{t.title}\n{t}" for t in report.tables), _LEGEND])
