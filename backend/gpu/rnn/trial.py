"""Checks a variant against the plainest kernels, before it is first chosen on a device."""

import re

from metalrnn.backend import accuracy
from metalrnn.backend.cell import Cell
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import gemm
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops
from metalrnn.backend.preference import preferring
from metalrnn.backend.protocol import Device
from metalrnn.backend.sample import HostArray, Sample, Trial
from metalrnn.backend.spec import LayerSpec
from metalrnn.backend.weight_types import NARROW, WeightType
from metalrnn.shaders import Shader


def plainest(cell: Cell) -> list[str]:
    """The names of the simplest variant of each kernel."""
    products = [gemm.kernels(entry)[0].shader for entry in ("rnn_inputs", "rnn_gradients")]
    both_loops = [loops.shaders("forward", cell)[0], loops.shaders("backward", cell)[0]]
    return [shader.name for shader in products + both_loops]


def with_variant(shader: Shader, cell: Cell) -> list[str]:
    """The names to prefer so that `shader` runs, among the plainest kernels."""
    role = re.sub("_(resident|spread|step)$", "", shader.entry)
    return [shader.name, *(name for name in plainest(cell) if not name.startswith(role))]


def smallest_full_use(shader: Shader, cell: Cell) -> tuple[LayerSpec, int, int]:
    """A small layer, T and B at which all of a variant's threads have work, and some have less."""
    macros = dict(shader.macros)
    H = int(macros.get("SIZE", 40)) - 3
    T, B = (3, 2) if "SIZE" in macros else (7, max(10, int(macros.get("ROWS", 0)) - 3))
    if shader.entry == "forward_step":
        T = 1
    return LayerSpec(cell, 5 if "SIZE" in macros else 70, H, 0, 2, True, FLOAT32), T, B


def full_uses(shader: Shader, cell: Cell) -> list[tuple[LayerSpec, int, int]]:
    """`smallest_full_use`, in each type of weights that the variant has code of its own for."""
    spec, T, B = smallest_full_use(shader, cell)
    types = NARROW if "NARROW" in dict(shader.macros) else [WeightType.WIDE]
    return [(spec._replace(matrix_type=kind), T, B) for kind in types]


def failure(device: Device, shader: Shader, cell: Cell) -> str | None:
    """How a variant's results differ from those of the plainest kernels, or None."""
    causes = (_failure(device, shader, *use) for use in full_uses(shader, cell))
    return next(filter(None, causes), None)


def _failure(device: Device, shader: Shader, spec: LayerSpec, T: int, B: int) -> str | None:
    sample = Sample(spec, T, B)

    def results(names: list[str]) -> list[HostArray]:
        with preferring(*names):
            return Trial(device, sample).results()

    expected = results(plainest(spec.cell))  # if these fail, the device is at fault
    try:
        found = results(with_variant(shader, spec.cell))
    except DeviceError as error:
        return str(error)
    for got, want in zip(found, expected, strict=True):
        miss = accuracy.error(got, want)
        if not miss <= accuracy.TOLERANCE[FLOAT32]:
            return f"its results are off by {miss:.2g}"
    return None
