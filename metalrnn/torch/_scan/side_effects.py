"""Refuses what a cell does in Python besides its result, since that would happen only once."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from metalrnn.torch import _internals
from metalrnn.torch._scan import refusals, survey
from metalrnn.torch._scan.refusals import Line, refusal
from metalrnn.torch._scan.survey import Survey


@contextlib.contextmanager
def refused(
    look: Callable[[], Survey], line: Line, origin: Callable[[Tensor], Line | None]
) -> Iterator[None]:
    """Watch one run of a cell. Its modules are left as they were.

    `line` is where the cell is defined, and `origin` says where it made a tensor.
    """
    before, generators = look(), _generator_states()
    attributes = [vars(module) for module in before.modules]
    attributes += [item for own in attributes for item in own.values() if type(item) is dict]
    copies = [dict(own) for own in attributes]
    changed: dict[Any, Any] = {}
    try:
        with contextlib.ExitStack() as hooks:
            for module in before.modules if _internals.has_global_hooks() else before.hooked:
                hooks.enter_context(module.register_forward_pre_hook(_refuse_hook, prepend=True))
            yield
        after = look()
    finally:
        for own, copy in zip(attributes, copies, strict=True):
            if differing := _differences(own, copy):
                changed |= differing
                own.clear()
                own.update(copy)
    tensors = {name: item for name, item in changed.items() if isinstance(item, Tensor)}
    if tensors or after.parts[None] != before.parts[None]:
        name, item = next(iter((tensors or changed).items()), ("an attribute", None))
        where = origin(item) if isinstance(item, Tensor) else None
        raise refusal(f"the change to {name}", refusals.CHANGES_ATTRIBUTE, where or line)
    if _generator_states() != generators:
        raise refusal("a call of random or numpy.random", refusals.IS_RANDOM, line)
    for variable, key in before.parts.items():
        if after.parts[variable] != key:
            survey.unwatched.add(variable)
            warnings.warn_explicit(
                f"the cell changes {variable[1]!r}, but its Python runs only while Scan traces it. "
                "The fused steps will neither change that variable nor see it change",
                RuntimeWarning,
                *line,
            )


def _differences(now: dict[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
    return {name: now.get(name) for name in now | before if now.get(name) is not before.get(name)}


def _refuse_hook(module: nn.Module, _: Any) -> None:
    raise refusal(f"a hook on {type(module).__name__}", refusals.HOOK)


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
