"""One layer on random data, for checking a device's kernels and for timing them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from metalrnn.backend import axes, programs
from metalrnn.backend.arrays import Array
from metalrnn.backend.program import FIRST_WEIGHT, Mode, Signature
from metalrnn.backend.protocol import Device
from metalrnn.backend.spec import LayerSpec, NetworkSpec

HostArray = NDArray[Any]


class Sample:
    """The host's data, which any device can be given."""

    def __init__(self, spec: LayerSpec, T: int, B: int) -> None:
        rng = np.random.default_rng(0)

        def random(shape: tuple[int, ...], scale: float = 1.0) -> HostArray:
            return ((2 * rng.random(shape, spec.dtype) - 1) * scale).astype(spec.dtype, copy=False)

        self.network = NetworkSpec(spec)
        states = axes.state_shapes(self.network, "TBF", B)
        self.x = random((T, B, spec.input_size), 2.0)
        self.grad_y = random((T, B, spec.directions * spec.output_size))
        self.state, self.grad_state = ([*map(random, states)] for _ in range(2))
        self.lengths = (T - np.arange(B) % min(T, 3)).astype(np.int32)
        self.resets = np.arange(T * B).reshape(T, B) % 7 == 6
        shapes, scale = self.network.weight_shapes(), spec.hidden_size**-0.5
        self.weights = {name: random(shape, scale) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            if kind := spec.type_of(name):  # `Trial` can then narrow them with no loss
                self.weights[name] = kind.widened(kind.narrowed(self.weights[name]), shape)


class Trial:
    """A sample's two passes on a device. Each pass writes the same outputs every time."""

    def __init__(self, device: Device, sample: Sample) -> None:
        def upload(array: HostArray | None) -> Array:
            return None if array is None else device.upload(array, array.dtype)

        self._device, self._sample = device, sample
        state = [*sample.state, None][:2]
        given = [sample.x, *state, sample.lengths, sample.resets, None, *sample.weights.values()]
        self._inputs = [*map(upload, given)]
        self._forward_inputs = self._inputs.copy()  # the backward pass takes no narrow weights
        for number, (name, values) in enumerate(sample.weights.items(), start=FIRST_WEIGHT):
            if kind := sample.network.first.type_of(name):
                self._forward_inputs[number] = upload(kind.narrowed(values))
        self._incoming = [*map(upload, [sample.grad_y, *sample.grad_state])]
        self._wanted = tuple(a is not None and a.dtype.kind == "f" for a in given)
        self._outputs: dict[Mode, list[Array]] = {}

    def forward(self) -> None:
        self._run("training", self._forward_inputs, ())

    def backward(self) -> None:
        saved = self._outputs["training"][-1]
        self._run("backward", [*self._inputs, saved, *self._incoming], self._wanted)

    def results(self) -> list[HostArray]:
        """Run both passes. Gives y, the final state, and the gradients in the inputs' order."""
        self.forward()
        self.backward()
        arrays = self._outputs["training"][:-1] + self._outputs["backward"]
        return [*map(self._device.download, arrays)]

    def inferred(self) -> list[HostArray]:
        """y and the final state from inference, which may have kernels of its own."""
        self._run("inference", self._forward_inputs, ())
        return [*map(self._device.download, self._outputs["inference"])]

    def _run(self, mode: Mode, inputs: list[Array], wanted: tuple[bool, ...]) -> None:
        device, network = self._device, self._sample.network
        if mode == "backward":
            network = network._replace(first=network.first.wide())
        layouts, bindings = device.bind(inputs)
        signature = Signature(network, mode, "TBF", tuple(layouts), wanted=wanted)
        program = programs.program_for(device, *signature)
        if mode not in self._outputs:
            # Pooled memory might hold an earlier trial's results, and hide what was not written.
            wrong = [np.broadcast_to(view.dtype.type(7), view.shape) for view in program.outputs]
            self._outputs[mode] = [device.upload(array, array.dtype) for array in wrong]
        device.run(program, bindings + device.bind(self._outputs[mode])[1], self)
