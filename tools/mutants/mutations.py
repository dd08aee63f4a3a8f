"""Every one-line fault of five kinds that the shaders allow, and a seeded order for them."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from metalrnn import shaders

_NAME = r"[A-Za-z_][\w.]*(?:\[\w+\])?"
_SUM = rf"{_NAME}(?: [-+*/] (?:{_NAME}|\d+))*"

# By kind of fault: patterns, and what replaces each match.
_RULES = {
    "barrier removed": [(r"\b(?:thread|simd)group_barrier\(.*?\);", ";")],
    "bound dropped": [
        (rf"(?:(?<=if \()|(?<=&& )|(?<== )){_SUM} <=? {_SUM}(?=\)| &&| \?|;|,)", "true"),
        (rf"\bmin\(({_SUM}), {_SUM}\)", r"(\1)"),
    ],
    "sign flipped": [(r" \+ ", " - "), (r" - ", " + ")],
    "+= to =": [(r" \+= ", " = ")],
    "stride misused": [
        (r"(?<=\.strides)\[0\]", "[1]"),
        (r"(?<=\.strides)\[[12]\]", "[0]"),
        (r"(?<=\* )(?:\w+\.)*\w*(?:stride|step|pitch)\w*(?:\[\w+\])?(?![\w.(\[])", "1"),
    ],
}
# Declarations, constants and the preprocessor: a change there is a compile error or a new tuning.
_NOT_A_STATEMENT = re.compile(
    r"\s*(#|static_assert|constexpr|constant \w+ \w+ =|enum |threadgroup \w+ \w+\[)"
)
_LOOP_HEADER = re.compile(r"\bfor \([^;]*;[^;]*;[^)]*\)")


class Mutant(NamedTuple):
    file: str
    line: int  # from 1
    column: int
    kind: str
    text: str  # the new line

    @property
    def name(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def is_at(self, place: str) -> bool:
        """The place is a file, with or without its folder, and perhaps a line and a column."""
        return f"/{place}:" in f"/{self.name}:"

    def source(self) -> str:
        lines = shaders.read(self.file).splitlines()
        lines[self.line - 1] = self.text
        return "\n".join(lines) + "\n"


def of_line(file: str, number: int, line: str) -> Iterator[Mutant]:
    code = line.partition("//")[0]
    if _NOT_A_STATEMENT.match(code):
        return
    # A loop that never ends would be a kill that proves nothing.
    code = _LOOP_HEADER.sub(lambda header: "_" * len(header[0]), code)
    for kind, rules in _RULES.items():
        for pattern, replacement in rules:
            for match in re.finditer(pattern, code):
                text = line[: match.start()] + match.expand(replacement) + line[match.end() :]
                yield Mutant(file, number, match.start() + 1, kind, text)


def in_order(seed: int) -> list[Mutant]:
    """All mutants: the kinds take turns, and each kind is shuffled by the seed."""
    found = [
        mutant
        for file in shaders.filenames()
        for number, line in enumerate(shaders.read(file).splitlines(), start=1)
        for mutant in of_line(file, number, line)
    ]
    # By the text and not the place, so that an edit elsewhere keeps most of a selection.
    found.sort(key=lambda m: hashlib.sha256(f"{seed} {m.file} {m.text}".encode()).digest())
    kinds = [[mutant for mutant in found if mutant.kind == kind] for kind in _RULES]
    return [mutant for turn in itertools.zip_longest(*kinds) for mutant in turn if mutant]
