"""Digests that are the same on every machine that has the same code."""

from __future__ import annotations

import base64
import functools
import hashlib
import os
import sys
from collections.abc import Collection

#: Folders of the core, at any depth, with no say in what is cached. Reading them would slow every start.
_WRITE_NO_CODE = frozenset({"_survey", "_torch", "aot", "cli", "simulator", "testing", "torch", "tuning"})


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def folder_name(key: str) -> str:
    """The shorter spelling of a digest that names its folder."""
    return base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")


@functools.cache
def source_digest(module_name: str) -> str:
    """A digest of the source files of the package that an imported module belongs to."""
    package = sys.modules[module_name.partition(".")[0]]
    file = getattr(package, "__file__", None)
    if file is None:  # a namespace package, which is not this module's alone
        package = sys.modules[module_name]
        file = getattr(package, "__file__", None) or ""
    root = os.path.dirname(file)
    state = hashlib.sha256(str(getattr(package, "__version__", "")).encode())
    left_out = _WRITE_NO_CODE if package.__name__ == "terrazzo" else ()
    for path in _source_files(root, left_out) if hasattr(package, "__path__") else [file]:
        try:
            with open(path, "rb", buffering=0) as source:
                state.update(os.fsencode(path[len(root) :]) + b"\0" + source.read())
        except OSError:  # in a zip file or a frozen program, the version must do
            continue
    return state.hexdigest()


def _source_files(root: str, left_out: Collection[str]) -> list[str]:
    paths = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = {*subfolders} - {"__pycache__", *left_out}
        paths += [os.path.join(folder, name) for name in names if name.endswith((".py", ".ll"))]
    return sorted(paths)


def compiler_key() -> str:
    """Changes whenever the code of terrazzo's compiler does."""
    return source_digest("terrazzo")
