"""`metalrnn doctor`"""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence

import click
from tqdm import tqdm

from metalrnn._tools import doctor as _doctor
from metalrnn._tools.cli._common import announcing_compiles
from metalrnn._tools.doctor.probes import MLX, TORCH

_FORMAT = 1
_JSON_NAMES = {"known faults": "founding cases"}  # scripts find a check by its released name


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(as_json: bool) -> None:
    """Check every device, also under torch and MLX, and print a table for a bug report.

    Takes a few minutes. A missing device is explained. Neither that nor a note is a finding.
    """
    with (
        announcing_compiles(),
        tqdm(desc="Checking", unit=" checks", leave=False, disable=None) as bar,
    ):
        report = _doctor.examine(bar.update)
    healthy = all(check.status != "failed" for checks in report.values() for check in checks)
    if as_json:
        devices = {name: list(map(_as_json, checks)) for name, checks in report.items()}
        torch = {name.removeprefix(TORCH): devices.pop(name) for name in _doctor.TORCH_ROUTES}
        mlx = {name.removeprefix(MLX): devices.pop(name) for name in _doctor.MLX_ROUTES}
        record = {"format": _FORMAT, "ok": healthy, "environment": _doctor.environment()}
        click.echo(json.dumps(record | {"devices": devices, "torch": torch, "mlx": mlx}, indent=1))
    else:
        facts = [f"{name}: {value}" for name, value in _doctor.environment().items()]
        click.echo("\n".join([*facts, "", *_table(report), *_problems(report)]))
    sys.exit(0 if healthy else 1)


def _as_json(check: _doctor.Check) -> dict[str, object]:
    return check._asdict() | {"name": _JSON_NAMES.get(check.name, check.name)}


def _table(report: dict[str, list[_doctor.Check]]) -> Iterator[str]:
    width = max(10, 2 + max(map(len, report)))
    yield f"{'Device':{width}}{'Check':16}{'Result':9}Detail"
    for device, checks in report.items():
        for check in checks:
            result = "FAILED" if check.status == "failed" else check.status
            yield f"{device:{width}}{check.name:16}{result:9}{check.summary}"


def _problems(report: dict[str, list[_doctor.Check]]) -> Iterator[str]:
    """In full and unwrapped: a compiler's message points at columns."""
    for device, checks in report.items():
        for check in checks:
            for problem in _without_repeats(check.problems):
                yield f"\n{device}, {check.name}:\n{textwrap.indent(problem, '  ')}"


def _without_repeats(problems: Sequence[str]) -> Iterator[str]:
    """One fault in a header gives every variant the same message, under a different first line."""
    alike: dict[str, list[str]] = {}
    for problem in problems:
        alike.setdefault(problem.partition("\n")[2] or problem, []).append(problem)
    for first, *others in alike.values():
        yield f"{first}\n(and {len(others)} more with the same message)" if others else first
