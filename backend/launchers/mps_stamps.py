"""The stamps of a pass on MPS tensors. See shaders/common/launch.h."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers.metal import check_stamps
from metalrnn.backend.launchers.torch_memory import ALIGNMENT
from metalrnn.shaders import Shader

_BUFFER_WORDS = 2**16  # enough for all but the longest passes
_ALIGNED_WORDS = ALIGNMENT // 4


class Stamps:
    """Each launch is bound at an offset of its own in a zeroed buffer."""

    def __init__(self, home: torch.device) -> None:
        self._launches: list[tuple[Shader, int]] = []  # with their groups
        self._full: list[Tensor] = []  # the used parts of earlier buffers
        self._buffer = torch.zeros(_BUFFER_WORDS, dtype=torch.int32, device=home)
        self._used = 0
        self._expected_sum = 0  # once every launch has finished

    def add(self, shader: Shader, groups: int) -> Tensor:
        """The stamps for one more launch."""
        words = _words(groups)
        if self._used + words > len(self._buffer):
            self._full.append(self._buffer[: self._used])
            self._buffer, self._used = self._buffer.new_zeros(max(words, _BUFFER_WORDS)), 0
        start, self._used = self._used, self._used + words
        self._launches.append((shader, groups))
        self._expected_sum += shader.threads + groups
        return self._buffer[start : self._used]

    def any_missing(self) -> Tensor:
        """A flag on the GPU, so it needs no wait."""
        parts = self._parts()
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).sum() != self._expected_sum

    @staticmethod
    def failures(passes: Sequence["Stamps"]) -> list[str | None]:
        """What went wrong in each pass, or None. This waits for the GPU, once."""
        words = torch.cat([part for each in passes for part in each._parts()]).cpu().numpy()
        ends = np.cumsum([sum(map(len, each._parts())) for each in passes])
        owns = np.split(words.view(np.uint32), ends[:-1])
        return [each._failure(own) for each, own in zip(passes, owns, strict=True)]

    def _parts(self) -> list[Tensor]:
        return [*self._full, self._buffer[: self._used]]

    def _failure(self, words: NDArray[np.uint32]) -> str | None:
        if words.sum() == self._expected_sum:
            return None
        try:
            for shader, groups in self._launches:
                check_stamps("mps", shader, words[: 1 + groups])
                words = words[_words(groups) :]
        except DeviceError as error:
            return str(error)
        return "a launch on device 'mps' left wrong stamps"


def _words(groups: int) -> int:
    return -(-(1 + groups) // _ALIGNED_WORDS) * _ALIGNED_WORDS
