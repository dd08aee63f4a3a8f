"""The Hypothesis strategy for cases."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from metalrnn._tools.fuzz import arguments
from metalrnn._tools.fuzz.arrays import integers
from metalrnn._tools.fuzz.case import TORCH_MODES, Case, Gates, Recurrent
from metalrnn._tools.fuzz.cells import CELLS, OF_GATES
from metalrnn._tools.fuzz.draw_cell import draw_cell
from metalrnn._tools.fuzz.draw_program import draw_program
from metalrnn._tools.fuzz.extremes import NETCDF_FILL, draw_exponent, draw_extreme, with_extreme
from metalrnn._tools.fuzz.protocol import Abilities
from metalrnn._tools.fuzz.sampler import Sampler, weighted
from metalrnn.backend.preference import SHORT_LAUNCHES, SHORT_SUMS, SIDE_BY_SIDE

_WORK = 6_000_000  # see `Recurrent.work`: 10 ms of the reference
_SATURATING = 120.0  # Metal's own tanh is NaN past 44
_OVERHANGING = 544  # the least H at which a tiled loop's last band ends past the padded weights

_FAMILIES = weighted({"call": 10, "epoch": 2, "sequence": 3, "program": 10, "gates": 1})
_AXES = ("steps", "batch", "input_size", "hidden_size")
_ARGUMENTS = ("x", "h0", "c0", "grad_y", "grad_h", "grad_c", "lengths", "resets", "weights")
_GRADIENTS = ("grad_y", "grad_h", "grad_c")
_SCALES: tuple[dict[str, float], ...] = (
    *[{}] * 12,
    {"biases": _SATURATING},
    {"c0": _SATURATING},
    {"x": _SATURATING},
    {"biases": 8.0},
    {"weights": 3.0},
    {"biases": _SATURATING, "c0": _SATURATING, "h0": 8.0},
    {"x": 0.05, "biases": 0.05, "h0": 0.05, "c0": 0.05},
)


def _of(weights: dict[Any, int]) -> Callable[[Sampler], Any]:
    items = weighted(weights)
    return lambda sampler: sampler.pick(items)


def _pattern(odds: int) -> Callable[[Sampler], int | None]:
    """Sometimes a number, from which a list is made once the sizes are known."""
    return lambda sampler: sampler.below(256) if sampler.one_in(odds) else None


# A call is drawn as these independent traits, which a sequence changes one at a time.
# `_Recurrents.realised` turns them into the fields of a valid call.
_TRAITS: dict[str, Callable[[Sampler], Any]] = {
    **dict.fromkeys(_AXES, Sampler.size),
    "same": _of({None: 8, ("steps", "batch"): 1, ("hidden_size", "input_size"): 1}),
    "fill": _of({None: 45, -1: 1, 0: 1, 1: 1}),  # H less the largest that a preferred kernel takes
    "empty": _of({None: 60, "steps": 1, "batch": 1}),
    "kind": Sampler.seed,
    "num_layers": _of({1: 10, 2: 4, 3: 3, 4: 1, 5: 1}),
    "bias": _of({True: 4, False: 1}),
    "batch_first": _of({False: 1, True: 1}),
    "dropout": _of({0.0: 13, 0.5: 5, 0.25: 2, 0.9: 1, 1.0: 1}),
    "bidirectional": _of({False: 1, True: 1}),
    "proj_size": _of({0.0: 12, 0.01: 1, 0.5: 2, 0.99: 1}),  # as a share of the hidden size
    "dtype": _of({"float32": 5, "float64": 1}),
    "mode": _of({"inference": 3, "training": 7, "eval": 1}),
    "unbatched": _of({False: 15, True: 1}),
    "state": _of({False: 1, True: 3}),
    "gradients": lambda sampler: sampler.subset(_GRADIENTS) if sampler.one_in(2) else _GRADIENTS,
    "nan_padding": _of({False: 1, True: 1}),
    "nan_weight": _of({False: 4, True: 1}),
    "late_backward": _of({False: 2, True: 1}),
    "container": _of({"array": 8, "tensor": 8, "bounded batch": 1, "bounded time": 1}),
    "scales": lambda sampler: sampler.pick(_SCALES),
    "seed": Sampler.seed,
    "weight_seed": Sampler.seed,
    "dropout_seed": lambda sampler: sampler.below(2**64),
    "prefer": Sampler.seed,
    "lengths": _pattern(3),
    "resets": _pattern(5),
    "nan_at": _pattern(25),
    "views": lambda sampler: sampler.views(_ARGUMENTS),
    "extreme": draw_extreme,
    "gradient_exponent": draw_exponent,
    "packed": _of({False: 3, True: 1}),
    "torch_mode": _of({"": 6} | dict.fromkeys(TORCH_MODES, 1)),
    "warm": _of({False: 1, True: 1}),
    "recompute": _of({False: 4, True: 1}),
    "weight_dtype": _of({None: 2, 0: 1, 1: 1}),  # its place among those that the target has
}
_MOST_PYTHON_STEPS = 100  # for the modes whose gradients take a Python loop over time
# None repeats a call. New weights count for more, since every optimiser step brings them.
_CHANGES = (None, "weight_seed", "weight_seed", "mode", "dropout", *_TRAITS)


def cases(abilities: Abilities) -> st.SearchStrategy[Case]:
    """Cases of every kind that the target has."""
    if abilities.kinds == ("cell",):
        return st.composite(lambda draw: (draw_cell(Sampler(draw), abilities),))()
    families = [f for f in _FAMILIES if f in ("call", "epoch", "sequence", *abilities.kinds)]
    preferences = _Preferences(abilities.kernels)
    recurrents = _Recurrents(abilities, preferences)

    @st.composite
    def change(draw: st.DrawFn) -> dict[str, Any]:
        name = Sampler(draw).pick(_CHANGES)
        return {name: _TRAITS[name](Sampler(draw))} if name else {}

    changes = st.lists(change(), min_size=1, max_size=5)

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        sampler = Sampler(draw)
        family = sampler.pick(families)
        if family == "program":
            prefer = preferences.chosen(sampler.seed(), "program")
            return (replace(draw_program(sampler, abilities.float64), prefer=prefer),)
        if family == "gates":
            return (_gates(sampler, abilities, preferences),)
        sequence = [{name: trait(sampler) for name, trait in _TRAITS.items()}]
        if family == "epoch":
            sequence = _epoch(sequence[0], abilities)
        for changed in draw(changes) if family == "sequence" else ():
            sequence.append(sequence[-1] | changed)
        calls = tuple(map(recurrents.realised, sequence))
        return calls if sum(call.work for call in calls) <= _WORK else calls[:1]

    return case()


def _epoch(traits: dict[str, Any], abilities: Abilities) -> list[dict[str, Any]]:
    """Training steps, then inference on the same module and shape."""
    # Three calls of a shape show a cache that goes stale. On our GPUs they would be too slow.
    seeds = [traits["seed"] ^ n for n in range(3 if abilities.device in ("cpu", None) else 1)]
    return [traits | {"mode": m, "seed": seed} for m in ("training", "inference") for seed in seeds]


class _Preferences:
    """Picks kernels to prefer, so that those for large sizes are checked on small ones too."""

    def __init__(self, kernels: tuple[str, ...]) -> None:
        # By the kind of call, the groups of kernels that compete for one task.
        self._groups: dict[str, dict[str, list[str]]] = {kind: {} for kind in (*CELLS, "program")}
        for name in (*kernels, SHORT_LAUNCHES, SHORT_SUMS, SIDE_BY_SIDE) if kernels else ():
            cell, loop = re.search("|".join(CELLS), name), re.search("(forward|backward)_", name)
            task = loop[0] if loop else name.partition("[")[0]
            for kind in [cell[0]] if cell else self._groups:
                self._groups[kind].setdefault(task, []).append(name)

    def chosen(self, seed: int, kind: str) -> tuple[str, ...]:
        """No kernel for a quarter of the seeds; else one kernel each for most of the tasks."""
        if seed % 4 == 0:
            return ()
        groups = self._groups[kind].values()
        # Among several kernels, leaving the choice to the device is one more alternative.
        picks = (n % (len(g) + 1) for g, n in zip(groups, _numbers(seed, len(groups)), strict=True))
        return tuple(group[pick - 1] for group, pick in zip(groups, picks, strict=True) if pick)


class _Recurrents:
    def __init__(self, abilities: Abilities, preferences: _Preferences) -> None:
        self._abilities, self._preferences = abilities, preferences
        self._kinds = weighted({k: c.frequency for k, c in CELLS.items() if k in abilities.kinds})

    def realised(self, traits: dict[str, Any]) -> Recurrent:
        """The nearest call to the traits that is valid, quick, and meant for this target."""
        traits = traits | dict(self._abilities.fixed)
        fields, abilities = dict(traits), self._abilities
        if same := fields.pop("same"):
            fields[same[1]] = fields[same[0]]
        if empty := fields.pop("empty"):
            fields[empty] = 0
        extreme = fields.pop("extreme")
        fields["kind"] = self._kinds[traits["kind"] % len(self._kinds)]
        fields["prefer"] = self._preferences.chosen(traits["prefer"], fields["kind"])
        held = re.findall(r"\bsize=(\d+)", " ".join(fields["prefer"]))
        if (fill := fields.pop("fill")) is not None and held:
            fields["hidden_size"] = min(map(int, held)) + fill
        elif fill is not None and "forward_tiled" in " ".join(fields["prefer"]):
            fields["hidden_size"] = _OVERHANGING
        narrow = fields.pop("weight_dtype")
        if "narrow=1" in " ".join(fields["prefer"]):  # no other call could use that kernel
            narrow, fields["mode"] = fields["seed"] % 2, "inference"
        if not abilities.float64:
            fields["dtype"] = "float32"
        if not abilities.is_library:
            fields |= {"container": "array", "late_backward": False, "nan_at": None}
        if abilities.is_drop_in and fields["packed"]:
            fields |= {"lengths": fields["lengths"] or fields["seed"], "resets": None}
        is_ours = abilities.is_library or abilities.is_drop_in
        fields["recompute"] &= is_ours and fields["mode"] != "inference"
        if fields["dropout"]:  # it acts between layers
            fields["num_layers"] = max(fields["num_layers"], 2)
        if fields["unbatched"]:
            fields |= {"batch": 1, "lengths": None}
            fields["container"] = "array" if fields["container"] == "array" else "tensor"
        # A NaN weight must not reach padding. Its product with a zero state is not specified.
        has_padding = fields["lengths"] is not None and fields["resets"] is None
        fields["nan_weight"] &= has_padding and fields["state"] and abilities.is_library
        fields["proj_size"] = 0  # it follows the hidden size, which may yet be cut
        call = _affordable(Recurrent(**fields))

        T, B, H = call.steps, call.batch, call.hidden_size
        share = traits["proj_size"] if call.cell.may_project else 0
        gradients = () if call.mode == "inference" else call.gradients
        call = replace(
            call,
            proj_size=min(int(share * H) + 1, H - 1) if share else 0,
            gradients=tuple(name for name in gradients if name in call.cell.gradients),
            gradient_exponent=call.gradient_exponent if gradients else 0,
            lengths=_lengths(fields["lengths"], T, B),
            resets=_resets(fields["resets"], T, B),
            nan_at=None
            if fields["nan_at"] is None or not T * B
            else divmod(fields["nan_at"] % (T * B), B),
            # Large recurrent weights make a long sequence chaotic, and then any result passes.
            scales={} if T > 8 and "weights" in call.scales else call.scales,
        )
        # Where the target has dropout masks of its own, the reference cannot judge extreme values.
        if extreme and (abilities.is_library or not call.drops):
            call = with_extreme(call, extreme)
        if abilities.is_drop_in:
            call = _fit_for_torch(call)
        else:
            call = replace(call, packed=False, torch_mode="", warm=False)
        if narrow is not None and _may_be_narrow(call, abilities):
            return replace(call, weight_dtype=abilities.weight_dtypes[narrow])
        return call


def _may_be_narrow(call: Recurrent, abilities: Abilities) -> bool:
    if not (abilities.weight_dtypes and call.dtype == "float32" and call.fits_narrow_types):
        return False
    if abilities.is_library:
        return call.mode == "inference"
    # A torch module's inputs and results are narrow too, which is too coarse for these.
    is_extreme = call.scales or call.outliers or call.gradient_exponent
    return not (is_extreme or call.drops or call.torch_mode)


def _fit_for_torch(call: Recurrent) -> Recurrent:
    """Leaves out what torch's own tools cannot take."""
    can_pack = bool(call.lengths) and 0 not in arguments.step_controls(call)["lengths"]
    call = replace(call, packed=call.packed and can_pack and call.resets is None)
    if call.torch_mode == "install":  # torch's operators take packed input, but no keywords
        call = replace(
            call, packed=can_pack, lengths=call.lengths if can_pack else None, resets=None
        )
    if call.torch_mode in ("batched gradients", "higher derivatives"):
        if call.steps * call.num_layers > _MOST_PYTHON_STEPS:
            return replace(call, torch_mode="")
        call = replace(call, outliers={}, scales={})  # torch's arithmetic does these, not ours
    if call.torch_mode == "saved-tensor hooks":  # one NaN or huge value would spoil all the others
        call = replace(call, nan_padding=False, outliers={}, scales={})
    return call


def _affordable(call: Recurrent) -> Recurrent:
    """Keeps the largest axis, and cuts the others for as long as the call is too slow."""
    _, *others = sorted(_AXES, key=lambda axis: -getattr(call, axis))
    cuts: list[tuple[str, Any]] = [("num_layers", 2), *((axis, 3) for axis in others)]
    last_cuts = [(axis, 2) for axis in others]
    for name, most in [*cuts, ("num_layers", 1), ("bidirectional", False), *last_cuts]:
        if call.work > _WORK:
            call = replace(call, **{name: min(getattr(call, name), most)})
    return call


def _numbers(seed: int, count: int) -> list[int]:
    numbers: list[int] = integers(str(seed), (count,), "uint16").tolist()
    return numbers


def _lengths(pattern: int | None, T: int, B: int) -> tuple[int, ...] | None:
    if pattern is None:
        return None
    if pattern % 8 == 0:
        return (T,) * B
    shortest = 0 if pattern % 8 > 5 else min(T, 1)
    return tuple(shortest + number % (T + 1 - shortest) for number in _numbers(pattern, B))


def _resets(pattern: int | None, T: int, B: int) -> tuple[tuple[int, int], ...] | None:
    if pattern is None:
        return None
    odds = max(2 + pattern % 3, T * B // 64)  # a long list would be slow to send and to read
    hits = np.flatnonzero(np.array(_numbers(pattern, T * B)) % odds == 0)
    return tuple(divmod(hit, B) for hit in hits.tolist())


def _gates(sampler: Sampler, abilities: Abilities, preferences: _Preferences) -> Gates:
    leading = [
        sampler.below(5) + 1 if not sampler.one_in(30) else 0 for _ in range(sampler.below(3))
    ]
    scale = sampler.pick((1.0, 8.0, _SATURATING, _SATURATING, 1e20, NETCDF_FILL))
    return Gates(
        shape=(*leading, sampler.size()),
        dtype="float64" if sampler.one_in(4) and abilities.float64 else "float32",
        gradients=sampler.subset(("grad_h", "grad_c")),
        container=sampler.pick(("array", "tensor", "tensor")),
        seed=sampler.seed(),
        scales=dict.fromkeys(sampler.subset(("preactivation", "c_prev")), scale),
        prefer=preferences.chosen(sampler.seed(), OF_GATES),
        gradient_exponent=draw_exponent(sampler),
        views=sampler.views(("preactivation", "c_prev", "grad_h", "grad_c")),
    )
