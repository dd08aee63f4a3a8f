"""What a device does. The code that calls it is written once, for all devices.

Letters: T steps, B rows, I input size, H hidden size, D directions, G gates, P the size of h
(`proj_size` if there is one, else H), and C that of c (H for each state besides h).

Arguments have been checked by the time they arrive. No call writes to an input.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from metalrnn.backend.arrays import Array, DType, View
from metalrnn.backend.layout import Layout
from metalrnn.backend.ops import Ops
from metalrnn.backend.program import Builder, Program
from metalrnn.backend.spec import LayerSpec, Weights
from metalrnn.backend.traced.cell import TracedCell
from metalrnn.backend.traced.code import Product

# What a program's buffer is bound to: an address on the CPU, and a launcher's buffer on a GPU.
Binding: TypeAlias = Any


class State(NamedTuple):
    """Recurrent state, or its gradient. An input that is None is zero."""

    h: View | None  # (D, B, P)
    c: View | None  # (D, B, C); None if the cell has no state but h


class Boundaries(NamedTuple):
    """Where each row's sequences end and start.

    Row b takes the steps t < lengths[b]; the rest is padding. Padding in x, grad_y and `resets`
    reaches no result, even if it is NaN, and y and grad_x are written as zero there. A row of
    length 0 passes its state and the state's gradient through, and adds nothing to a weight's.

    Where resets[t, b] is set, the forward direction enters step t with a zero state, and the
    reverse direction enters step t - 1 with one. Not even a NaN crosses, in either pass.

    With `starts` the batch is packed, as in torch's `PackedSequence`: the rows are sorted, longest
    first, and every (T, B, size) array is (tokens, 1, size) instead, with no padding. Row b's step
    t is token starts[t] + b. Kernels trust that the lengths agree with it. There are no resets.
    """

    lengths: View | None  # (B,) int32, contiguous; kernels clamp it to 0..T
    resets: View | None  # (T, B) bool, any strides
    starts: View | None = None  # (T + 1,) int32, contiguous


class LayerInputs(NamedTuple):
    """What both passes of one layer read, in all its directions."""

    spec: LayerSpec
    weights: Sequence[Weights]  # for each direction
    x: View  # (T, B, I)
    initial: State
    bounds: Boundaries

    def sizes(self) -> tuple[int, int, int]:
        """T, B, and the number of tokens that x holds."""
        (T, B, _), (lengths, _, starts) = self.x.shape, self.bounds
        return (starts.shape[0] - 1, lengths.shape[0], T) if starts and lengths else (T, B, T * B)

    def by_step(self, sequence: View | None) -> View | None:
        """A packed array as one whose element (starts[t], b, k) is that of step t and row b."""
        if not (sequence and self.bounds.starts):
            return sequence
        (tokens, _, size), (row, _, element), offset = sequence.layout
        row *= tokens > 1
        return sequence.with_layout(
            Layout((tokens, self.sizes()[1], size), (row, row, element), offset)
        )


class LayerGradients(NamedTuple):
    """The gradients of a layer's inputs. The work for one that is None is skipped."""

    x: View | None
    initial: State
    weights: Sequence[Weights]


class Window(NamedTuple):
    """Some steps of the first rows of a sequence, in the order that one direction takes them.

    Row b's step s is at time s. In reverse it is at time lengths[b] - 1 - s, so that the padding
    comes last either way. An array of the window's own is contiguous (steps, rows, size).
    """

    bounds: Boundaries  # these two are the whole sequence's
    T: int
    first: int  # step
    steps: int
    rows: int
    reverse: bool

    @property
    def is_a_slice(self) -> bool:
        """Whether a view of a (T, B, size) array can stand for it."""
        return not (self.reverse or self.bounds.starts)


# Out of a sequence, or back into it.
WindowCopy: TypeAlias = Literal["read", "write", "add"]


class ForwardPass(NamedTuple):
    """The arguments of `Planner.forward` for one layer."""

    layer: LayerInputs
    packed: View | None
    y: View
    final: State
    saved: View | None
    every_c: View | None = None


class BackwardPass(NamedTuple):
    """The arguments of `Planner.backward` for one layer."""

    layer: LayerInputs
    saved: View
    grad_y: View | None
    grad_final: State
    gradients: LayerGradients
    grad_every_c: View | None = None


class Dropout(NamedTuple):
    """Between neighbouring layers, as `Planner.dropout` takes it."""

    probability: float
    seed: View
    layer: int  # the number of the lowest


class ScanArrays(NamedTuple):
    """What a traced cell's pass is given: see traced/code.py. One that it has no use for is None.

    Each but `lengths` and `initial` is (T, B, width), with a stride of 1 along its last axis.
    """

    lengths: View | None  # as in `Boundaries`
    ends: View | None
    steps: View | None
    fixed: View | None
    initial: View | None  # (B, width): the state, or in the backward pass the final one's gradient
    saved: View | None  # contiguous. The forward pass writes it
    grad_y: View | None


class Scan(NamedTuple):
    """One pass of a traced cell."""

    cell: TracedCell
    is_backward: bool
    runs_back: bool  # from the last time to the first
    given: ScanArrays
    matrices: Sequence[View]  # as the forward pass multiplies by them
    result: View  # y or `grads`, and zero in the padding, as `saved` is
    final: View  # (B, state + totals)

    def matrix(self, product: Product) -> View:
        matrix = self.matrices[product.matrix]
        return matrix.swapaxes(0, 1) if product.transposed else matrix

    def written(self) -> list[View | None]:
        return [self.result, self.final, None if self.is_backward else self.given.saved]


class Planner(Protocol):
    """Adds a device's commands to a program. Each `View` is of one of the program's buffers.

    Inputs have any offset and strides, zero and negative included. Outputs are C-contiguous at any
    offset, hold garbage on entry, and are written in full. T, B and H are at least 1.
    """

    def saved_width(self, spec: LayerSpec) -> int:
        """The elements that training keeps for each step of each row."""

    def packed_size(self, spec: LayerSpec) -> int:
        """The elements that `pack` writes. 0 if the device gains nothing from packing once."""

    def pack(
        self, builder: Builder, spec: LayerSpec, weights: Sequence[Weights], packed: View
    ) -> None:
        """Rearrange weights that will not change, for `forward` to read faster."""

    def forward(
        self,
        builder: Builder,
        layer: LayerInputs,
        packed: View | None,
        y: View,
        final: State,
        saved: View | None,
        every_c: View | None = None,
    ) -> None:
        """Run a layer into y (T, B, D*P) and `final`.

        `saved`, (T, B, `saved_width`), is given in training, at the start of its buffer. It takes,
        in a layout of the device's choosing, all that `backward` needs besides `layer`.

        `every_c`, (T, B, D*C), takes the c that each step leaves, and is zero in the padding. Only
        the CPU and MLX's GPU can give it, and not for packed input.
        """

    def backward(
        self,
        builder: Builder,
        layer: LayerInputs,
        saved: View,
        grad_y: View | None,
        grad_final: State,
        gradients: LayerGradients,
        grad_every_c: View | None = None,
    ) -> None:
        """Fill `gradients`. `saved` may come from a call with other threads or other kernels.

        `grad_every_c` has a stride of 1 along its last axis.
        """

    def forward_together(
        self, builder: Builder, passes: Sequence[ForwardPass], dropout: Dropout | None
    ) -> int:
        """Run the first few layers side by side, if that is faster. Returns how many, or 0.

        `passes` are a network's layers, from some layer to the last. Each y is a whole buffer and
        the next layer's x, and the layers' states are neighbouring rows of the same arrays.
        """

    def backward_together(
        self, builder: Builder, passes: Sequence[BackwardPass], dropout: Dropout | None
    ) -> int:
        """The same for the last few. Each grad_y is a whole buffer that the next layer fills."""

    def scan(self, builder: Builder, scan: Scan) -> None:
        """Run one pass of a traced cell."""

    def dropout(
        self, builder: Builder, x: View, probability: float, seed: View, layer: int
    ) -> None:
        """Multiply a contiguous (T, B, F) array in place by `refimpl.dropout_mask`.

        `seed` is one int64, whose bits are the unsigned seed.
        """

    def copy(self, builder: Builder, destination: View, source: View | None) -> None:
        """Copy floats of up to three axes, or write zeros for None."""

    def copy_window(
        self, builder: Builder, how: WindowCopy, window: Window, own: View, sequence: View
    ) -> None:
        """Between a window's own array and a sequence, as `LayerInputs.by_step` gives it.

        The padding that is read may hold anything. A sequence that is written has dense features.
        """

    def window_boundaries(self, builder: Builder, window: Window, own: Boundaries) -> None:
        """Fill in those that are given: a window's lengths, and a reversed window's resets."""

    def executable(self, builder: Builder, outputs: Sequence[View]) -> Any:
        """All the commands, in the form that `Device.run` needs."""


class Device(Protocol):
    """Holds arrays and runs kernels. Safe to use from many threads."""

    name: str  # as users ask for it
    description: str  # the hardware
    dtypes: frozenset[DType]

    @property
    def ops(self) -> Ops:
        """The operations behind `metalrnn.Tensor`."""

    @property
    def planner(self) -> Planner: ...

    def settings(self) -> Hashable:
        """What a plan may depend on that can change while the process runs."""

    def bind(self, arrays: Sequence[Array | None]) -> tuple[list[Layout | None], list[Binding]]:
        """Each array's layout for a signature, and its binding. The caller keeps the arrays."""

    def new_outputs(self, program: Program) -> tuple[list[Array], list[Binding]]:
        """Arrays for a program to write, and their bindings."""

    def run(self, program: Program, bindings: Sequence[Binding], owners: object) -> None:
        """Run a program on its inputs and outputs. `owners` keeps their memory alive."""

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

    def check_array(self, shape: tuple[int, ...], dtype: DType, what: str = "an array") -> int:
        """The bytes of an array, or a refusal if it is past the device's limits."""

    def check_size(self, spec: LayerSpec, T: int, B: int, training: bool) -> None:
        """Refuse a call that is past the device's limits, before anything is allocated."""

    def estimate_seconds(self, spec: LayerSpec, T: int, B: int, training: bool) -> float:
        """Roughly what a layer costs from host arrays to host arrays. Never from a live timing."""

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
