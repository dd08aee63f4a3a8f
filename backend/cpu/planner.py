"""The CPU's commands: a job for each pass of a layer, and the small work between the jobs."""

from collections.abc import Callable, Iterable, Sequence
from typing import get_args

import numpy as np

from metalrnn.backend import cells
from metalrnn.backend.arrays import View
from metalrnn.backend.cpu import choice, commands, machine, threads
from metalrnn.backend.cpu.choice import Problem
from metalrnn.backend.cpu.commands import BYTE, CANCELLED, Field, Work
from metalrnn.backend.cpu.job_layout import JobLayout, job_layout
from metalrnn.backend.cpu.scan_layout import scan_layout
from metalrnn.backend.dropout import threshold_and_scale
from metalrnn.backend.layout import Layout
from metalrnn.backend.preference import preferred
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import (
    Boundaries,
    LayerGradients,
    LayerInputs,
    Scan,
    State,
    Window,
    WindowCopy,
)
from metalrnn.backend.spec import LayerSpec, Weights
from metalrnn.refimpl.tuned.drivers.dropout import dropout
from metalrnn.refimpl.tuned.drivers.pack import pack_forward
from metalrnn.refimpl.tuned.drivers.rows import copy_rows, sort_rows
from metalrnn.refimpl.tuned.drivers.windows import copy_window, window_boundaries

_EXACT_STEPS = 16  # longer calls share a job's layout with all up to the next power of two
_ARRAYS = 12  # of a `Job`
_INT64 = np.dtype(np.int64)
_BIASES: tuple[str, ...] = ("bias_ih", "bias_hh")


def kernels() -> list[str]:
    return [
        choice.kernel_name(cell, backward, *way)
        for cell in cells.BY_NAME.values()
        for backward in (False, True)
        for way in choice.ways()
    ]


class CpuPlanner:
    """See `protocol.Planner`. Each list of fields is in the order of its driver's record."""

    executable = staticmethod(commands.executable)

    def __init__(self, team: threads.HostTeam | None) -> None:
        self._team = team

    def settings(self) -> tuple[int, int]:
        return threads.count_for(self._team), threads.cores()

    def saved_width(self, spec: LayerSpec) -> int:
        return spec.directions * (spec.cell.saved * spec.hidden_size + spec.proj_size)

    def packed_size(self, spec: LayerSpec) -> int:
        return self._packing(spec).packed_bytes // spec.dtype.itemsize

    def pack(
        self, builder: Builder, spec: LayerSpec, weights: Sequence[Weights], packed: View
    ) -> None:
        builder.settings = self.settings()
        layout = self._packing(spec)._replace(kernel="", drivers=(pack_forward,))
        weights = _with_floats(builder, spec, weights, _BIASES)
        _add_job(builder, layout, 0, packed, [None] * 4, [], weights, writes=[packed])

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
        layout = self._layout(builder, layer, backward=False, prepacked=packed is not None)
        tables = [
            *_add_sort(builder, layer.bounds.lengths, *layer.sizes()[:2]),
            layer.bounds.starts,
            saved,
        ]
        by_step = layer.by_step
        arrays = [layer.bounds.resets, by_step(layer.x), *layer.initial, by_step(y), *final]
        arrays.append(every_c)
        writes = [y, *final, every_c, saved]
        # The BLAS takes only floats. It runs on so many steps that their copy costs little.
        in_floats = _BIASES + ("weight_ih",) * (layout.method == "blas")
        weights = _with_floats(builder, layer.spec, layer.weights, in_floats)
        _add_job(builder, layout, layer.sizes()[0], packed, tables, arrays, weights, writes)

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
        grad_x, reverse = gradients.x, None
        layout = self._layout(builder, layer, backward=True, grad_x=grad_x is not None)
        if grad_x and layer.spec.directions == 2:
            reverse = builder.scratch(grad_x.shape, grad_x.dtype)
        outputs = [grad_x, reverse, *gradients.initial]
        tables = [
            *_add_sort(builder, layer.bounds.lengths, *layer.sizes()[:2]),
            layer.bounds.starts,
            saved,
        ]
        x, grad_y, *grads_x = map(layer.by_step, [layer.x, grad_y, grad_x, reverse])
        arrays = [layer.bounds.resets, x, *layer.initial, grad_y, *grad_final, grad_every_c]
        arrays += [*grads_x, *gradients.initial]
        weights = [*layer.weights, *gradients.weights]
        writes = outputs + [array for direction in gradients.weights for array in direction]
        _add_job(builder, layout, layer.sizes()[0], None, tables, arrays, weights, writes)

    def forward_together(self, *_: object) -> int:
        """One layer keeps all the threads busy, so the CPU takes layers in turn."""
        return 0

    backward_together = forward_together

    def scan(self, builder: Builder, scan: Scan) -> None:
        (T, B, width), dtype, given = scan.result.shape, scan.result.dtype, scan.given
        builder.settings = settings = self.settings()
        layout = scan_layout(
            scan.cell, scan.is_backward, dtype, _bound(T), B, settings, preferred()
        )
        code, saved = scan.cell.code(scan.is_backward), scan.written()[-1]
        tail: list[Field] = [scan.runs_back, code.state, code.totals, width]
        tail += [saved.shape[2] if saved else 0, *layout.sizes]
        for array in *given[1:], scan.result, scan.final:
            tail += _array(array and _three_axes(array))
        for fields, product in layout.parts:
            tail += [*fields, *_array(product and _three_axes(scan.matrix(product)))]
        tables = [*_add_sort(builder, given.lengths, T, B), None, None]
        _add_job(builder, layout.job, T, None, tables, [], [tail], scan.written())

    def dropout(
        self, builder: Builder, x: View, probability: float, seed: View, layer: int
    ) -> None:
        fields: list[Field] = [x, seed, *x.shape, x.dtype.itemsize, layer]
        fields += threshold_and_scale(probability)
        _add(builder, "dropout", dropout, fields, writes=[x])

    def copy(self, builder: Builder, destination: View, source: View | None) -> None:
        if destination.layout.size:
            zeros, _ = machine.constants(destination.dtype)
            fields = _array(_three_axes(source)) if source else [zeros, 0, 0, 0]
            into = _three_axes(destination)
            fields += [*_array(into), *into.shape, machine.copy_routine(into.dtype)]
            _add(builder, "strided_copy", copy_rows, fields, writes=[destination])

    def copy_window(
        self, builder: Builder, how: WindowCopy, window: Window, own: View, sequence: View
    ) -> None:
        routine = machine.add_routine if how == "add" else machine.copy_routine
        fields = [*_window(window), get_args(WindowCopy).index(how), *_array(own)]
        fields += [*_array(sequence), own.shape[2], routine(own.dtype)]
        _add(builder, "window_copy", copy_window, fields, [own if how == "read" else sequence])

    def window_boundaries(self, builder: Builder, window: Window, own: Boundaries) -> None:
        fields = [*_window(window), own.lengths, own.resets, *_array(window.bounds.resets)]
        _add(builder, "window_boundaries", window_boundaries, fields, writes=own)

    def _layout(self, builder: Builder, layer: LayerInputs, **flags: bool) -> JobLayout:
        T, B, _ = layer.sizes()
        settings = self.settings()
        layout = job_layout(Problem(layer.spec, _bound(T), B, **flags), *settings, preferred())
        # A small call's plan is the same under all settings, and reading them would slow it down.
        if layout.workers > 1 or layout.seconds >= choice.SERIAL_SECONDS:
            builder.settings = settings
        return layout

    def _packing(self, spec: LayerSpec) -> JobLayout:
        """Packed weights are laid out alike for every T, B and thread count."""
        return job_layout(Problem(spec, 1, 1, False, prepacked=True), *self.settings(), frozenset())


def _bound(T: int) -> int:
    return T if T <= _EXACT_STEPS else 1 << (T - 1).bit_length()


def _add(
    builder: Builder,
    kernel: str,
    driver: Callable[[int], None],
    fields: list[Field],
    writes: Iterable[View | None],
) -> None:
    """A command that one thread runs, on a record of its own."""
    record = builder.scratch((len(fields),), _INT64)
    arrays = [field for field in fields if isinstance(field, View)]
    builder.add(kernel, arrays, [*writes, record], Work(record, [driver], fields))


def _with_floats(
    builder: Builder, spec: LayerSpec, weights: Sequence[Weights], fields: Sequence[str]
) -> Sequence[Weights]:
    """The weights, with a widened copy in place of each of those fields that is narrow."""
    if not (spec.matrix_type or spec.other_type):
        return weights
    shapes = spec.weight_shapes()

    def widened(field: str, source: View) -> View:
        wide = builder.scratch(shapes[field], spec.dtype)
        into = _three_axes(wide)
        record = _array(source.with_layout(into.layout._replace(offset=source.layout.offset)))
        record += [
            *_array(into),
            *into.shape,
            machine.copy_routine(spec.dtype, spec.type_of(field)),
        ]
        _add(builder, "", copy_rows, record, writes=[wide])
        return wide

    narrow = [field for field in fields if field in shapes and spec.type_of(field)]
    return [own._replace(**{f: widened(f, getattr(own, f)) for f in narrow}) for own in weights]


def _add_sort(builder: Builder, lengths: View | None, T: int, B: int) -> tuple[View, View | None]:
    """A job's `order` and `lengths`."""
    ranked = builder.scratch((2, B), _INT64)
    _add(builder, "", sort_rows, [lengths, ranked, T, B], writes=[ranked])
    return ranked, lengths and ranked.rows(1, 1)


def _add_job(
    builder: Builder,
    layout: JobLayout,
    T: int,
    packed: View | None,
    tables: Sequence[View | None],  # `order`, `lengths`, `starts` and `saved`
    arrays: Sequence[View | None],  # from `resets` on; the rest are absent
    tail: Sequence[Sequence[Field]],  # what follows the `Job`, such as each direction's weights
    writes: Sequence[View | None],
) -> None:
    workspace = builder.scratch((layout.workspace_bytes,), BYTE)
    packed = packed or workspace.rows(layout.packed, 0)
    fields: list[Field] = [T, workspace, CANCELLED, packed, *tables]
    for array in arrays:
        fields += _array(array)
    fields += _array(None) * (_ARRAYS - len(arrays))
    following = [field for group in tail for field in group]
    fields += following
    flat = [field for field in following if isinstance(field, View)]
    work = Work(
        workspace,
        layout.drivers,
        fields,
        layout.head,
        layout.workers,
        layout.counters,
        layout.seconds,
    )
    builder.add(layout.kernel, [packed, *tables, *arrays, *flat], [*writes, workspace], work)


def _array(view: View | None) -> list[Field]:
    """The fields of an `Array`."""
    if view is None:
        return [0, 0, 0, 0]
    plane, row, element, *_ = *view.layout.strides, 0
    size = view.dtype.itemsize
    return [view, plane * size, row * size, element * size]


def _window(window: Window) -> list[Field]:
    """The fields of the drivers' `Window`."""
    (lengths, _, starts), *sizes = window
    return [*map(int, sizes), lengths, starts]


def _three_axes(view: View) -> View:
    shape, strides, offset = view.layout
    missing = 3 - len(shape)
    return view.with_layout(Layout((1,) * missing + shape, (0,) * missing + strides, offset))
