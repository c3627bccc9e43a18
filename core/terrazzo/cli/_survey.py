"""`terrazzo run --compile-for`: run a program, then report on what its processes compiled."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from terrazzo._survey import binaries, findings
from terrazzo._survey.report import Report
from terrazzo._survey.request import Chip, Request
from terrazzo.errors import TerrazzoError
from terrazzo.runtime.driver import make_backend


def run_surveyed(run: Callable[[], int], arguments: argparse.Namespace) -> int:
    """`run` runs the program, and returns its exit status."""
    chips = _chips(arguments.compile_for)
    _prepare_outputs(arguments)
    with tempfile.TemporaryDirectory(prefix="terrazzo-survey-", ignore_cleanup_errors=True) as folder:
        for group in [[chip] for chip in chips] if arguments.per_chip else [chips]:
            Request(folder, group, bool(arguments.save_bundle)).publish()
            if status := run():
                chips = chips[: chips.index(group[-1]) + 1]  # the rest have not been tried
                break
        report = Report(findings.read(folder), [chip.name for chip in chips])
        print(f"\n{report}", file=sys.stderr)
        is_doubtful = any(finding.arch != chips[0].name for finding in report.misfits)
        if is_doubtful and arguments.cuda_as_cpu and not arguments.per_chip:
            print(f"The program chose its launches for {chips[0].name}; see --per-chip.", file=sys.stderr)
        if status:
            print(f"The program failed with status {status}, so launches may be missing.", file=sys.stderr)
        is_saved = _save(report, folder, arguments)
    return status or int(bool(report.misfits) or not is_saved)


def _chips(lists: list[str]) -> list[Chip]:
    """A plugin or a tool that is missing is an error now, and not a refusal of every kernel later."""
    chips = {(chip := Chip(text.strip())).target: chip for each in lists for text in each.split(",")}
    for target in chips:
        make_backend(target).hash()
    return list(chips.values())


def _prepare_outputs(arguments: argparse.Namespace) -> None:
    """A bad path must not waste the run."""
    for path in filter(None, (arguments.report, arguments.save_bundle)):
        is_new = not os.path.lexists(path)
        path.open("ab").close()
        if is_new:
            path.unlink()
    if folder := arguments.save_cache:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        os.environ["TERRAZZO_CACHE_DIR"] = str(folder.resolve())


def _save(report: Report, folder: str, arguments: argparse.Namespace) -> bool:
    """An error is printed and not raised, so that it does not replace the program's exit status."""
    bundle: Path | None = arguments.save_bundle
    try:
        if arguments.report:
            arguments.report.write_text(f"{json.dumps(report.as_json(), indent=1)}\n", encoding="utf-8")
        if bundle and (names := binaries.combine(folder, bundle)):
            print(f"Different kernels share a name, so {bundle} also has {', '.join(names)}", file=sys.stderr)
    except (TerrazzoError, OSError) as error:
        print(f"terrazzo run: error: {error}", file=sys.stderr)
        return False
    return True
