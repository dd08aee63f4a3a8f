"""`make mutants`."""

import functools
import itertools
import os
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import click

from tools.mutants import mutations, trial
from tools.mutants.equivalent import why_equivalent
from tools.mutants.mutations import Mutant
from tools.mutants.trial import Verdict

_REQUIRED = 0.95


@click.command(context_settings={"show_default": True})
@click.argument("only", nargs=-1)
@click.option("--count", type=click.IntRange(1), default=160, help="Mutants that compile.")
@click.option("--seed", default=0, help="Picks the mutants and the cases.")
@click.option("--seconds", default=40.0, help="Processor time for each mutant and target.")
@click.option("--survey", type=click.IntRange(0), default=2500, help="Cases to run unbroken first.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Mutants at a time.")
def main(
    only: tuple[str, ...], count: int, seed: int, seconds: float, survey: int, jobs: int
) -> None:
    """Break the shaders one line at a time, and exit 1 unless the fuzzer kills 95% of the mutants.

    ONLY keeps those of a file, a line or a place, such as lstm.h, lstm.h:12 or lstm.h:12:30.
    """
    mutants = [m for m in mutations.in_order(seed) if not only or any(map(m.is_at, only))]
    if not mutants:
        raise click.UsageError(f"there is no mutant at {', '.join(only)}")
    verdicts = []
    with tempfile.TemporaryDirectory(prefix="metalrnn-cache-") as cache:
        os.environ.setdefault("METALRNN_CACHE_DIR", cache)  # keep broken kernels out of the user's
        surveys = [trial.survey(seed, survey, target) for target in (trial.EMULATOR, trial.DROP_IN)]
        judge = functools.partial(trial.judge_in_turn, surveys=surveys, limit=seconds)
        for verdict in _verdicts(iter(mutants), judge, count, jobs):
            verdicts.append(verdict)
            click.echo(
                f"{verdict.result:16} {verdict.seconds:4.1f} s {verdict.cases:5} cases  "
                f"{verdict.mutant.name}, {verdict.mutant.kind}  {verdict.detail[:120]}"
            )
    sys.exit(0 if _report(verdicts) >= _REQUIRED else 1)


def _verdicts(
    mutants: Iterator[Mutant], judge: Callable[[Mutant], Verdict], count: int, jobs: int
) -> Iterator[Verdict]:
    """The next mutant in order takes the place of each that does not compile."""
    with ProcessPoolExecutor(jobs) as pool:
        while batch := list(itertools.islice(mutants, count)):
            for verdict in pool.map(judge, batch):
                count -= verdict.result != "does not compile"
                yield verdict


def _report(verdicts: list[Verdict]) -> float:
    """Print the totals and the survivors, and return the share that was killed."""
    valid = [v for v in verdicts if v.result != "does not compile"]
    killed = [v for v in valid if v.result == "killed"]
    for verdict in valid:
        if verdict.result == "survived":
            click.echo(f"\nSurvived: {verdict.mutant.name}\n    {verdict.mutant.text.strip()}")
            click.echo(f"    {why_equivalent(verdict.mutant) or 'NOT known to be equivalent.'}")
    click.echo()
    for kind, total in Counter(v.mutant.kind for v in valid).items():
        click.echo(f"{kind:16} {sum(v.mutant.kind == kind for v in killed):3} of {total}")
    share = len(killed) / max(len(valid), 1)
    click.echo(f"Killed {len(killed)} of {len(valid)} ({share:.1%}).")
    equivalent = sum(v.result == "survived" and bool(why_equivalent(v.mutant)) for v in valid)
    click.echo(f"Of the {len(valid) - len(killed)} survivors, {equivalent} are equivalent.")
    click.echo(f"{len(verdicts) - len(valid)} more did not compile, and do not count.")
    if times := [v.seconds for v in killed]:
        click.echo(
            f"A kill took {statistics.median(times):.1f} s (median), at most {max(times):.1f} s."
        )
    return share


if __name__ == "__main__":
    main(prog_name="python -m tools.mutants")
