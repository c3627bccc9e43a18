"""Sweeping a benchmark over sizes and providers, with the results as a table and a plot."""

from __future__ import annotations

import csv
import html
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo._table import format_table


@dataclass
class Benchmark:
    """One plot of `perf_report`.

    The function is called with `args`, with `line_arg` set to each of `line_vals`, and with the `x_names` set
    to each of `x_vals`: a tuple with a value for each name, or one value for them all. `styles` has a
    matplotlib (colour, line style) for each line.
    """

    x_names: list[str]
    x_vals: list[Any]
    line_arg: str
    line_vals: list[Any]
    line_names: list[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


class _Point(NamedTuple):
    value: Any
    low: float | None = None
    high: float | None = None


class _Results:
    """What one benchmark measured: for each x, a point on each line."""

    def __init__(self, benchmark: Benchmark, fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.benchmark = b = benchmark
        self.xs = [tuple(x) if isinstance(x, list | tuple) else (x,) * len(b.x_names) for x in b.x_vals]
        for x in self.xs:
            if len(x) != len(b.x_names):
                raise ValueError(f"x_vals has {x}, but needs one value for each of {b.x_names}")
        if len(b.line_names) != len(b.line_vals):
            raise ValueError(f"line_names needs one name for each of {b.line_vals}")

        def measure(x: tuple[Any, ...], line: Any) -> _Point:
            result = fn(**dict(zip(b.x_names, x, strict=True)), **{b.line_arg: line}, **b.args, **kwargs)
            return _Point(*result) if isinstance(result, list | tuple) else _Point(result)

        self.points = [[measure(x, line) for line in b.line_vals] for x in self.xs]

    def table(self, difference: bool) -> tuple[list[str], list[list[Any]]]:
        b = self.benchmark
        header = [*b.x_names, *(f"{name} ({b.ylabel})" if b.ylabel else name for name in b.line_names)]
        rows = [
            [*x, *(point.value for point in points)] for x, points in zip(self.xs, self.points, strict=True)
        ]
        if difference and len(b.line_vals) == 2:
            return [*header, "Diff"], [[*row, row[-1] - row[-2]] for row in rows]
        return header, rows

    def plot(self, show: bool, file: Path | None) -> None:
        try:
            from matplotlib import pyplot
        except ImportError:
            warnings.warn("no plot was drawn, because matplotlib is not installed", stacklevel=3)
            return
        b = self.benchmark
        figure, axes = pyplot.subplots(layout="tight")
        xs = [x[0] for x in self.xs]
        for index, name in enumerate(b.line_names):
            values, lows, highs = ([points[index][field] for points in self.points] for field in range(3))
            colour, style = b.styles[index] if b.styles else (None, None)
            (line,) = axes.plot(xs, values, label=name, color=colour, linestyle=style)
            if None not in lows + highs:
                axes.fill_between(xs, lows, highs, color=line.get_color(), alpha=0.15)
        axes.set(title=b.plot_name, xlabel=b.xlabel or b.x_names[0], ylabel=b.ylabel)
        if b.x_log:
            axes.set_xscale("log")
        if b.y_log:
            axes.set_yscale("log")
        axes.legend()
        if file is not None:
            figure.savefig(file)
        if show:
            pyplot.show()
        pyplot.close(figure)


class Mark:
    """A function with its benchmarks, as `perf_report` makes it."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn = fn
        self.benchmarks = benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | Path = "",
        return_df: bool = False,
        *,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        """Run every benchmark. Other keywords go to the function.

        The folder `save_path` gets a CSV file and a picture for each, and `results.html`. `return_df` returns
        a pandas frame for each. `diff_col` adds the difference of two lines to the table.
        """
        if return_df:
            import pandas  # before the measurements, which its absence would waste
        benchmarks = [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks
        folder = Path(save_path) if save_path else None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        frames = []
        for benchmark in benchmarks:
            name = benchmark.plot_name
            results = _Results(benchmark, self.fn, kwargs)
            header, rows = results.table(diff_col)
            if print_data:
                print(f"{name}:\n{format_table(header, rows)}")
            if folder:
                _write_csv(folder / f"{name}.csv", header, rows, save_precision)
            if name and (show_plots or folder):
                results.plot(show_plots, folder / f"{name}.png" if folder else None)
            if return_df:
                frames.append(pandas.DataFrame(rows, columns=header))
        if folder:
            pictures = "".join(f'<img src="{html.escape(b.plot_name)}.png">\n' for b in benchmarks)
            (folder / "results.html").write_text(
                f"<html><body>\n{pictures}</body></html>\n", encoding="utf-8"
            )
        if not return_df:
            return None
        return frames[0] if isinstance(self.benchmarks, Benchmark) else frames


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorate a function that returns a figure, or a figure with its lowest and highest value."""
    return lambda fn: Mark(fn, benchmarks)


def _write_csv(file: Path, header: list[str], rows: list[list[Any]], precision: int) -> None:
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(header)
        writer.writerows(
            [f"{cell:.{precision}f}" if isinstance(cell, float) else cell for cell in row] for row in rows
        )
