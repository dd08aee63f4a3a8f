"""What a device does. Everything above this line is written once, for all devices.

Letters: T steps, B rows, I input size, H hidden size, D directions, G gates (4 or 3), and P the
size of h: `proj_size` if there is one, else H.

Arguments have been checked by the time they arrive. No call writes to an input.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend.layout import Layout

if TYPE_CHECKING:
    from metalrnn.backend.ops import Ops

# A device's own array: `numpy.ndarray` on the CPU, `View` elsewhere. Code that serves both
# uses only `shape`, `dtype`, `swapaxes` and basic indexing.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]
Cell: TypeAlias = Literal["lstm", "gru"]

_TYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
DTYPES: frozenset[DType] = frozenset(map(np.dtype, _TYPE_NAMES))


class LayerSpec(NamedTuple):
    """The fixed sizes of one layer."""

    cell: Cell
    input_size: int
    hidden_size: int
    proj_size: int  # 0 for none
    directions: int
    bias: bool
    dtype: DType

    @property
    def gates(self) -> int:
        return 4 if self.cell == "lstm" else 3

    @property
    def output_size(self) -> int:
        """P."""
        return self.proj_size or self.hidden_size


class Weights(NamedTuple):
    """One direction's parameters, or their gradients: C-contiguous, at any offset."""

    weight_ih: Array  # (G*H, I)
    weight_hh: Array  # (G*H, P)
    bias_ih: Array | None  # (G*H,)
    bias_hh: Array | None  # (G*H,)
    weight_hr: Array | None  # (P, H)


class State(NamedTuple):
    """Recurrent state, or its gradient. An input that is None is zero. A GRU has no c."""

    h: Array | None  # (D, B, P)
    c: Array | None  # (D, B, H)


class Steps(NamedTuple):
    """Which steps each row takes, and where its state is cut.

    Row b takes the steps t < lengths[b]; the rest is padding. Padding in x, grad_y and `resets`
    reaches no result, even if it is NaN, and y and grad_x are written as zero there. A row of
    length 0 passes its state and the state's gradient through, and adds nothing to a weight's.

    Where resets[t, b] is set, the forward direction enters step t with a zero state, and the
    reverse direction enters step t - 1 with one. Not even a NaN crosses, in either pass.
    """

    lengths: Array | None  # (B,) int32, contiguous; kernels clamp it to 0..T
    resets: Array | None  # (T, B) bool, any strides


class Layer(Protocol):
    """One layer's weights on a device, in all its directions. Safe to call from many threads.

    Inputs have any offset and strides, zero and negative included. Outputs are C-contiguous at any
    offset, hold garbage on entry, and are written in full. T and B are at least 1.
    """

    def forward(
        self, x: Array, initial: State, steps: Steps, y: Array, final: State, saved: Array | None
    ) -> None:
        """Run x (T, B, I) into y (T, B, D*P) and `final`.

        `saved`, (T, B, `Device.saved_width`), is given in training, at the start of its buffer.
        It takes, in a layout of the device's choosing, all that `backward` needs besides its other
        arguments: y is not kept.
        """

    def backward(
        self,
        x: Array,
        initial: State,
        steps: Steps,
        saved: Array,
        grad_y: Array | None,
        grad_final: State,
        grad_x: Array | None,
        grad_initial: State,
        grad_weights: Sequence[Weights],
    ) -> None:
        """Fill the last three arguments. The work for an output that is None is skipped.

        `saved` is only read. It may come from another `Layer` object with equal weights, and from
        a call that had another thread count or other preferred kernels.
        """


HostArrays: TypeAlias = tuple[NDArray[Any] | None, ...]
# Runs some layers on a device's arrays, and gives new arrays.
Work: TypeAlias = Callable[["Device", Sequence[Layer], Sequence[Array]], Sequence[Array]]
# Takes any objects. Gives the work's results, or None if it does not serve them.
Replay: TypeAlias = Callable[[tuple[Any, ...]], HostArrays | None]


class Device(Protocol):
    """A place where arrays live and kernels run."""

    name: str  # as users ask for it
    description: str  # the hardware
    dtypes: frozenset[DType]

    @property
    def ops(self) -> "Ops":
        """The operations behind `metalrnn.Tensor`."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new C-contiguous array that holds garbage."""

    def upload(self, data: NDArray[Any], dtype: DType) -> Array:
        """A C-contiguous copy of host data."""

    def borrow(self, data: NDArray[Any], dtype: DType) -> Array:
        """Host data for reading during one call: itself where the device can use it in place."""

    def download(self, array: Array) -> NDArray[Any]:
        """The array's values on the host, once all work is done. May share the array's memory."""

    def view(self, storage: Array, layout: Layout) -> Array:
        """The elements of a contiguous one-axis array that `layout` names."""

    def copy(self, destination: Array, source: Array) -> None:
        """Copy between views of one shape, converting the type. They share no element."""

    def fill(self, destination: Array, value: float) -> None:
        """Set every element of a view."""

    def layer(self, spec: LayerSpec, weights: Sequence[Weights], frozen: bool) -> Layer:
        """Bind one `Weights` a direction.

        `frozen` weights never change and serve many calls, so packing them once pays. Otherwise
        the layer is cheap to make and reads their values afresh in every call; it may be kept for
        as long as they stay where they are.
        """

    def recorded(self, work: Work, layers: Sequence[Layer], given: HostArrays) -> Replay | None:
        """A quicker way to do some work on frozen layers that has been done before, if any.

        It serves host arrays that are laid out as those `given`, which the device can borrow.
        """

    def saved_width(self, spec: LayerSpec) -> int:
        """The elements that training keeps for each step of each row."""

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        """Refuse a call that is past the device's limits, before anything is allocated."""

    def estimate_seconds(self, spec: LayerSpec, T: int, B: int, training: bool) -> float:
        """Roughly what a layer costs from host arrays to host arrays. Never from a live timing."""

    def dropout(self, x: Array, probability: float, seed: int, layer: int) -> None:
        """Multiply a contiguous (T, B, F) array in place by `refimpl.dropout_mask`."""

    def lstm_gates(self, preactivation: Array, c_prev: Array, h: Array, c: Array) -> None:
        """One cell update: views (N, 4H) and (N, H) into contiguous h and c. N, H >= 1."""

    def lstm_gates_backward(
        self,
        preactivation: Array,
        c_prev: Array,
        grad_h: Array | None,
        grad_c: Array | None,
        grad_preactivation: Array,
        grad_c_prev: Array,
    ) -> None:
        """The gradient of `lstm_gates`, into the last two arguments."""

    def kernels(self) -> list[str]:
        """The name of every kernel that the device can launch, as `profile` reports it."""
