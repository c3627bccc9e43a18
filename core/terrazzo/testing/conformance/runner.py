"""Runs cases in worker processes. No plugin is loaded in this one."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from terrazzo.errors import TargetError
from terrazzo.host.systems import system

#: The time for loading plugins and tools, which a short `--timeout` for the cases must not cut off.
_START_SECONDS = 300.0
_OUTPUT_BYTES = 20_000
# With `-m`, a folder in the working directory could be imported in the place of an installed package.
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import serve; serve()"


class UnknownArchitecture(TargetError):
    """No plugin knows the name."""


class Plan(NamedTuple):
    """`way` is "device", "simulator" or "compiler"."""

    arch: str
    way: str


class Result(NamedTuple):
    """`outcome` is "passed", "unsupported", "failed", "crashed" or "timed out"."""

    case: str
    outcome: str
    detail: str = ""
    source: str = ""
    output: str = ""

    @property
    def is_failure(self) -> bool:
        return self.outcome not in ("passed", "unsupported")


class _Worker:
    """Starts its process when asked for something, and again after it has ended."""

    def __init__(self, folder: str) -> None:
        self._variables = os.environ | {"TERRAZZO_CACHE_DIR": folder, "PYTHONOPTIMIZE": ""}
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (`close` closes it)
        self._process: subprocess.Popen[str] | None = None

    def ask(self, action: str, seconds: float, *arguments: Any) -> dict[str, Any]:
        self._log.truncate(self._log.seek(0))
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            print(json.dumps([action, seconds, *arguments]), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            reply = json.loads(line)
        else:
            reply = {"outcome": "crashed", "detail": f"the process {system.describe_exit(process.wait())}"}
        if reply.pop("needs_restart", not line):
            self.stop()
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
        output = self._log.read().decode(errors="replace").partition("\nExtension modules:")[0].strip()
        if not line and re.search(r"Timeout \([\d:.]+\)!", output):  # as the worker's watchdog says
            reply = {"outcome": "timed out", "detail": f"it was stopped after {seconds:g} s"}
        return reply | {"output": output}

    def _start(self) -> subprocess.Popen[str]:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        command = [sys.executable, "-c", _SERVE, *sys.path]
        return subprocess.Popen(command, env=self._variables, text=True, **pipes, **system.detached)

    def kill(self) -> None:
        """Ends the process, with any tools that it has started."""
        if process := self._process:
            system.kill_detached(process)

    def stop(self) -> None:
        self.kill()
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                pass

    def close(self) -> None:
        self.stop()
        self._log.close()


class Runner(contextlib.ExitStack):
    """Its workers share a cache that starts empty, so every kernel is really compiled."""

    def __init__(self, jobs: int, seconds: float) -> None:
        super().__init__()
        folder = self.enter_context(
            tempfile.TemporaryDirectory(prefix="terrazzo-", ignore_cleanup_errors=True)
        )
        self._workers = [self.enter_context(contextlib.closing(_Worker(folder))) for _ in range(jobs)]
        self._seconds = seconds

    def plan(self, name: str, way: str | None) -> Plan:
        """How to run the target that `name` stands for. With no `way`: on its device, or else simulated."""
        worker = self._workers[0]
        facts = worker.ask("identify", _START_SECONDS, name)
        if "unknown" in facts:
            raise UnknownArchitecture(facts["unknown"])
        if "arch" not in facts:
            raise TargetError(f"the plugins cannot be loaded: {facts['detail']}\n{facts['output']}".strip())
        arch = facts["arch"]
        available = {"device": facts["has_device"], "simulator": facts["has_simulator"], "compiler": True}
        obstacles = {}
        for each in [way] if way else ["device", "simulator"]:
            if available[each]:
                obstacles[each] = worker.ask("rehearse", self._seconds, arch, each).get("obstacle")
                if obstacles[each] is None:
                    return Plan(arch, each)
        reason = next(iter(obstacles.values()), f"there is no {way or 'device or simulator'} for it")
        can_compile = way != "compiler" and "obstacle" not in worker.ask(
            "rehearse", self._seconds, arch, "compiler"
        )
        raise TargetError(f"cannot test {arch}: {reason}" + "\n--compile-only needs no device" * can_compile)

    def run(self, plan: Plan, names: Sequence[str]) -> Generator[Result, None, None]:
        """The results in order. Closing the iterator stops the cases that are left."""
        idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            idle.put(worker)

        def run_one(name: str) -> Result:
            worker = idle.get()
            try:
                return Result(name, **worker.ask("run_case", self._seconds, *plan, name))
            finally:
                idle.put(worker)

        with ThreadPoolExecutor(len(self._workers)) as pool:
            futures = [pool.submit(run_one, name) for name in names]
            try:
                yield from (future.result() for future in futures)
            finally:
                running = [future for future in futures if not future.cancel()]
                while wait(running, timeout=0.05).not_done:
                    for worker in self._workers:
                        worker.kill()
        for worker in self._workers:  # the next target starts afresh
            worker.stop()
