"""Rewrite the figures and the chart of docs/performance.md from `metalrnn bench --json`.

python -m benchmarks.page cpu.json cuda.json
"""

import re
from pathlib import Path
from typing import Any

import click

from metalrnn._tools.bench.report import Report, Table

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
_NAMES = {"cpu": "CPU", "cuda": "NVIDIA GPU", "metal": "Apple GPU", "emulator": "Emulator"}
_NAMES |= {"metal-direct": "Apple GPU, direct", "emulator-direct": "Emulator, direct"}


def _title(report: Report) -> str:
    threads = re.search(r"\d+ threads", report.machine.get("Host", ""))
    if report.device == "cpu" and threads:
        return f"CPU, {threads[0]}"
    return _NAMES[report.device] + (f", like {report.like}" if report.like else "")


def markdown(reports: list[Report], chart: str | None) -> str:
    blocks = [f"![A peer's time over ours, by shape]({chart})"] if chart else []
    blocks += ["### Where we lose", "\n".join(losses(reports)) or "No ratio below is under 1."]
    for report in reports:
        facts = [f"- {name}: {fact}" for name, fact in report.machine.items()]
        facts += [f"- Not measured: {problem}" for problem in report.problems]
        blocks += [f"### {_title(report)}", "\n".join(facts)]
        for table in report.tables:
            blocks += [f"#### {table.title}", str(table)]
    return "\n\n".join(blocks) + "\n"


def losses(reports: list[Report]) -> list[str]:
    return [
        f"- {_title(report)}, {table.title}, `{column}`: {', '.join(slower)}"
        for report in reports
        for table in report.tables
        for column, speedups in table.speedups().items()
        if (slower := [shape for shape, speedup in speedups.items() if round(speedup, 2) < 1])
    ]


def draw(panels: list[tuple[str, Table]], path: Path) -> None:
    # Imported here: asv loads every module of this folder, in an environment without Matplotlib.
    from matplotlib.figure import Figure

    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(11, 4.6 * rows), layout="constrained")
    for place, (title, table) in enumerate(panels, start=1):
        _bars(figure.add_subplot(rows, 2, place), f"{title}: {table.title}", table)
    figure.savefig(path, dpi=100)


def _bars(axes: Any, title: str, table: Table) -> None:
    """Bars start at parity, on a scale where twice as fast and half as fast are equally long."""
    shapes, columns = list(table.rows), table.speedups()
    height = 0.8 / len(columns)
    for n, (column, speedups) in enumerate(columns.items()):
        places = [shapes.index(shape) - 0.4 + (n + 0.5) * height for shape in speedups]
        axes.barh(places, [value - 1 for value in speedups.values()], height, left=1, label=column)
    axes.axvline(1, color="black", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(shapes)), shapes)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="the peer's time over ours: right of the line, we are faster")
    axes.set_axisbelow(True)
    axes.grid(axis="x", alpha=0.4)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, frameon=False)


def _read(path: Path) -> Report:
    try:
        return Report.from_json(path.read_text(encoding="utf-8"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise click.UsageError(f"{path} is not from `metalrnn bench --json`: {error!r}") from None


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("results", type=_FILE, nargs=-1, required=True)
@click.option("--page", type=_FILE, default=_PAGE, help="The chart is written beside it.")
def main(results: tuple[Path, ...], page: Path) -> None:
    """Put RESULTS, files from `metalrnn bench --json`, in place of the page's figures."""
    reports, text = [_read(path) for path in results], page.read_text(encoding="utf-8")
    if not _FIGURES.search(text):
        raise click.UsageError(f"{page} lacks <!-- figures --> and <!-- end of figures -->")
    chart = page.with_suffix(".png")
    panels = [
        (_title(report), table)
        for report in reports
        for table in report.tables
        if table.suite == "shapes" and table.speedups()
    ]
    if panels:
        draw(panels, chart)
    figures = markdown(reports, chart.name if panels else None)
    page.write_text(_FIGURES.sub(lambda old: figures, text), encoding="utf-8")


if __name__ == "__main__":
    main()
