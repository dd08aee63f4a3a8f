"""Which way a layer runs. It depends on the shape, the thread count and stored tuning alone."""

import functools
from typing import Literal, NamedTuple, TypeAlias, get_args

from metalrnn.backend.cell import Cell
from metalrnn.backend.cpu import machine
from metalrnn.backend.resources import macos, tuning
from metalrnn.backend.spec import LayerSpec
from metalrnn.refimpl.tuned.cache_keys import source_digest
from metalrnn.refimpl.tuned.drivers.backward import backward
from metalrnn.refimpl.tuned.drivers.forward import forward

Method: TypeAlias = Literal["packed", "in_place", "blas"]
Split: TypeAlias = Literal["serial", "rows", "units"]

# The bytes of weights that one core can keep in its cache. Except on a Mac, a recent x86's L2.
CACHE_BYTES = macos.cache_bytes_per_core() or 1 << 20
FLOPS = 1e11  # of one core, in float32
SERIAL_SECONDS = 30e-6  # less work than this does not pay for a second thread

_NEAR_BYTES = (1 << 20) // 6  # weights that are so few that reading them costs little
_PAIRED_STEPS = 4
_FEWEST_GROUPS, _MOST_GROUPS = 3, 8  # more groups read fewer weights, but wait more for the cell
_PART_BYTES = 128 << 10  # of a group's weights: enough for a thread to pay for meeting the others
FEW_ROWS = 6  # a product of fewer rows is no quicker, since it waits for its weights
MEMBER_SECONDS = 2e-6  # the least work in a step that pays for one more thread
_IN_PLACE_TOKENS = 16  # packing pays for itself with more tokens; backward, with twice as many
_CHUNK_TOKENS = 128
_MOST_TURNS = 8  # shares for a thread: each has its own sums of the weights' gradients
_BLAS_TOKENS, _BLAS_WEIGHTS = 256, 1 << 16  # the smallest product that counts as large
# Published float32 figures for the M1: its matrix unit gives one thread at least 600 GFLOP/s, and a
# core's vector code peaks at 100. With more threads than this, only a timing can tell.
_MATRIX_UNIT_THREADS = 6


class Problem(NamedTuple):
    """One pass of one layer."""

    spec: LayerSpec
    T: int  # at most
    B: int
    backward: bool
    prepacked: bool = False
    grad_x: bool = False

    @property
    def seconds(self) -> float:
        """Roughly, on one core."""
        return core_seconds(self.spec, self.T, self.B) * (2 if self.backward else 1)


class Pairing(NamedTuple):
    """How a shard of one row reads W_hh once for two steps: see drivers/paired.py."""

    groups: int  # at most
    parts: int  # of each group: the threads that a shard would have, given the cores


class Choice(NamedTuple):
    kernel: str
    method: Method
    split: Split
    workers: int
    shares: int  # of the rows
    shard_workers: int  # the most workers that one shard can use
    chunk_steps: int
    pairing: Pairing | None


def kernel_name(cell: Cell, backward: bool, method: Method, split: Split) -> str:
    return f"{cell.name}_{'backward' if backward else 'forward'}_{method}_{split}"


def ways() -> list[tuple[Method, Split]]:
    methods: list[Method] = ["packed", "in_place"]
    if machine.gemm(4) and machine.gemm(8):
        methods.append("blas")
    return [(method, split) for method in methods for split in get_args(Split)]


def weight_count(spec: LayerSpec, recurrent_only: bool = False) -> int:
    """The elements in one direction's weight matrices."""
    depth = spec.output_size + (0 if recurrent_only else spec.input_size)
    return (spec.cell.gates * depth + spec.proj_size) * spec.hidden_size


def core_seconds(spec: LayerSpec, T: int, B: int) -> float:
    """Roughly the time of a forward pass on one core."""
    cell = 64 * spec.hidden_size + 2048  # the gates and the bookkeeping, in multiply-adds
    row = (weight_count(spec) + cell) * spec.dtype.itemsize / 4
    return 2 * spec.directions * row * T * max(B, FEW_ROWS) / FLOPS


def choose(problem: Problem, threads: int, cores: int, preferred: frozenset[str]) -> Choice:
    spec, B = problem.spec, problem.B
    threads = max(1, min(threads, int(2 * problem.seconds / SERIAL_SECONDS)))
    shares = _shares(problem, threads)
    step = 2 * weight_count(spec, problem.T > 1) * max(B // shares, FEW_ROWS) / FLOPS
    shard_workers, shards = max(1, int(step / MEMBER_SECONDS)), spec.directions * shares
    threads = min(threads, shards * shard_workers)
    shard_workers += (
        step >= MEMBER_SECONDS
    )  # a thread that has finished its own shard is there anyway
    workers = min(threads, cores)  # more could only take turns; the shares, and so the bits, stay
    usual: Split = "serial" if threads == 1 else "rows" if threads <= shards else "units"

    asked = [way for way in ways() if kernel_name(spec.cell, problem.backward, *way) in preferred]
    method, split = asked[0] if asked else (_method(problem, threads), usual)
    chunk_steps = _chunk_steps(problem, method, -(-B // shares))
    if split != usual:
        # A forced split gives a small call what a large one has: uneven shares, and several chunks.
        shares = min(B, 3) if split == "rows" else 1
        chunk_steps = min(chunk_steps, -(-problem.T // 3))
        threads = shard_workers = workers = {"serial": 1, "rows": 2, "units": 2 * spec.directions}[
            split
        ]
    name = kernel_name(spec.cell, problem.backward, method, split)
    pairing = None
    if shares == B and method != "in_place" and not spec.proj_size:
        parts = -(-threads // (spec.directions * shares))
        pairing = Pairing(_MOST_GROUPS, parts) if asked else _pairing(problem, parts)
    return Choice(
        name, method, split, workers, shares, min(shard_workers, workers), chunk_steps, pairing
    )


def _pairing(problem: Problem, parts: int) -> Pairing | None:
    """None unless it pays. Threads meet after each group; backward, that costs twice as much."""
    size, groups = _recurrent_bytes(problem.spec), _MOST_GROUPS
    if parts > 1:
        groups = min(groups, size // (parts * _PART_BYTES * (1 + problem.backward)))
    pays = problem.T >= _PAIRED_STEPS and size > _NEAR_BYTES and groups >= _FEWEST_GROUPS
    return Pairing(groups, parts) if pays else None


def _recurrent_bytes(spec: LayerSpec) -> int:
    return weight_count(spec, True) * spec.dtype.itemsize


def _method(problem: Problem, threads: int) -> Method:
    spec, tokens = problem.spec, problem.T * problem.B
    if tokens <= _IN_PLACE_TOKENS * (1 + problem.backward) and not problem.prepacked:
        return "in_place"
    large = spec.cell.gates * spec.hidden_size * spec.input_size >= _BLAS_WEIGHTS
    if large and tokens >= _BLAS_TOKENS and machine.gemm(spec.dtype.itemsize):
        is_safe = spec.dtype.itemsize == 4 and threads <= _MATRIX_UNIT_THREADS
        untuned = "blas" if is_safe and machine.has_matrix_unit() else "packed"
        winner = tuned().get(tuning_key(spec, problem.backward), untuned)
        return "blas" if winner == "blas" else "packed"
    return "packed"


def shares_of_rows(recurrent_bytes: int, B: int, threads: int) -> int:
    """How many shares of the rows to make. They never wait, but each reads all the weights."""
    fewest_rows = 64  # enough to hide the reading of weights that are far away
    if recurrent_bytes <= _NEAR_BYTES:
        fewest_rows = 2  # a step is too short to split by units
    elif recurrent_bytes <= CACHE_BYTES * 3 // 4:
        fewest_rows = 8
    return max(1, min(threads, B // fewest_rows))


def _shares(problem: Problem, threads: int) -> int:
    each = threads // problem.spec.directions
    shares = shares_of_rows(_recurrent_bytes(problem.spec), problem.B, each)
    small = weight_count(problem.spec) * problem.spec.dtype.itemsize <= _NEAR_BYTES
    if problem.backward and small and problem.B // shares > _CHUNK_TOKENS:
        # Even one step would overflow a chunk, so each thread takes several shares in turn.
        return shares * min(2 * problem.B // (shares * _CHUNK_TOKENS), _MOST_TURNS)
    return shares


def _chunk_steps(problem: Problem, method: Method, rows: int) -> int:
    """The steps in a chunk: enough to pay for reading W_ih, and few enough to stay in cache."""
    tokens = 1024 if method == "blas" else _CHUNK_TOKENS
    if problem.T * rows <= 2 * tokens:
        return problem.T  # one chunk needs no packed copy of W_ih, and no partial sums of gradients
    return max(1, min(problem.T, tokens // rows))


def tuning_key(spec: LayerSpec, backward: bool) -> str:
    return f"large {spec.dtype} products, {'backward' if backward else 'forward'}"


def tuning_identity() -> tuple[str, str]:
    """The device and the digest that this machine's tuning is stored under."""
    return f"cpu {machine.description()}", source_digest(forward.__module__, backward.__module__)


@functools.cache
def tuned() -> dict[str, str]:
    return tuning.load(*tuning_identity())
