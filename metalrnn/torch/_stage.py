"""Runs a pass on a recorder. Its tensors become numbered buffers, and its results stay views."""

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from metalrnn.backend.errors import UnrecordableError
from metalrnn.backend.protocol import Device
from metalrnn.backend.view import View
from metalrnn.torch._call import Inputs
from metalrnn.torch._engine import Plan
from metalrnn.torch._places import DTYPES, Place

MOST_RECORDINGS = 16  # of one module: its passes, for each layout that its tensors have had

# Runs on a plan, and gives new tensors.
Pass = Callable[[Plan, Inputs], list[Any]]


class _Stage(Place):
    has_sent_lengths = True

    def __init__(self, recorder: Device, place: Place, tensors: Inputs) -> None:
        super().__init__(recorder, place.home)
        given = [tensor for tensor in tensors if tensor is not None]
        self._place = place
        self._numbers = {id(tensor): number for number, tensor in enumerate(given, start=1)}

    def array(self, tensor: Tensor) -> View:
        if id(tensor) not in self._numbers or not self._place.shares(tensor):
            raise UnrecordableError  # the pass needs a copy of it
        return View(self._numbers[id(tensor)], DTYPES[tensor.dtype], self._place.layout(tensor))

    def tensor(self, array: View) -> Any:
        return array


def rehearse(work: Pass, plan: Plan, tensors: Inputs, recorder: object) -> list[View]:
    """The tensors that are not None are the recorder's arguments."""
    # One tensor may be given twice, where a later call has two.
    distinct = [None if tensor is None else tensor.detach() for tensor in tensors]
    stage = _Stage(cast(Device, recorder), plan.place, distinct)
    return work(Plan(plan.options, plan.dtype, plan.home, stage), distinct)
