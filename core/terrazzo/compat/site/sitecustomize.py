"""Runs as a child process starts: pins `triton` to this folder, whatever comes before it on `sys.path`.

It imports nothing of terrazzo, so a child that never imports `triton` pays nothing.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

import _terrazzo_watch

HERE = os.path.dirname(os.path.realpath(__file__))


class PinTriton:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [HERE]) if name == "triton" else None


def run_hidden_sitecustomize() -> None:
    """Python runs only the first `sitecustomize` on its path, so this one runs the next."""
    folders = [os.path.realpath(entry) for entry in sys.path]
    later = folders[folders.index(HERE) :]
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != HERE])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, PinTriton)
_terrazzo_watch.start()
run_hidden_sitecustomize()
