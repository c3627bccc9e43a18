"""Programs that a back end runs, such as an assembler or a linker: finding one that fits, and running it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from terrazzo import knobs
from terrazzo.errors import CompilationError, TargetError
from terrazzo.host.processes import on_fork
from terrazzo.host.systems import TITLES, system

Version = tuple[int, ...]

_VERSION_TIMEOUT = 30.0


class ToolError(CompilationError):
    """A tool failed on its input, or was stopped for taking too long."""


class Candidate(NamedTuple):
    """A place where a tool may be. `origin` says how it was come by, such as "PATH"."""

    path: str
    origin: str


class Program(NamedTuple):
    path: str
    origin: str
    version: Version

    def __str__(self) -> str:
        return f"{self.path} (version {dotted(self.version)}, from {self.origin})"


class Search(NamedTuple):
    """The first program that fits, and why each one before it does not, by path."""

    found: Program | None
    passed_over: dict[str, str]


class Output(NamedTuple):
    """What a run printed, and the content of the file that it was asked to make."""

    stdout: str
    stderr: str
    product: bytes


class Tool:
    """A subclass names the program and says where to look. Nothing runs until it is searched for."""

    name: str
    #: How to get the program, as the end of a sentence.
    remedy: str
    #: The operating systems that the program is made for.
    systems: Sequence[str] = tuple(TITLES)
    #: Its first group is the version, with dots, in what the program prints for `--version`.
    version_pattern = r"(\d+(?:\.\d+)+)"

    @property
    def advice(self) -> str:
        """What to do if the program is missing: `remedy`, unless there is none to be had on this system."""
        if system.name in self.systems:
            return self.remedy
        others = " and ".join(TITLES[name] for name in self.systems)
        return f"it exists only on {others}, and this is {TITLES[system.name]}"

    def requested(self) -> Candidate | None:
        """The user's own choice. If that does not fit, no other is tried."""
        return None

    def candidates(self) -> Iterable[Candidate]:
        """Where to look, best first. Paths that do not exist are passed over in silence."""
        return on_path(self.name)

    def objection(self, version: Version) -> str | None:
        """Why this version will not do."""
        return None

    def search(self) -> Search:
        requested, passed_over = self.requested(), {}
        present = (candidate for candidate in self.candidates() if os.path.isfile(candidate.path))
        for path, origin in [requested] if requested else present:
            version = _version_of(shutil.which(path) or path, self.version_pattern)
            if isinstance(version, str):
                passed_over[path] = f"{version} (from {origin})"
            elif objection := self.objection(version):
                passed_over[path] = f"version {dotted(version)} {objection} (from {origin})"
            else:
                return Search(Program(path, origin, version), passed_over)
        return Search(None, passed_over)

    def locate(self) -> Program:
        """The program to run. If there is none, the `TargetError` says what was tried."""
        found, passed_over = self.search()
        if found is None:
            tried = "".join(f"\n  {path}: {reason}" for path, reason in passed_over.items())
            raise TargetError(f"no usable {self.name} was found; {self.advice}{tried}")
        return found

    def run(self, arguments: Sequence[str], inputs: Mapping[str, bytes], product: str = "") -> Output:
        """Run in an empty folder that is given the files `inputs`, and read the file `product` from it."""
        import tempfile
        from pathlib import Path

        with tempfile.TemporaryDirectory(prefix="terrazzo-", ignore_cleanup_errors=True) as folder:
            for name, content in inputs.items():
                Path(folder, name).write_bytes(content)
            with self.started(arguments, folder) as finish:
                stdout, stderr = (_text(output) for output in finish(b""))
            if product and not Path(folder, product).is_file():
                raise self._error("wrote no output", stderr or stdout, arguments)
            return Output(stdout, stderr, Path(folder, product).read_bytes() if product else b"")

    @contextlib.contextmanager
    def started(
        self, arguments: Sequence[str], folder: str | None = None
    ) -> Iterator[Callable[[bytes], tuple[bytes, bytes]]]:
        """Start the program now. The function gives it its standard input, and returns its two outputs."""
        path = self.locate().path
        with _Process([os.path.abspath(shutil.which(path) or path), *arguments], folder) as process:

            def finish(input: bytes) -> tuple[bytes, bytes]:
                failure, stdout, stderr = process.finish(input, knobs.compilation.timeout)
                if failure:
                    raise self._error(failure, _text(stderr or stdout), arguments)
                return stdout, stderr

            yield finish

    def _error(self, failure: str, report: str, arguments: Sequence[str]) -> ToolError:
        command = f"{self.locate()} {' '.join(arguments)}"
        return ToolError(f"{self.name} {failure}\n{report.strip()[-4000:]}\nIt ran as {command}")


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def on_path(name: str) -> Iterator[Candidate]:
    """Every program of this name on PATH."""
    for folder in filter(None, os.get_exec_path()):
        if path := shutil.which(name, path=folder):
            yield Candidate(path, "PATH")


def in_packages(relative_path: str, distribution: str) -> Iterator[Candidate]:
    """Where a wheel would have put the file."""
    return (Candidate(os.path.join(folder, relative_path), distribution) for folder in sys.path if folder)


def _version_of(path: str, pattern: str) -> Version | str:
    """The version, or why there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return "does not exist"
    return _ask_version(path, pattern, (status.st_mtime_ns, status.st_size, status.st_mode))


@functools.cache
def _ask_version(path: str, pattern: str, identity: object) -> Version | str:
    with _Process([path, "--version"], None) as process:
        failure, stdout, stderr = process.finish(b"", _VERSION_TIMEOUT)
    match = re.search(pattern, _text(stdout + stderr))
    return failure or (tuple(map(int, match[1].split("."))) if match else "does not say its version")


def _text(output: bytes) -> str:
    return output.decode(errors="replace").replace(os.linesep, "\n")


#: The standard inputs of running tools. A forked child that kept one open would make its tool wait for more.
_inputs: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
on_fork(after_in_child=lambda: [pipe.close() for pipe in _inputs])


class _Process(contextlib.ExitStack):
    """A running program, which is killed on leaving."""

    def __init__(self, command: list[str], folder: str | None) -> None:
        from subprocess import PIPE, Popen

        super().__init__()
        self._failure = ""
        try:
            self._child = self.enter_context(
                Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=folder)
            )
        except (OSError, ValueError) as error:
            self._failure = f"cannot be run: {error}"
            return
        assert self._child.stdin
        _inputs.add(self._child.stdin)
        self.callback(self._child.kill)

    def finish(self, input: bytes, timeout: float) -> tuple[str, bytes, bytes]:
        """What went wrong, if anything, and the two outputs."""
        from subprocess import TimeoutExpired

        if self._failure:
            return self._failure, b"", b""
        try:
            stdout, stderr = self._child.communicate(input, timeout)
        except TimeoutExpired:
            return f"was stopped after {timeout:g} s", b"", b""
        status = self._child.returncode
        return system.describe_exit(status) if status else "", stdout, stderr
