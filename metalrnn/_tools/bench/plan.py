"""The one table of what is compared with what."""

import sys
from importlib.util import find_spec
from typing import Literal, NamedTuple

from metalrnn._tools.bench import cases
from metalrnn._tools.bench.cases import Case
from metalrnn.backend.registry import EMULATED, METALS

Task = Literal["inference", "training"]
TASKS: tuple[Task, ...] = ("inference", "training")
# Two processes have settings of their own: see `workers.environment`.
TORCH_WITHOUT_TRIM = "torch, with a malloc that keeps its memory"
OVERSUBSCRIBED = "metalrnn, with four times the threads"


class Library(NamedTuple):
    """One way to compute a case."""

    name: str
    builder: str  # "module:function" in this package, which returns a `PreparedCall`
    processes: tuple[str, ...]  # it is timed in each, and the best counts
    requires: tuple[str, ...] = ()
    tolerance: float = 1e-4  # how far it may be from our result: float32 errs on both sides
    takes_lengths: bool = True

    def is_installed(self) -> bool:
        return all(find_spec(module) for module in self.requires)

    def can_run(self, case: Case) -> bool:
        return self.is_installed() and (self.takes_lengths or not case.shortest)


class Ratio(NamedTuple):
    """The fastest peer's time over ours."""

    name: str
    ours: Library
    peers: tuple[Library, ...]


class Comparison(NamedTuple):
    suite: str
    device: str
    task: Task
    subject: str
    cases: tuple[Case, ...]
    ratios: tuple[Ratio, ...]

    @property
    def libraries(self) -> list[Library]:
        """Ours first: the others' results are checked against that of the first."""
        peers = [peer for ratio in self.ratios for peer in ratio.peers]
        return list(dict.fromkeys([ratio.ours for ratio in self.ratios] + peers))


def _on_torch(name: str, builder: str, *processes: str, tolerance: float = 1e-4) -> Library:
    return Library(name, f"with_torch:{builder}", processes, ("torch",), tolerance)


_TORCHES = ("torch", TORCH_WITHOUT_TRIM) if sys.platform == "linux" else ("torch",)
_TF32_TOLERANCE = 1e-2
_INT8_TOLERANCE = 5e-2  # for all that are compared with a library whose weights are rounded

METALRNN = Library("mr", "with_metalrnn:recurrent", ("metalrnn",))
METALRNN_OVERSUBSCRIBED = Library("mr, 4x threads", "with_metalrnn:recurrent", (OVERSUBSCRIBED,))
FLOAT16 = Library(
    "mr float16", "with_metalrnn:in_float16", ("metalrnn",), tolerance=_INT8_TOLERANCE
)
INT8 = Library("mr int8", "with_metalrnn:in_int8", ("metalrnn",), tolerance=_INT8_TOLERANCE)
IN_TURN = Library("mr in turn", "with_metalrnn:layers_in_turn", ("metalrnn",))
MATRIX_TILES = Library("mr matrix tiles", "with_metalrnn:on_matrix_tiles", ("metalrnn",))
MODULE = _on_torch("mt", "our_module", "metalrnn.torch")
RECOMPUTING = _on_torch("mt recompute", "our_module_recomputing", "metalrnn.torch")
CELL = _on_torch("mt cell", "our_cell", "metalrnn.torch")
CONVERTED = _on_torch("converted", "our_classifier", "metalrnn.torch")
RESETS = _on_torch("mt resets=", "our_rollout", "metalrnn.torch")
TORCH = _on_torch("torch", "module", *_TORCHES)
TORCH_CELL = _on_torch("torch cell", "cell", *_TORCHES)
UNCONVERTED = _on_torch("unconverted", "classifier", *_TORCHES)
LOOP = _on_torch("torch loop", "rollout", *_TORCHES)
ORT = Library("ORT", "with_onnx:recurrent", ("onnxruntime",), ("onnx", "onnxruntime"))
TORCH_INT8 = _on_torch("torch int8", "module_in_int8", *_TORCHES, tolerance=_INT8_TOLERANCE)
ORT_INT8 = ORT._replace(name="ORT int8", builder="with_onnx:in_int8", tolerance=_INT8_TOLERANCE)

# Nothing spins on an idle GPU, so these share one process and one CUDA context.
CUDA_MODULE = _on_torch("mt", "our_module", "cuda")
CUDA_RECOMPUTING = _on_torch("mt recompute", "our_module_recomputing", "cuda")
CUDA_GRAPH = _on_torch("mt graph", "our_module_replayed", "cuda")
CUDNN = _on_torch("cuDNN", "module", "cuda", tolerance=_TF32_TOLERANCE)
CUDNN_FLOAT32 = _on_torch("cuDNN no TF32", "module_without_tf32", "cuda")
CUDNN_GRAPH = _on_torch("cuDNN graph", "module_replayed", "cuda", tolerance=_TF32_TOLERANCE)
GRAPHS = (CUDA_GRAPH, CUDNN_GRAPH)
CUDA_MATMUL = Library("mr", "with_metalrnn:matmul", ("cuda",))
CUBLAS = _on_torch("cuBLAS", "matmul", "cuda")

MPS = _on_torch("MPS", "module", "torch")
MLX = Library("MLX", "with_mlx:recurrent", ("mlx",), ("mlx",), takes_lengths=False)
MLX_LAYERS = MLX._replace(name="mm", builder="with_mlx:our_layers", processes=("metalrnn.mlx",))

_MR_TO_BEST = Ratio("best peer / mr", METALRNN, (TORCH, ORT))
_MR_TO_TORCH = Ratio("torch / mr", METALRNN, (TORCH,))
_MT_TO_TORCH = Ratio("torch / mt", MODULE, (TORCH,))
_CELLS = (
    Ratio("torch cell / mt cell", CELL, (TORCH_CELL,)),
    Ratio("torch cell / mt", MODULE, (TORCH_CELL,)),
)
_CLASSIFIERS = (Ratio("unconverted / converted", CONVERTED, (UNCONVERTED,)),)
_ROLLOUTS = (Ratio("loop / resets=", RESETS, (LOOP,)),)
_OVERSUBSCRIPTION = (Ratio("4x threads / mr", METALRNN, (METALRNN_OVERSUBSCRIBED,)),)
_CUDA = (
    Ratio("cuDNN / mt", CUDA_MODULE, (CUDNN,)),
    Ratio("no TF32 / mt", CUDA_MODULE, (CUDNN_FLOAT32,)),
    Ratio("graph / graph", CUDA_GRAPH, (CUDNN_GRAPH,)),
)
_STACKS = (Ratio("in turn / mr", METALRNN, (IN_TURN,)),)
_TILES = (Ratio("mr / matrix tiles", MATRIX_TILES, (METALRNN,)),)
_GEMM = (Ratio("cuBLAS / mr", CUDA_MATMUL, (CUBLAS,)),)
_METAL = (
    Ratio("MPS / mr", METALRNN, (MPS,)),
    Ratio("MLX / mr", METALRNN, (MLX,)),
    Ratio("MPS / mt", MODULE, (MPS,)),
)
_MLX = (Ratio("MLX / mm", MLX_LAYERS, (MLX,)),)
_ON_CPU = {
    "inference": (_MR_TO_BEST, _MR_TO_TORCH, _MT_TO_TORCH),
    "training": (_MT_TO_TORCH, _MR_TO_TORCH),
}
_PACKED = {"cpu": (_MT_TO_TORCH,), "cuda": _CUDA[:1], **dict.fromkeys(METALS, _METAL[2:])}
_RECOMPUTE = {
    device: Ratio("mt / mt recompute", recomputing, (usual,))
    for device, recomputing, usual in [
        ("cuda", CUDA_RECOMPUTING, CUDA_MODULE),
        *((name, RECOMPUTING, MODULE) for name in ("cpu", *METALS)),
    ]
}
_UNROUNDED = METALRNN._replace(tolerance=_INT8_TOLERANCE)
_NARROW = (
    Ratio("mr / float16", FLOAT16, (_UNROUNDED,)),
    Ratio("mr / int8", INT8, (_UNROUNDED,)),
)
_NARROW_ON_CPU = (*_NARROW, Ratio("best int8 peer / int8", INT8, (TORCH_INT8, ORT_INT8)))
_OVERSUBSCRIBED_CASES = (cases.TINY, cases.FORECAST, cases.SPEAKER, cases.TAGGER, cases.LM)


def mlx_cases(device: str) -> tuple[Case, ...]:
    """The shapes that `mlx.nn` can express."""
    return tuple(
        c for c in (cases.CPU_CASES if device == "cpu" else cases.GPU_CASES) if not c.shortest
    )


def _scan_ratios(device: str) -> tuple[Ratio, Ratio]:
    """A layer-norm LSTM against its loop, and a traced LSTM against the hand-written one."""
    is_cuda = device == "cuda"
    ours, theirs = (("cuda",),) * 2 if is_cuda else (MODULE.processes, _TORCHES)
    fused = Library("mt layer norm", "with_scan:layer_norm_lstm", ours, ("torch",))
    loop = Library("torch layer norm", "with_scan:layer_norm_loop", theirs, ("torch",))
    traced = Library("mt.Scan", "with_scan:traced_lstm", ours, ("torch",))
    by_hand = CUDA_MODULE if is_cuda else MODULE
    return Ratio("loop / fused", fused, (loop,)), Ratio("mt / mt.Scan", traced, (by_hand,))


COMPARISONS = (
    *(Comparison("shapes", "cpu", task, "LSTM", cases.CPU_CASES, _ON_CPU[task]) for task in TASKS),
    *(Comparison("shapes", "cuda", task, "LSTM", cases.GPU_CASES, _CUDA) for task in TASKS),
    *(
        Comparison("shapes", device, task, "LSTM", cases.GPU_CASES, _METAL)
        for device in METALS
        for task in TASKS
    ),
    *(
        Comparison("shapes", device, task, "LSTM", (cases.STREAM, cases.TINY), (_MR_TO_TORCH,))
        for device in EMULATED
        for task in TASKS
    ),
    Comparison("sizes", "cpu", "inference", "Other sizes", cases.OTHER_SIZES, (_MR_TO_BEST,)),
    Comparison("sizes", "cpu", "training", "Other sizes", cases.OTHER_SIZES, (_MT_TO_TORCH,)),
    Comparison("cells", "cpu", "training", "Other cells", cases.OTHER_CELLS, (_MT_TO_TORCH,)),
    *(
        Comparison("packed", device, task, "One long row", (cases.UNEVEN,), ratios)
        for device, ratios in _PACKED.items()
        for task in TASKS
    ),
    *(
        Comparison("recompute", device, "training", "Recompute", cases.RECOMPUTED, (ratio,))
        for device, ratio in _RECOMPUTE.items()
    ),
    Comparison("narrow", "cpu", "inference", "Narrow weights", cases.NARROW, _NARROW_ON_CPU),
    *(
        Comparison("narrow", device, "inference", "Narrow weights", cases.NARROW, _NARROW)
        for device in ("cuda", *METALS)
    ),
    *(
        Comparison("stacks", device, task, "Layers side by side", cases.STACKS, _STACKS)
        for device in ("cuda", *METALS)
        for task in TASKS
    ),
    *(
        Comparison("tiles", device, task, "Matrix tiles", (cases.TAGGER, cases.WIDE), _TILES)
        for device in METALS
        for task in TASKS
    ),
    *(
        Comparison("mlx", device, task, "MLX layers", mlx_cases(device), _MLX)
        for device in ("cpu", *METALS)
        for task in TASKS
    ),
    *(
        Comparison("scan", device, "training", subject, cases.TRACED, (ratio,))
        for device in ("cpu", "cuda", *METALS)
        for subject, ratio in zip(
            ("Layer-norm LSTM", "Traced LSTM"), _scan_ratios(device), strict=True
        )
    ),
    Comparison("models", "cpu", "inference", "One step", (cases.STREAM,), _CELLS),
    Comparison("models", "cpu", "training", "Classifier", (cases.CLASSIFIER,), _CLASSIFIERS),
    *(Comparison("models", "cpu", task, "Rollout", (cases.ROLLOUT,), _ROLLOUTS) for task in TASKS),
    Comparison(
        "load", "cpu", "inference", "Too many threads", _OVERSUBSCRIBED_CASES, _OVERSUBSCRIPTION
    ),
    Comparison("gemm", "cuda", "inference", "Input product", (cases.WIDE,), _GEMM),
)

# Each suite, with the devices that it is for.
SUITES = {
    "shapes": ("cpu", "cuda", *METALS, *EMULATED),
    "memory": ("cpu", "cuda", *METALS),
    "packed": ("cpu", "cuda", *METALS),
    "recompute": ("cpu", "cuda", *METALS),
    "narrow": ("cpu", "cuda", *METALS),
    "stacks": ("cuda", *METALS),
    "tiles": METALS,  # CUDA only imitates the matrix instructions
    "mlx": ("cpu", *METALS),
    "scan": ("cpu", "cuda", *METALS),
    "sizes": ("cpu",),
    "cells": ("cpu",),
    "models": ("cpu",),
    "scaling": ("cpu",),
    "load": ("cpu",),
    "startup": ("cpu", "cuda", *METALS),
    "gemm": ("cuda",),
}

# Whose peak memory is measured. A CUDA graph holds its memory from the capture on.
MEMORY_LIBRARIES: dict[str, dict[Task, tuple[Library, ...]]] = {
    "cpu": {"inference": (METALRNN, TORCH, ORT), "training": (MODULE, TORCH)},
    "cuda": dict.fromkeys(TASKS, (CUDA_MODULE, CUDNN)),
    **dict.fromkeys(METALS, dict.fromkeys(TASKS, (METALRNN, MODULE, MPS, MLX))),
}

CASES = {case.name: case for comparison in COMPARISONS for case in comparison.cases}
CASES |= {case.name: case for case in cases.TENFOLD}
LIBRARY_NAMES = list(dict.fromkeys(lib.name for c in COMPARISONS for lib in c.libraries))


def packed_libraries(device: str) -> tuple[Library, Library]:
    """Our torch module, and torch's own."""
    [ratio] = _PACKED[device]
    return ratio.ours, ratio.peers[0]


def recompute_libraries(device: str) -> tuple[Library, Library]:
    """Our torch module with `recompute`, and without."""
    return _RECOMPUTE[device].ours, _RECOMPUTE[device].peers[0]


def memory_cases(device: str) -> tuple[Case, ...]:
    return (*cases.CPU_CASES, cases.TENFOLD[0]) if device == "cpu" else cases.GPU_CASES
