"""The checks of `metalrnn doctor`. Devices are opened only in child processes, which may crash."""

import contextlib
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from importlib import metadata
from typing import Any, Literal, NamedTuple

from metalrnn import shaders
from metalrnn._tools.bench.workers import WorkerError, Workers
from metalrnn._tools.doctor import probes
from metalrnn._tools.fuzz import known_faults
from metalrnn._tools.fuzz.runner import fuzz, run_with_retry
from metalrnn._tools.fuzz.worker import Target, TargetError, Worker
from metalrnn.backend import registry
from metalrnn.backend.gpu import catalog
from metalrnn.backend.resources import macos
from metalrnn.shaders import Shader

FUZZ_CASES, FUZZ_SECONDS = 100, 60.0  # whichever comes first
FEWEST_FUZZ_CASES = 50  # fewer say too little to be called "ok"
TORCH_ROUTES = tuple(probes.TORCH + place for place in ("cpu", "mps", "cuda"))
MLX_ROUTES = tuple(probes.MLX + backend for backend in ("cpu", "gpu"))

# "emulator-direct" runs the compiled kernels of "emulator", and "torch cuda" those of "cuda".
_COMPILING_ROUTES = ("metal", "metal-direct", "cuda", "emulator", probes.TORCH + "mps")
_PACKAGES = (
    *("metalrnn", "numpy", "numba", "torch", "metalcompute", "pyobjc-framework-Metal"),
    *("mlx", "cuda-bindings", "nvidia-cuda-nvrtc"),
)


class Check(NamedTuple):
    name: str
    status: Literal["ok", "note", "failed", "missing"]
    summary: str  # one line
    problems: Sequence[str] = ()  # in full


def environment() -> dict[str, str]:
    """What a bug report needs to know besides the devices. Nothing here identifies the user."""
    facts = {"system": platform.platform(), "macOS": macos.version(), "chip": macos.chip()}
    facts["python"] = sys.version.split()[0]
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    return {name: fact for name, fact in facts.items() if fact} | {"shaders": shaders.digest()}


def examine(on_step: Callable[[], object]) -> dict[str, list[Check]]:
    """Check every device, and torch's and MLX's routes. `on_step` follows each shader and case."""
    stopping = threading.Event()  # Ctrl-C reaches only the main thread

    def step() -> None:
        if stopping.is_set():
            raise CancelledError
        on_step()

    with contextlib.ExitStack() as stack:
        names = (*registry.NAMES, *TORCH_ROUTES, *MLX_ROUTES)
        routes = [_Route(name, stack.enter_context(Workers()), step) for name in names]
        with ThreadPoolExecutor(len(routes)) as threads:
            try:
                list(threads.map(_Route.examine, routes))
            finally:
                stopping.set()
        for route in routes:  # now that nothing else of ours is running
            route.time_a_launch()
    return {route.name: route.checks for route in routes}


class _Route:
    """A device, or the arrays of torch or MLX on one of that library's devices."""

    def __init__(self, name: str, workers: Workers, on_step: Callable[[], object]) -> None:
        self.name, self._workers, self._on_step = name, workers, on_step
        self.checks: list[Check] = []
        self._is_device = not name.startswith((probes.TORCH, probes.MLX))
        self._unusable: set[str] = set()  # optional variants that the library would do without

    def examine(self) -> None:
        self._run("device", self._open)
        if self.checks[0].status != "ok":
            return
        if self.name in _COMPILING_ROUTES:
            self._run("shaders", self._check_shaders)
        elif self.name.startswith(probes.MLX) and self.name != probes.MLX + "cpu":
            self._run("shaders", self._check_mlx_shaders)
        self._run("results", self._check_results)

    def time_a_launch(self) -> None:
        if self.checks[0].status == "ok" and self.name != "cpu" and self._is_device:
            self._run("launch cost", self._launch_cost)

    def _run(self, name: str, checks: Callable[[], Iterator[Check]]) -> None:
        """Whatever goes wrong costs only these checks their rows."""
        try:
            for check in checks():
                self.checks.append(check)
        except CancelledError:
            raise
        except Exception as error:
            is_explained = isinstance(error, WorkerError | TargetError)
            problem = str(error) if is_explained else f"{type(error).__name__}: {error}"
            self.checks.append(Check(name, "failed", "did not finish", [problem]))

    def _probe(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._workers.call(self.name, function, self.name, *arguments)

    def _open(self) -> Iterator[Check]:
        is_present, text = self._probe(probes.describe)
        if not is_present:
            self._workers.end(self.name)
        yield Check("device", "ok" if is_present else "missing", text)

    def _check_shaders(self) -> Iterator[Check]:
        """Each stage takes the variants that passed the one before."""
        passed = catalog.variants()
        for name, verb, probe in (
            ("shaders", "compile", probes.compile_problem),
            ("threadgroups", "get the size that they ask for", probes.size_problem),
            ("optional", "optional variants match the reference", probes.result_problem),
        ):
            tried = [s for s in passed if name != "optional" or not s.is_portable()]
            problems = {s: problem for s in tried if (problem := self._try(probe, s))}
            passed = [shader for shader in passed if shader not in problems]
            if tried:
                yield self._verdict(name, len(tried), verb, problems)

    def _check_mlx_shaders(self) -> Iterator[Check]:
        """MLX compiles a kernel only to run it, so one stage does for all."""
        tried = catalog.pure_variants()
        problems = {s: problem for s in tried if (problem := self._try(probes.result_problem, s))}
        yield self._verdict("shaders", len(tried), "compile and match the reference", problems)
        problem = self._probe(probes.selfcheck_problem)
        yield _tally("self-check", 1, "passed", [problem] if problem else [])

    def _verdict(self, name: str, tried: int, verb: str, problems: dict[Shader, str]) -> Check:
        self._unusable |= {shader.name for shader in problems if not shader.is_portable()}
        check = _tally(name, tried, verb, list(problems.values()))
        if problems and not any(map(Shader.is_portable, problems)):
            summary = f"{check.summary}; the library works without the others"
            return check._replace(status="note", summary=summary)
        return check

    def _try(self, probe: Callable[[str, Shader], str | None], shader: Shader) -> str | None:
        self._on_step()
        try:
            problem: str | None = self._probe(probe, shader)
        except WorkerError as error:
            return f"kernel {shader.name}: {error}"
        return problem

    def _check_results(self) -> Iterator[Check]:
        target, option = Target(device=self.name), f"--device {self.name}"
        if not self._is_device:
            library, place = self.name.split()
            source = f"{__name__}.torch_modules:lstm_on_{place}"
            source = source if library == "torch" else f"metalrnn.mlx:{place}"
            target, option = Target(source=source), f"--target {source}"
        with Worker(target) as worker:
            usable = tuple(name for name in worker.abilities.kernels if name not in self._unusable)
            worker.abilities = worker.abilities._replace(kernels=usable)
            if self._is_device:
                yield from self._known_faults(worker)
            yield self._fuzz(worker, option)

    def _known_faults(self, worker: Worker) -> Iterator[Check]:
        problems = {}
        for title, case in known_faults.CASES.items():
            if problem := run_with_retry(worker, case).problem:
                problems[title] = f"{title}: {problem}"
            self._on_step()
        # Fast math promises nothing about NaN, so this one may differ from one GPU to the next.
        about_nan = [title for title in known_faults.CASES if "NaN" in title]
        nan_problems = [problems.pop(title) for title in about_nan if title in problems]
        others = len(known_faults.CASES) - len(about_nan)
        yield _tally("known faults", others, "match the reference", list(problems.values()))
        yield _tally("NaN", len(about_nan), "keep a NaN, and only in its row", nan_problems)

    def _fuzz(self, worker: Worker, option: str) -> Check:
        for _ in range(2):  # first compiles can take up all the time of the first run
            summary = fuzz(worker, 0, FUZZ_CASES, FUZZ_SECONDS, after_case=self._on_step)
            if summary.finding or summary.cases >= min(FUZZ_CASES, FEWEST_FUZZ_CASES):
                break
        verb = "match the reference"
        if known := len(summary.known_kernels):
            verb += f", on {known - len(summary.unreached)} of {known} kernels"
        again = f"metalrnn fuzz {option} --seed 0"
        if summary.finding:
            advice = f"To shrink it, run: {again} --cases {summary.cases}"
            return _tally("fuzz", summary.cases, verb, [f"{summary.finding.problem}\n{advice}"])
        check = _tally("fuzz", summary.cases, verb, [])
        if min(summary.cases, summary.checked) >= FEWEST_FUZZ_CASES:
            return check
        return Check("fuzz", "note", f"{check.summary}. That is too few to tell; run: {again}")

    def _launch_cost(self) -> Iterator[Check]:
        yield Check("launch cost", "ok", self._probe(probes.launch_cost))


def _tally(name: str, total: int, verb: str, problems: Sequence[str]) -> Check:
    summary = f"{total - len(problems)} of {total} {verb}"
    return Check(name, "failed" if problems else "ok", summary, problems)
