"""Runs cases on a target, in this process."""

import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import metalrnn as mr
from metalrnn import refimpl
from metalrnn._tools.fuzz import arguments, arrays, compare
from metalrnn._tools.fuzz.case import Call, Case, Gates, RandomCell, Recurrent, TensorProgram
from metalrnn._tools.fuzz.check_program import check_program
from metalrnn._tools.fuzz.check_recurrent import RecurrentChecker
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.options import MissingOptions
from metalrnn._tools.fuzz.protocol import USUAL_INTERFACE, Interface, Refused, Target
from metalrnn._tools.fuzz.targets import DeviceTarget, FactoryTarget, open_target
from metalrnn.backend import events
from metalrnn.backend.accuracy import TOLERANCE
from metalrnn.backend.preference import preferring


@dataclass
class Outcome:
    problem: Problem | None = None
    kernels: Counter[str] = field(default_factory=Counter)  # launches by name
    skipped: Counter[str] = field(default_factory=Counter)  # calls, by what the target lacks


class Checker:
    def __init__(self, target: Target) -> None:
        self._target = open_target(target)
        self._missing = (
            MissingOptions(self._target) if isinstance(self._target, FactoryTarget) else None
        )
        self.abilities = self._target.abilities

    def run(self, case: Case) -> Outcome:
        outcome = Outcome()
        with events.profile() as profile, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            self._run(case, outcome)
        outcome.kernels.update({name: count for (_, name), count in profile.kernels.items()})
        return outcome

    def interface(self) -> Interface:
        plain = Recurrent(self.abilities.kinds[0])
        try:
            return self._target.module(plain).interface
        except Exception:
            return USUAL_INTERFACE

    def _run(self, case: Case, outcome: Outcome) -> None:
        recurrent = RecurrentChecker(self._target)
        waiting: list[tuple[int, Callable[[], None]]] = []  # backward passes
        for index, call in enumerate(case):
            with preferring(*call.prefer):
                backward = self._attempt(
                    case, index, outcome, partial(self._start, call, recurrent)
                )
                due, waiting = waiting, []
                if backward is not None:
                    is_late = isinstance(call, Recurrent) and call.late_backward
                    can_wait = self.abilities.is_library and index + 1 < len(case)
                    (waiting if is_late and can_wait else due).append((index, backward))
                for owner, check in due:
                    self._attempt(case, owner, outcome, check)

    def _start(self, call: Call, recurrent: RecurrentChecker) -> Callable[[], None] | None:
        """Check a call. The check of a module's backward pass is returned, to be run later."""
        if call.kind not in self.abilities.kinds:
            raise Refused(f"{call.kind} calls")
        if isinstance(call, Recurrent):
            return recurrent.forward(call)
        assert isinstance(self._target, DeviceTarget)
        if isinstance(call, TensorProgram):
            check_program(self._target.device, call)
        elif isinstance(call, RandomCell):
            from metalrnn._tools.fuzz.check_cell import check_cell  # it needs torch

            check_cell(self._target.device, call)
        else:
            _check_gates(self._target.device, call)
        return None

    def _attempt(
        self,
        case: Case,
        index: int,
        outcome: Outcome,
        check: Callable[[], Callable[[], None] | None],
    ) -> Callable[[], None] | None:
        """Run one check unless the case has already failed, and note how it went."""
        if outcome.problem is not None:
            return None
        try:
            return check()
        except compare.Wrong as wrong:
            outcome.problem = replace(wrong.problem, call=index)
        except Exception as error:
            if option := self._lacking(case[index], error):
                outcome.skipped[option] += 1
            else:
                outcome.problem = Problem("error", _describe(error), call=index)
        return None

    def _lacking(self, call: Call, error: Exception) -> str | None:
        if self._missing is None:  # a library lacks only what is for torch's modules
            return str(error) if isinstance(error, Refused) else None
        if isinstance(call, Recurrent) and call.kind in self.abilities.kinds:
            return self._missing.explain(call, error)
        return str(error)


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.name}, {frame.filename}:{frame.lineno}"
    return f"{type(error).__name__}: {error}\n(raised in {place})"


def _check_gates(device: str, call: Gates) -> None:
    inputs = arguments.build(arguments.gate_inputs(call))
    given = inputs
    if call.container == "tensor":
        given = {name: arrays.as_tensor(data, device) for name, data in inputs.items()}
    forward = ("preactivation", "c_prev")
    wanted = (
        *refimpl.lstm_gates(*(inputs[name] for name in forward)),
        *refimpl.lstm_gates_backward(**inputs),
    )
    found = (
        *mr.lstm_gates(*(given[name] for name in forward), device=device),
        *mr.lstm_gates_backward(**given, device=device),
    )
    names = ("h", "c", "grad_preactivation", "grad_c_prev")
    for name, got, want in zip(names, found, wanted, strict=True):
        limit, unit = TOLERANCE[np.dtype(call.dtype)], compare.unit_of(name, call.gradient_exponent)
        compare.require_close(name, np.asarray(got), want, limit, unit=unit)
