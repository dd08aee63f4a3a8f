"""Sends a `Series` to an NVIDIA GPU in chains of launches, which are CUDA graphs.

A launch from Python costs the host more than a small step costs the GPU. A graph's arguments are
fixed when it is built, so a chain's launches hold only their own place in it. They read the rest
from a mailbox on the GPU, which one launch before them fills. So a chain serves any call.
"""

import ctypes
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from metalrnn.backend.launchers.base import MAX_PARAMS_BYTES, Series
from metalrnn.backend.launchers.cuda_source import MAILBOXES, PARAMS_START, POSTING_START
from metalrnn.backend.resources import locks

_SHORTEST, _LONGEST = 8, 128  # chains, whose lengths are powers of two
_MOST_CHAINS = 128
_PROGRAMMATIC = 1  # an edge's type and port: the kernel after it does its own waiting

_pack_posting = struct.Struct("<2I").pack_into


class CudaPipeline(NamedTuple):
    name: str
    function: Any
    threads: int
    post: Any  # fills a mailbox; None unless the shader asks to be launched in series


class Chains:
    """With `overlap`, each launch of a chain is set up while the one before it runs."""

    def __init__(self, driver: Any, checked: Callable[..., Any], overlap: bool) -> None:
        self._driver, self._checked, self._overlap = driver, checked, overlap
        self._lock = locks.renewed()  # threads that share a stream share its mailbox
        self._mailboxes: dict[int, int] = {}  # by stream, from 1
        self._chains: OrderedDict[tuple[int, CudaPipeline, int, int], Any] = OrderedDict()

    def launch(
        self, pipeline: CudaPipeline, series: Series, stream: int, values: memoryview, table: int
    ) -> Series:
        """Launch the start of a series, and return the rest. `values` holds the pointers."""
        mailbox = self._mailbox(stream) if series.count >= _SHORTEST else 0
        driver, what = self._driver, f"launch kernel {pipeline.name}"
        while mailbox and series.count >= _SHORTEST:
            length = min(_LONGEST, 1 << series.count.bit_length() - 1)
            values[PARAMS_START : PARAMS_START + len(series.params)] = series.params
            try:
                _pack_posting(values, POSTING_START, mailbox, 0)
                with self._lock:
                    chain = self._chain(mailbox, pipeline, series.groups, length)
                    post = pipeline.post, 1, 1, 1, 1, 1, 1, 0, stream, table, 0
                    self._checked(what, driver.cuLaunchKernel(*post))
                    self._checked(what, driver.cuGraphLaunch(chain, stream))
            finally:
                _pack_posting(values, POSTING_START, 0, 0)
            series = series.after(length)
        return series

    def _mailbox(self, stream: int) -> int:
        """0 if there is none left, or if the user's own graph is taking down the launches."""
        if self._checked("query a stream", self._driver.cuStreamIsCapturing(stream)):
            return 0
        identity = self._checked("query a stream", self._driver.cuStreamGetId(stream))
        with self._lock:
            if len(self._mailboxes) < MAILBOXES:
                self._mailboxes.setdefault(identity, len(self._mailboxes) + 1)
            return self._mailboxes.get(identity, 0)

    def _chain(self, *key: Any) -> Any:
        chain = self._chains.get(key)
        if chain is not None:
            self._chains.move_to_end(key)
            return chain
        if len(self._chains) >= _MOST_CHAINS:  # one that is still running goes when it has finished
            self._driver.cuGraphExecDestroy(self._chains.popitem(last=False)[1])
        chain = self._chains[key] = self._new_chain(*key)
        return chain

    def _new_chain(self, mailbox: int, pipeline: CudaPipeline, groups: int, length: int) -> Any:
        driver, what = self._driver, f"chain launches of kernel {pipeline.name}"
        values = ctypes.create_string_buffer(PARAMS_START + MAX_PARAMS_BYTES)
        table = ctypes.c_void_p(ctypes.addressof(values))
        launch = driver.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.kernelParams = pipeline.function, ctypes.addressof(table)
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = groups, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = pipeline.threads, 1, 1
        edge = driver.CUgraphEdgeData()
        if self._overlap:
            edge.type = edge.from_port = _PROGRAMMATIC
        graph, last = self._checked(what, driver.cuGraphCreate(0)), None
        try:
            for place in range(length):
                _pack_posting(values, POSTING_START, mailbox, place)
                node = self._checked(what, driver.cuGraphAddKernelNode(graph, [], 0, launch))
                if last is not None:
                    link = driver.cuGraphAddDependencies(graph, [last], [node], [edge], 1)
                    self._checked(what, link)
                last = node
            return self._checked(what, driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
