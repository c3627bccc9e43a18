"""One bundle from the kernels of many processes. Each is first saved alone, where its function is."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from terrazzo import aot
from terrazzo.aot import _file
from terrazzo.aot._merge import merge
from terrazzo.errors import TerrazzoError
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch.signature import Signature


def keep(folder: str, kernel: CompiledKernel) -> None:
    """What goes wrong is left for `combine` to tell, since the program must go on."""
    path = Path(folder, f"{kernel.hash}.tzb")
    try:
        if not path.exists():
            aot.save(path, [kernel])
    except (TerrazzoError, OSError, ValueError, TypeError) as error:
        with contextlib.suppress(OSError):
            path.with_suffix(".error").write_text(f"{kernel.name}: {error}", encoding="utf-8")


def combine(folder: str, path: Path) -> list[str]:
    """Write the bundle, and return the names that it has had to make up."""
    for failure in Path(folder).glob("*.error"):
        raise aot.BundleError(f"{path} is not written. {failure.read_text(encoding='utf-8')}")
    parts = sorted(Path(folder).glob("*.tzb"), key=lambda part: (part.stat().st_mtime_ns, part.name))
    if not parts:
        raise aot.BundleError(f"{path} is not written, since no kernel was compiled")
    by_name: dict[str, list[_file.Entry]] = {}
    made_up: dict[str, None] = {}
    for entry in (entry for part in parts for entry in _file.read(part.read_bytes(), str(part))):
        declared = entry.signature
        for name in _names(declared.name):
            renamed = entry._replace(signature=Signature(name, declared.parameters, declared.fields))
            with contextlib.suppress(ValueError):  # a launch could not tell it from another of that name
                by_name[name] = merge(by_name.get(name, []), [renamed], replace=False)
                break
        if name != declared.name:
            made_up[name] = None
    _file.write(path, itertools.chain(*by_name.values()))
    return list(made_up)


def _names(first: str) -> Iterator[str]:
    yield first
    yield from (f"{first}.{number}" for number in itertools.count(2))
