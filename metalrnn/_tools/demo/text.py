"""Reads a text file however it was saved, and turns it into character numbers."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np
from numpy.typing import NDArray

MAX_BYTES = 2**23  # the demo never gets through more
MIN_CHARACTERS = 40
MAX_ALPHABET = 512
UNKNOWN = "\N{REPLACEMENT CHARACTER}"
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")  # a sample must not drive the terminal


class Corpus(NamedTuple):
    alphabet: str
    training: NDArray[np.intp]
    validation: NDArray[np.intp]  # picks the step whose weights are kept
    held_out: NDArray[np.intp]  # used for nothing but the reported loss


def bundled() -> str:
    """Python's own help topics, less the repeats, which would leak into the held-out part."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def read(path: Path) -> str:
    """The text in the file's first `MAX_BYTES`. A `ValueError` says why there is none to use."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    encoding = chardet.detect(data, max_bytes=MAX_BYTES)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is a binary file; expected text")
    text = data.decode(encoding, errors="replace")  # the limit may have cut a character in two
    text = _CONTROL.sub("", re.sub(r"\r\n?", "\n", text))
    if not text.strip():
        raise ValueError(f"{path} is empty; expected text")
    if len(text) < MIN_CHARACTERS:
        raise ValueError(f"{path} has {len(text)} characters; expected {MIN_CHARACTERS} or more")
    return text


def corpus(text: str) -> Corpus:
    """The first 85% trains, the next 5% validates, and the last 10% is held out."""
    counts = Counter(text)
    known = sorted(character for character, _ in counts.most_common(MAX_ALPHABET))
    number = {character: index for index, character in enumerate(known)}
    codes = np.fromiter((number.get(c, len(known)) for c in text), np.intp, len(text))
    alphabet = "".join(known) + UNKNOWN * (len(counts) > len(known))
    return Corpus(alphabet, *np.split(codes, [len(codes) * 17 // 20, len(codes) * 9 // 10]))
