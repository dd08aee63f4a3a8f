"""Results as tables: aligned for a terminal, valid as Markdown, and stored as JSON."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, Self

FORMAT = 1

# A "speedup" is a peer's time over ours; a "factor" is any other quotient.
Unit = Literal["seconds", "bytes", "speedup", "factor", "share", "number", "count"]


class Figure(NamedTuple):
    value: float
    unit: Unit

    def __str__(self) -> str:
        value = self.value
        match self.unit:
            case "seconds":
                for scale, name in ((1e6, "µs"), (1e3, "ms")):
                    if value * scale < 999.5:
                        return f"{value * scale:.3g} {name}"
                return f"{value:.2f} s"
            case "bytes":
                return f"{value / 1e6:.1f} MB"
            case "speedup" | "factor":
                return f"{value:.2f}x"
            case "share":
                return f"{value:.0%}"
            case "number":
                return f"{value:.1f}"
            case "count":
                return f"{value:,.0f}"


Row = dict[str, Figure]


@dataclass
class Table:
    suite: str
    title: str
    rows: dict[str, Row] = field(default_factory=dict)

    def columns(self) -> list[str]:
        fullest_first = sorted(self.rows.values(), key=len, reverse=True)
        return list(dict.fromkeys(column for row in fullest_first for column in row))

    def speedups(self) -> dict[str, dict[str, float]]:
        """The columns of speed-ups, each by row."""
        columns: dict[str, dict[str, float]] = {}
        for name, row in self.rows.items():
            for column, figure in row.items():
                if figure.unit == "speedup":
                    columns.setdefault(column, {})[name] = figure.value
        return columns

    def __str__(self) -> str:
        columns, rows = self.columns(), dict(self.rows)
        if means := {
            column: Figure(statistics.geometric_mean(values.values()), "speedup")
            for column, values in self.speedups().items()
            if len(values) > 1
        }:
            rows["geometric mean"] = means
        body = [[name, *(str(row.get(c, "")) for c in columns)] for name, row in rows.items()]
        lines = [["", *columns], *body]
        first, *widths = (max(3, *map(len, cells)) for cells in zip(*lines, strict=True))
        lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
        return "\n".join(
            "| " + " | ".join([name.ljust(first), *map(str.rjust, cells, widths)]) + " |"
            for name, *cells in lines
        )


@dataclass
class Report:
    device: str
    machine: dict[str, str]
    tables: list[Table] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    like: str | None = None  # the launcher whose costs chose the kernels, if not the device's own

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        record = json.loads(text)
        if record["format"] != FORMAT:
            raise ValueError(f"expected results of format {FORMAT}, got {record['format']!r}")
        tables = [Table(**table) for table in record["tables"]]
        for row in (row for table in tables for row in table.rows.values()):
            row.update({column: Figure(*figure) for column, figure in row.items()})
        return cls(
            record["device"], record["machine"], tables, record["problems"], record.get("like")
        )
