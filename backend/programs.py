"""The route of every call: look its program up, bind the buffers, and run it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from metalrnn.backend import network
from metalrnn.backend.arrays import Array
from metalrnn.backend.preference import preferred
from metalrnn.backend.program import Mode, Program, Signature
from metalrnn.backend.protocol import Device
from metalrnn.backend.spec import NetworkSpec
from metalrnn.backend.traced import program as traced

MAX_PROGRAMS = 512

# The oldest first. It needs no lock: threads that race plan the same program twice.
_cache: OrderedDict[tuple[object, ...], Program] = OrderedDict()


def program_for(device: Device, *signature: Any) -> Program:
    """The program for a `Signature`'s fields. Building the tuple would cost a microsecond."""
    key = device, signature, preferred()
    program = _cache.get(key)
    if program is None or (program.settings is not None and program.settings != device.settings()):
        spec, mode, _, layouts, *_ = signature
        if isinstance(spec, traced.ScanSpec):
            program = _cache[key] = traced.plan(device, spec, mode, layouts)
        else:
            program = _cache[key] = network.plan(device, Signature(*signature))
        if len(_cache) > MAX_PROGRAMS:
            _cache.popitem(last=False)
    return program


def forget() -> None:
    """Plan every call anew, as after tuning."""
    _cache.clear()


def run(
    device: Device,
    spec: NetworkSpec,
    mode: Mode,
    axes: str,
    inputs: Sequence[Array | None],
    dropout: float = 0.0,
    wanted: tuple[bool, ...] = (),
    recompute: bool = False,
) -> list[Array]:
    """A call on the device's own arrays. The arguments are those of `Signature`."""
    layouts, bindings = device.bind(inputs)
    program = program_for(device, spec, mode, axes, tuple(layouts), dropout, wanted, recompute)
    outputs, more = device.new_outputs(program)
    device.run(program, bindings + more, (inputs, outputs))
    return outputs
