"""LLVM's linker: from the knob, from ROCm, or from PATH."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
from collections.abc import Callable, Iterator

from terrazzo import knobs
from terrazzo.plugin.tools import Candidate, Program, Tool, Version, in_packages, on_path

_OLDEST = 16
_BUILTIN = "builtin"
_STDIN = "/dev/stdin"


def in_rocm(relative_path: str) -> Iterator[Candidate]:
    """Where each installation of ROCm would have the file."""
    for variable in ("ROCM_PATH", "HIP_PATH"):
        if folder := os.environ.get(variable):
            yield Candidate(os.path.join(folder, relative_path), variable)
    yield from in_packages(f"_rocm_sdk_core/{relative_path}", "ROCm's wheels")
    yield Candidate(os.path.join("/opt/rocm", relative_path), "the default ROCm")


class Lld(Tool):
    name = "ld.lld"
    remedy = (
        f"the built-in linker serves, unless TERRAZZO_HIP_LLD_PATH is set; or install lld {_OLDEST} or later"
    )
    version_pattern = r"LLD (\d+(?:\.\d+)+)"

    def requested(self) -> Candidate | None:
        path = knobs.amd.lld_path
        return Candidate(path, "TERRAZZO_HIP_LLD_PATH") if path and path != _BUILTIN else None

    def candidates(self) -> Iterator[Candidate]:
        if knobs.amd.lld_path == _BUILTIN:
            return
        yield from in_rocm(f"llvm/bin/{self.name}")
        yield from in_rocm(f"lib/llvm/bin/{self.name}")
        yield from on_path(self.name)
        for folder in filter(os.path.isdir, os.get_exec_path()):
            paths = _numbered(os.path.join(folder, self.name), os.stat(folder).st_mtime_ns)
            yield from (Candidate(path, "PATH") for path in paths)

    def objection(self, version: Version) -> str | None:
        if not os.path.lexists(_STDIN):
            return f"cannot be given its input on a system with no {_STDIN}"
        return f"is too old: code objects need {_OLDEST} or later" if version[0] < _OLDEST else None


@functools.cache
def _numbered(path: str, folder_changed_at: int) -> list[str]:
    """Debian adds the major version to a name. Each compilation asks, and listing /usr/bin is slow."""
    return sorted(glob.glob(f"{glob.escape(path)}-[0-9][0-9]"), reverse=True)


@contextlib.contextmanager
def linking(lld: Program | None) -> Iterator[Callable[[bytes], bytes]]:
    """Yields a function from a relocatable object to a code object. `lld` is what `linker` returns.

    ld.lld takes longer to start than a small kernel to compile, so it starts before its input exists.
    """
    if lld is None:
        from terrazzo_amd.linker import link

        yield link
        return
    with Lld().started(["-shared", "--no-undefined", "--threads=1", _STDIN, "-o", "-"]) as finish:
        yield lambda relocatable: finish(relocatable)[0]


def linker() -> Program | None:
    """The ld.lld to use, or None for the built-in linker. An unfit choice of the user's is an error."""
    lld = Lld()
    return lld.locate() if lld.requested() else lld.search().found
