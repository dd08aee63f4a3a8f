"""Reads a text file however it was saved, and turns it into character numbers."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BYTES = 2**23  # the demo never gets through more
MIN_CHARACTERS = 40
MAX_ALPHABET = 512
UNKNOWN = "\N{REPLACEMENT CHARACTER}"

# UTF-32's marks start with UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


class Corpus(NamedTuple):
    alphabet: str
    training: NDArray[np.intp]
    validation: NDArray[np.intp]  # picks the step whose weights are kept
    held_out: NDArray[np.intp]  # used for nothing but the reported loss


def bundled() -> str:
    """Python's own help topics. They quote each other, which would leak into the held-out part."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def read(path: Path) -> str:
    """The text in the file's first `MAX_BYTES`. A `ValueError` says why there is none to use."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    text = data.decode(_encoding(data), errors="replace")
    # One stray byte does not make a file binary.
    if len(_CONTROL.findall(text)) + text.count(UNKNOWN) > 1 + len(text) // 50:
        raise ValueError(f"{path} is a binary file; expected text")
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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 has a zero byte in every space and Latin letter, always on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if abs(even - odd) > 1 + len(data) // 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Other encodings hardly ever form UTF-8's sequences by chance.
    text = data.decode("utf-8", errors="replace")
    broken = text.count(UNKNOWN)
    sequences = len(text) - len(text.encode("ascii", errors="ignore")) - broken
    return "utf-8" if sequences >= broken else "cp1252"
