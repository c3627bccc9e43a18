"""`terrazzo run --profile`: run a program, then report on what its processes recorded."""

from __future__ import annotations

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from terrazzo._table import format_table
from terrazzo.cli._program import run_and_wait
from terrazzo.runtime.profiler import SUFFIX

Event = dict[str, Any]


def run_profiled(command: list[str], trace_path: str) -> int:
    # The trace is opened first, so that a bad path does not waste the run.
    with (
        open(trace_path, "w", encoding="utf-8") as trace,
        tempfile.TemporaryDirectory(prefix="terrazzo-profile-", ignore_cleanup_errors=True) as folder,
    ):
        status = run_and_wait(command, TERRAZZO_PROFILE_DIR=folder)
        summary = _Summary()
        trace.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for index, event in enumerate(_events(Path(folder))):
            summary.add(event)
            trace.write(f"{',' * bool(index)}\n{json.dumps(event)}")
        trace.write("\n]}\n")
    print(f"\n{summary}\n\nPerfetto opens the trace {trace_path}", file=sys.stderr)
    return status


def _events(folder: Path) -> Iterator[Event]:
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        with path.open(encoding="utf-8") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))


@dataclass
class _Row:
    kernel: str
    calls: int = 0
    microseconds: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0

    def rate(self, work: float) -> float | None:
        """Billions a second."""
        return work / self.microseconds / 1e3 if work and self.microseconds else None


class _Summary:
    """A row for each name that launches had. A kernel's compile time is on the first of its rows."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._compiling: Counter[str] = Counter()

    def add(self, event: Event) -> None:
        facts = event["args"]
        if event["cat"] == "compile":
            self._compiling[facts["kernel"]] += event["dur"]
            return
        row = self._rows.setdefault(event["name"], _Row(facts["kernel"]))
        row.calls += 1
        row.microseconds += event["dur"]
        row.flops += facts["flops"]
        row.bytes += facts["bytes"]

    def __str__(self) -> str:
        compiling = {kernel: time / 1e3 for kernel, time in self._compiling.items()}
        table: list[list[Any]] = []
        for name, row in sorted(self._rows.items(), key=lambda item: -item[1].microseconds):
            times = row.microseconds / 1e3, row.microseconds / row.calls, compiling.pop(row.kernel, None)
            table.append([name, row.calls, *times, row.rate(row.flops), row.rate(row.bytes)])
        table += [[kernel, 0, None, None, time, None, None] for kernel, time in compiling.items()]
        header = ["kernel", "calls", "total ms", "mean us", "compile ms", "GFLOP/s", "GB/s"]
        return format_table(header, table) if table else "No kernel was compiled or launched."
