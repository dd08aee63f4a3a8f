"""Checks the recurrent calls of one case."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from metalrnn._tools.fuzz import arguments, compare
from metalrnn._tools.fuzz.arrays import Array, uniform
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.protocol import Refused, Results, TargetModule
from metalrnn._tools.fuzz.reference import Reference
from metalrnn._tools.fuzz.targets import DeviceTarget, FactoryTarget

# Fresh dropout masks are taken never to repeat if the chance is below this.
_COINCIDENCE = 1e-9
# The step of a central difference, and the share of a slope that it may miss in float32.
_STEP, _SLOPE_TOLERANCE = 0.02, 5e-3
_HALF_ROUNDING = {"": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}

ONE_MASK = "one dropout mask for every call"
_OTHER_MASK = "the backward pass ignores the dropout mask, or draws another"


def module_key(call: Recurrent) -> tuple[object, ...]:
    """Calls with one key share a module, as a user's would."""
    types = call.dtype, call.weight_dtype
    return call.kind, call.input_size, call.hidden_size, *types, *call.constructor().values()


class RecurrentChecker:
    def __init__(self, target: DeviceTarget | FactoryTarget) -> None:
        self._target = target
        self._modules: dict[tuple[object, ...], TargetModule] = {}
        self._loaded: dict[TargetModule, dict[str, arguments.ArraySpec]] = {}

    def forward(self, call: Recurrent) -> Callable[[], None]:
        """Check the forward pass, and return the check of the backward pass."""
        abilities = self._target.abilities
        is_library = abilities.is_library
        if call.weight_dtype and call.weight_dtype not in abilities.weight_dtypes:
            raise Refused(f"{call.weight_dtype} weights")
        if call.weight_dtype and is_library and call.mode != "inference":
            raise Refused(f"training with {call.weight_dtype} weights")
        specs = arguments.weights(call)
        weights = arguments.build(specs)
        inputs = arguments.build(arguments.inputs(call)) | arguments.step_controls(call)
        if (key := module_key(call)) not in self._modules:
            self._modules[key] = self._target.module(call)
        module = self._modules[key]
        if self._loaded.get(module) != specs:
            module.load(weights)
            self._loaded[module] = specs

        before = {name: data.copy() for name, data in inputs.items()}
        exact = module.rounded(weights, before) if call.weight_dtype else (weights, before)
        # A torch module gives its results in the type of its weights.
        reference = Reference(
            call, *exact, 0.0 if is_library else _HALF_ROUNDING[call.weight_dtype]
        )
        outputs, backward = module.run(call, inputs, call.dropout_seed)
        # Only our devices use the reference's masks. Others' gradients are checked by differences.
        own_masks = call.drops and call.dropout < 1 and not is_library
        if own_masks:
            _check_shapes(outputs, reference)
        else:
            reference.judge(outputs, ["y", *call.cell.states])

        def check_backward() -> None:
            gradients = {} if call.mode == "inference" else backward()
            if not own_masks:
                reference.judge(gradients, _gradient_names(call, weights, is_library))
            elif call.gradients and _is_smooth(call):
                _check_shapes(gradients, reference)
                _check_slopes(self._target, call, weights, inputs, gradients)
            for name, data in inputs.items():
                if data.tobytes() != before[name].tobytes():
                    compare.require_equal(f"input {name}", data, before[name])

        if call.drops and _is_smooth(call):
            _check_fresh_masks(module, call, inputs)
        return check_backward


def _gradient_names(call: Recurrent, weights: dict[str, Array], is_library: bool) -> list[str]:
    if not (call.gradients or is_library):
        return []
    states = call.cell.initial_states if call.state or is_library else ()
    return [f"grad_{name}" for name in ("x", *states, *weights)]


def _is_smooth(call: Recurrent) -> bool:
    """Whether the results are smooth in the inputs, and depend on each of them."""
    is_plain = not call.weight_dtype and not (
        call.scales or call.outliers or call.has_nan or "weights" in call.views
    )
    return is_plain and not call.cell.is_piecewise_linear


def _check_fresh_masks(module: TargetModule, call: Recurrent, inputs: dict[str, Array]) -> None:
    """Call without a seed until the result changes, or until chance no longer explains it."""
    tokens = int(inputs["lengths"].sum()) if "lengths" in inputs else call.steps * call.batch
    mask_size = tokens * call.directions * call.output_size
    # Minus the logarithm of the chance that a fresh mask equals the last one.
    surprise = -mask_size * math.log(max(call.dropout, 1 - call.dropout))
    if surprise < 0.1 or not call.bias:  # without biases, one layer's mask can hide the next one's
        return
    repeats = math.ceil(-math.log(_COINCIDENCE) / surprise)
    first = module.run(call, inputs, None)[0]["y"].copy()
    if all(np.array_equal(first, module.run(call, inputs, None)[0]["y"]) for _ in range(repeats)):
        detail = f"{repeats + 1} training calls without a seed all gave the same result"
        claim = f"any(not np.array_equal(again(), again()) for _ in range({repeats}))"
        raise compare.Wrong("y", detail, claim, ONE_MASK)


def _check_shapes(got: Results, reference: Reference) -> None:
    """What holds under any mask: the shapes, and where the NaNs are."""
    want = reference.want
    for name in filter(got.__contains__, want):
        if got[name].shape != want[name].shape or (
            (np.isnan(got[name]) > np.isnan(want[name])).any() and not reference.may_overflow(name)
        ):
            compare.require_close(name, got[name], want[name], 0.0)


def _check_slopes(
    target: DeviceTarget | FactoryTarget,
    call: Recurrent,
    weights: dict[str, Array],
    inputs: dict[str, Array],
    gradients: Results,
) -> None:
    """Compare gradients with central differences of the target's own seeded forward pass."""
    incoming = {name.removeprefix("grad_"): np.nan_to_num(inputs[name]) for name in call.gradients}

    def loss(name: str, shift: Array) -> float:
        moved = {name: ((weights | inputs)[name] + shift).astype(call.dtype)}
        module = target.module(call)  # a new one, so that no cache of weights can be blamed
        module.load(weights | moved if name in weights else weights)
        given = inputs | moved if name in inputs else inputs
        outputs, _ = module.run(replace(call, gradients=()), given, call.dropout_seed)
        return sum(float(np.sum(outputs[n] * g, dtype=np.float64)) for n, g in incoming.items())

    squares = sum(float(np.sum(np.square(g, dtype=np.float64))) for g in incoming.values())
    rounding = 1e-6 / _STEP * math.sqrt(squares)
    for name in ("x", "weight_ih_l0", f"weight_ih_l{call.num_layers - 1}"):
        gradient = gradients.get(f"grad_{name}")
        if gradient is None:
            raise compare.missing(f"grad_{name}")
        scale = 1 / math.sqrt(gradient.shape[-1])
        direction = uniform("direction", gradient.shape, scale)
        coarse, fine = (
            (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
            for step in (2 * _STEP, _STEP)
        )
        terms = gradient.astype(np.float64) * direction
        # The gap between the two differences measures their own error.
        limit = _SLOPE_TOLERANCE * math.sqrt(np.sum(terms**2)) + 2 * abs(coarse - fine) + rounding
        if not abs(terms.sum() - fine) <= limit:
            detail = f"along a random direction got a slope of {terms.sum():.5g}, wanted {fine:.5g}"
            slope = f"np.sum({{got}} * uniform('direction', {gradient.shape}, {scale!r}))"
            claim = f"abs({slope} - {fine:.6g}) <= {limit:.3g}  # from central differences"
            raise compare.Wrong(f"grad_{name}", detail, claim, _OTHER_MASK)
