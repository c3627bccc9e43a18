"""Recording every launch and compilation, for `terrazzo run --profile`.

Each process appends lines of JSON to a file of its own, unbuffered, so that a crash or `os._exit` loses
nothing. A line is an event of the Chrome trace format, whose times are microseconds.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from typing import Any

from terrazzo import knobs
from terrazzo.runtime.tuning.timing import synchronizer

FORMAT = 1
#: The files of this format.
SUFFIX = f".v{FORMAT}.jsonl"


class Recorder:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[int, int] = {}
        self._launch = threading.local()

    def attach(self) -> None:
        knobs.runtime.launch_enter_hook.add(self._enter)
        knobs.runtime.launch_exit_hook.add(self._exit)
        knobs.compilation.listener.add(self._compiled)

    def _enter(self, metadata: Any) -> None:
        kernel = metadata.data["name"]  # which the kernel's own metadata may replace
        described = metadata.get()
        synchronizer()()
        self._launch.pending = kernel, described, _now()

    def _exit(self, metadata: Any) -> None:
        synchronizer()()
        end = _now()
        if pending := vars(self._launch).pop("pending", None):
            kernel, described, start = pending
            flops = sum(float(value) for name, value in described.items() if re.fullmatch(r"flops\d*", name))
            work = {"kernel": kernel, "flops": flops, "bytes": float(described.get("bytes", 0))}
            self._write("launch", str(described["name"]), start, end, work)

    def _compiled(
        self, *, metadata: dict[str, Any], times: knobs.CompileTimes, cache_hit: bool, **_: Any
    ) -> None:
        name, end = metadata["name"], _now()
        facts = {"kernel": name, "cache_hit": cache_hit, "stages_us": dict(times.lowering_stages)}
        self._write("compile", f"{'load' if cache_hit else 'compile'} {name}", end - times.total, end, facts)

    def _write(self, category: str, name: str, start: float, end: float, facts: dict[str, Any]) -> None:
        if knobs.proton.disable:
            return
        process = os.getpid()
        event = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start, "args": facts}
        line = json.dumps(event | {"pid": process, "tid": threading.get_native_id()}) + "\n"
        with contextlib.suppress(FileNotFoundError):  # this process has outlived the report
            if process not in self._files:
                path = os.path.join(self._folder, f"{process}{SUFFIX}")
                self._files[process] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.write(self._files[process], line.encode())


def _now() -> float:
    return time.perf_counter_ns() / 1e3
