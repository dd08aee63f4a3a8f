"""What the fuzzer asks of a target, whichever kind it is."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from metalrnn._tools.fuzz.arrays import Array
from metalrnn._tools.fuzz.case import Recurrent

# By name: "y", "h" and "c"; or "grad_x", "grad_h0", "grad_c0" and "grad_" + a parameter's name.
Results: TypeAlias = dict[str, Array]


OUR_MLX = "metalrnn.mlx"
_OUR_MLX_TARGETS = tuple(f"{OUR_MLX}:{backend}" for backend in ("cpu", "gpu", "emulator"))
MLX_TARGETS = ("mlx:cpu", "mlx:gpu", *_OUR_MLX_TARGETS)


class TargetError(Exception):
    """The target cannot be opened, or cannot run what is asked of it."""


class Refused(Exception):
    """The target says that it lacks what a call needs."""


class Target(NamedTuple):
    """What to fuzz, as the command line names it. `source` wins over `device`."""

    device: str = "auto"
    source: str | None = None  # "torch:DEVICE", one of `MLX_TARGETS` or "package.module:factory"
    cells: bool = False  # whether the device gets random cells in `Scan`, and nothing else


class Abilities(NamedTuple):
    """What cases are drawn for a target."""

    name: str
    kinds: tuple[str, ...]  # of calls
    float64: bool = True
    kernels: tuple[str, ...] = ()
    device: str | None = None  # its name, if the target is one of our devices
    is_drop_in: bool = False  # a class of `metalrnn.torch`, which must work in every torch mode
    fixed: tuple[tuple[str, object], ...] = ()  # traits of draw.py for which it has only one value

    @property
    def is_library(self) -> bool:
        """Whether it is metalrnn itself, and so is held to all of its promises."""
        return self.device is not None

    @property
    def weight_dtypes(self) -> tuple[str, ...]:
        """The library's `weight_dtype`, or the type of a torch module or MLX matrix of ours."""
        if self.is_library:
            return "float16", "int8"
        return ("float16", "bfloat16") if self.is_drop_in or self.name in _OUR_MLX_TARGETS else ()


def is_drop_in(factory: object) -> bool:
    """Whether it is a class of `metalrnn.torch`, or derives from one."""
    return any(base.__module__ == "metalrnn.torch" for base in getattr(factory, "__mro__", ()))


class Interface(NamedTuple):
    """How a target's modules are called, for a reproduction."""

    uses_torch: bool
    packs: bool = False  # lengths go in as a PackedSequence, not by keyword


# Assumed of a target that cannot even be constructed.
USUAL_INTERFACE = Interface(uses_torch=True, packs=True)


class TargetModule(Protocol):
    """One module of the target."""

    interface: Interface

    def load(self, weights: dict[str, Array]) -> None: ...

    def rounded(
        self, weights: dict[str, Array], inputs: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """What a module with a `weight_dtype` makes of the weights it loaded, and of inputs."""

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        """The forward pass, and a function that runs the backward pass."""
