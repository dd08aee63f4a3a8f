"""Runs the fuzzer on the emulator against one mutant."""

import itertools
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from tqdm import tqdm

import metalrnn
from metalrnn._tools.fuzz.case import Case, Recurrent
from metalrnn._tools.fuzz.checker import Outcome
from metalrnn._tools.fuzz.stream import Stream
from metalrnn._tools.fuzz.worker import Target, Worker
from metalrnn.backend.gpu import catalog
from tools.mutants.mutations import Mutant

EMULATOR, DROP_IN = Target("emulator"), Target(source="tools.mutants.drop_in:LSTM")
# The emulator's own watchdog counts processor time, so a busy machine cannot kill a mutant.
_STARTUP = "from metalrnn.backend import emulator\nemulator.WATCHDOG_SECONDS = 15.0\n"
_TIMEOUT = 3600.0
_QUICK_WORK = 200_000


class Survey(NamedTuple):
    """The kernels that each of the fuzzer's first cases launches when nothing is broken."""

    seed: int
    reached: list[frozenset[str]]
    target: Target = EMULATOR

    def takes(self, case: Case) -> bool:
        """The drop-in gets only the cases that the device cannot."""
        calls = [call for call in case if isinstance(call, Recurrent)]
        only_in_torch = any(call.packed or call.weight_dtype == "bfloat16" for call in calls)
        return only_in_torch or self.target != DROP_IN


class Verdict(NamedTuple):
    mutant: Mutant
    result: Literal["killed", "survived", "does not compile"]
    seconds: float  # of processor time, the start and the compiles included
    cases: int
    detail: str = ""


def survey(seed: int, cases: int, target: Target) -> Survey:
    known = Survey(seed, [], target)
    with Worker(target, _TIMEOUT) as worker:
        stream = Stream(worker.abilities, seed)
        for number in tqdm(range(cases), "Unbroken shaders", leave=False, disable=None):
            outcome = worker.run(case) if known.takes(case := stream[number]) else Outcome()
            if outcome.problem is not None:
                raise RuntimeError(f"case {number + 1} fails without a mutant: {outcome.problem}")
            known.reached.append(frozenset(outcome.kernels))
    return known


def judge_in_turn(mutant: Mutant, surveys: list[Survey], limit: float) -> Verdict:
    """A mutant that survives one target meets the next."""
    if not _variants_with(mutant.file):  # only traced cells use it
        surveys = [Survey(surveys[0].seed, [], EMULATOR._replace(cells=True))]
    for known in surveys:
        if (verdict := judge(mutant, known, limit)).result != "survived":
            break
    return verdict


def judge(mutant: Mutant, known: Survey, limit: float) -> Verdict:
    start, count = time.process_time(), 0
    with _planted(mutant), Worker(known.target, _TIMEOUT) as worker:
        for count, case in enumerate(
            _cases(mutant, known, Stream(worker.abilities, known.seed)), 1
        ):
            problem = worker.run(case).problem
            seconds = worker.cpu_seconds + time.process_time() - start
            if problem is not None and "cannot compile" in problem.detail:
                return Verdict(mutant, "does not compile", seconds, count)
            if seconds > limit:
                break
            if problem is not None:
                return Verdict(mutant, "killed", seconds, count, str(problem).partition("\n")[0])
    return Verdict(mutant, "survived", limit, count)


def _variants_with(file: str) -> set[str]:
    return {s.name for s in catalog.variants() if f'#line 1 "{file}"' in s.source()}


def _cases(mutant: Mutant, known: Survey, stream: Stream) -> Iterator[Case]:
    """The surveyed cases that run the mutated file, quick ones first; then new ones like them."""
    affected = _variants_with(mutant.file)
    kinds, slow = set(), []
    for number, reached in enumerate(known.reached):
        if reached & affected:
            case = stream[number]
            kinds.add(case[0].kind)
            if sum(call.work for call in case if isinstance(call, Recurrent)) > _QUICK_WORK:
                slow.append(case)
            else:
                yield case
    yield from slow
    for number in itertools.count(len(known.reached)):
        case = stream[number]
        if known.takes(case) and (case[0].kind in kinds or not kinds):
            yield case


@contextmanager
def _planted(mutant: Mutant) -> Iterator[None]:
    """Workers started in the block import a copy of metalrnn that has the fault."""
    with tempfile.TemporaryDirectory(prefix="metalrnn-mutant-") as folder:
        package = shutil.copytree(Path(metalrnn.__file__).parent, Path(folder, "metalrnn"))
        (package / "shaders" / mutant.file).write_text(mutant.source(), encoding="utf-8")
        Path(folder, "sitecustomize.py").write_text(_STARTUP)
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)
