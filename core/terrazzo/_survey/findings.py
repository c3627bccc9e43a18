"""What compiling a launch for a chip has shown, and the files in which processes leave that.

Each process appends lines of JSON to a file of its own, so that a crash loses nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple


class Variant(NamedTuple):
    """One config of a launch."""

    #: For each parameter, its type or its constant.
    arguments: dict[str, str]
    options: dict[str, str | int | float | None]
    #: The fields of `Usage`, if it compiles for a GPU.
    usage: dict[str, Any] | None = None
    #: The error, if it does not compile.
    refused: str | None = None
    #: Whether that error would end a tuning, and not only rule out this config.
    is_fatal: bool = False


class Finding(NamedTuple):
    kernel: str
    file: str
    line: int
    arch: str
    variants: list[Variant]
    #: Findings that share this are configs of one launch, which a tuner that is not ours tried one by one.
    family: str | None = None

    @property
    def fits(self) -> bool:
        return any(not x.refused for x in self.variants) and not any(x.is_fatal for x in self.variants)


def write(folder: str, finding: Finding) -> None:
    # The folder is gone if this process has outlived the command.
    with contextlib.suppress(FileNotFoundError), open(Path(folder, f"{os.getpid()}.jsonl"), "ab") as file:
        file.write(f"{json.dumps(finding)}\n".encode())


def read(folder: str) -> list[Finding]:
    """Those of all processes, each once, and each family as one."""
    texts = (path.read_text(encoding="utf-8") for path in sorted(Path(folder).glob("*.jsonl")))
    lines = dict.fromkeys(line for text in texts for line in text.split("\n")[:-1])
    findings: dict[object, Finding] = {}
    for line in lines:
        finding = Finding(*json.loads(line))
        key = (finding.arch, finding.family) if finding.family else line
        variants = findings.setdefault(key, finding._replace(variants=[])).variants
        variants += map(Variant._make, finding.variants)
    return list(findings.values())
