"""`metalrnn fuzz`."""

import os
import shlex
import sys
from pathlib import Path

import click
from tqdm import tqdm

from metalrnn._tools.cli._common import Unusable, announcing_compiles
from metalrnn._tools.fuzz import casefile, report
from metalrnn._tools.fuzz.case import Case, in_float32
from metalrnn._tools.fuzz.runner import Finding, fuzz, run_with_retry
from metalrnn._tools.fuzz.script import reproduction
from metalrnn._tools.fuzz.shrink import shrink
from metalrnn._tools.fuzz.worker import TIMEOUT, Target, TargetError, Worker

_DEFAULT_CASES, _DEFAULT_SECONDS = 2000, 50.0
_LONGEST_NOTE = 1000  # characters: a compiler's message can be very long
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def _positive(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise click.BadParameter(f"must be more than 0, got {value:g}")
    return value


@click.command()
@click.option("--device", metavar="D", help="A name from mr.devices().  [default: auto]")
@click.option(
    "--target",
    metavar="T",
    help="Other modules instead: torch:cpu, torch:mps, torch:cuda, mlx:cpu, mlx:gpu, "
    "metalrnn.mlx:BACKEND or package.module:factory.",
)
@click.option("--cells", is_flag=True, help="Random cells in metalrnn.torch.Scan, on the device.")
@click.option(
    "--seed", metavar="S", type=int, default=0, show_default=True, help="Fixes the cases."
)
@click.option("--cases", metavar="N", type=int, callback=_positive, help="Stop after N cases.")
@click.option(
    "--seconds", metavar="X", type=float, callback=_positive, help="Stop after X seconds."
)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default="fuzz-findings",
    show_default=True,
    help="Where a finding's case file goes.",
)
@click.option(
    "--replay", metavar="FILE", type=click.Path(path_type=Path), help="Run one case file again."
)
@click.option(
    "--timeout",
    metavar="X",
    type=float,
    default=TIMEOUT,
    show_default=True,
    callback=_positive,
    help="The seconds after which a case has hung.",
)
@click.option("--kernels", is_flag=True, help="Also list how often each kernel was launched.")
def command(
    device: str | None,
    target: str | None,
    cells: bool,
    seed: int,
    cases: int | None,
    seconds: float | None,
    out: Path,
    replay: Path | None,
    timeout: float,
    kernels: bool,
) -> None:
    """Check a device, or any other LSTM, GRU or RNN, against the float64 reference.

    It stops at the first finding, which is shrunk, saved and explained. With neither --cases nor
    --seconds it stops after 2,000 cases or 50 seconds.
    """
    if device is not None and target is not None:
        raise click.UsageError("give --device or --target, not both")
    if cells and target is not None:
        raise click.UsageError("--cells checks one of our devices: give --device, not --target")
    if cases is None and seconds is None:
        cases, seconds = _DEFAULT_CASES, _DEFAULT_SECONDS
    try:
        case = casefile.load(replay) if replay else None
        if case is None:
            _require_writable(out)
        cells = any(call.kind == "cell" for call in case) if case else cells
        chosen = Target("auto" if device is None else device, target, cells)
        with announcing_compiles(), Worker(chosen, timeout) as worker:
            if case:
                status = _replay(worker, case)
            else:
                status = _search(worker, seed, cases, seconds, out, kernels)
    except (casefile.CaseFileError, TargetError) as error:
        raise Unusable(str(error)) from None
    except KeyboardInterrupt:
        status = _INTERRUPTED
    sys.exit(status)


def _search(
    worker: Worker, seed: int, cases: int | None, seconds: float | None, out: Path, kernels: bool
) -> int:
    name = worker.abilities.name
    pace = 0.1 if sys.stderr.isatty() else 10.0  # a log should not fill up with the bar
    with tqdm(
        desc=f"Fuzzing {name}", total=cases, unit=" cases", leave=False, mininterval=pace
    ) as bar:
        summary = fuzz(worker, seed, cases, seconds, bar.update)
    click.echo(report.summary(summary, name, seed, kernels))
    if summary.finding is None:
        if summary.interrupted:
            return _INTERRUPTED
        if not summary.checked:
            raise TargetError("nothing was checked: the target refused every call")
        return 0

    finding = summary.finding
    click.echo("\nShrinking the case; Ctrl-C keeps it as it is.")
    try:
        finding = shrink(worker, seed, finding)
    except KeyboardInterrupt:
        worker.reset()
    receipt = _save(worker, finding, seed, out)
    _explain(worker, finding)
    click.echo(receipt)
    return 1


def _save(worker: Worker, finding: Finding, seed: int, out: Path) -> str:
    """Write the case file, and return what to tell the user about it."""
    note = f"{worker.abilities.name}, seed {seed}, case {finding.number + 1}: {finding.problem}"
    try:
        path = casefile.save(finding.case, out, note[:_LONGEST_NOTE])
    except OSError as error:
        content = casefile.dumps(finding.case)
        return f"Cannot write to {out} ({error.strerror}). The case file would be:\n{content}"
    source = worker.target.source
    option = ["--target", source] if source else ["--device", str(worker.abilities.device)]
    again = shlex.join(["metalrnn", "fuzz", *option, "--replay", str(path)])
    return f"Saved {path}. To run it again:\n  {again}"


def _replay(worker: Worker, case: Case) -> int:
    click.echo(f"Replaying on {worker.abilities.name}", err=True)
    note = ""
    if not worker.abilities.float64 and in_float32(case) != case:
        note = "This device has no float64, so the case runs in float32.\n"
        case = in_float32(case)
    outcome = run_with_retry(worker, case)
    if outcome.problem is not None:
        click.echo(f"FAILED: the case has a finding.\n{note}", nl=False)
        _explain(worker, Finding(case, outcome.problem))
        return 1
    if outcome.skipped:
        raise TargetError(f"the target lacks what this case needs: {', '.join(outcome.skipped)}")
    click.echo(f"The case passes.\n{note}", nl=False)
    return 0


def _explain(worker: Worker, finding: Finding) -> None:
    click.echo(report.finding(finding))
    script = reproduction(finding, worker.target, worker.abilities, worker.interface())
    click.echo(f"\nTo reproduce it in Python:\n\n```python\n{script}```\n")


def _require_writable(out: Path) -> None:
    """Say so now, not after the search. The folder is made only for a finding."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Unusable(f"--out must be a folder that can be written, and {nearest} is not")
