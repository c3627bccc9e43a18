"""Show each setting with its value, and where that value comes from.

The origin is the variable that set the knob, or `default`. The exit status is 1 if a variable is invalid.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from typing import Any

from terrazzo import knobs
from terrazzo._table import format_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list with one object for each knob")


def execute(arguments: argparse.Namespace) -> int:
    records = [
        _describe(f"{group_name}.{name}", group, knob)
        for group_name, group in knobs.groups().items()
        for name, knob in group.knob_descriptors.items()
    ]
    if arguments.json:
        print(json.dumps(records, indent=2))
    else:
        header = ["knob", "variable", "origin", "value"]
        for inert, title in (
            (False, ""),
            (True, "\nAccepted for the sake of existing programs, with no effect:\n"),
        ):
            rows = [
                [r["name"], r["variable"], r["origin"], r["value"]] for r in records if r["inert"] == inert
            ]
            print(title + format_table(header, rows))
    errors = [record["error"] for record in records if record["error"]]
    for error in errors:
        print(f"terrazzo knobs: error: {error}", file=sys.stderr)
    return 1 if errors else 0


def _describe(name: str, group: knobs.base_knobs, knob: knobs.env_base) -> dict[str, Any]:
    value, error = None, None
    try:
        value = knob.__get__(group)
    except ValueError as invalid:
        error = str(invalid)
    if isinstance(value, str):
        value = re.sub(r"(://[^:/]*:).*@", r"\1***@", value)  # listings get pasted into bug reports
    elif not isinstance(value, int | float | None):
        value = knob.to_text(value)
    return {
        "name": name,
        "variable": knob.variables[0],
        "value": value,
        "origin": knob.origin_in(group),
        "inert": knob.inert,
        "doc": knob.doc,
        "error": error,
    }
