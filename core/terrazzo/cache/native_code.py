"""Native support code for this process, which is generated once and then comes from the cache."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from terrazzo.cache.entries import cached_bytes
from terrazzo.cache.keys import source_digest


def load_native(module: str, names: Sequence[str]) -> dict[str, int]:
    """The address of `terrazzo_NAME`, for each name, in the LLVM IR that `module.module_text()` gives.

    The module is imported only if its code is not in the cache. The code stays loaded.
    """
    import llvmlite

    from terrazzo.codegen.llvm import host, machine

    chip = host.host_machine()

    def build() -> bytes:
        return machine.object_code(importlib.import_module(module).module_text(), chip, tidy=True)

    # Code that calls CPython may depend on its objects' layout.
    versions = source_digest(module), llvmlite.__version__, sys.version, object.__basicsize__
    code = cached_bytes(f"{module} {chip.triple} {versions}", build)
    library = host.load(code, [f"terrazzo_{name}" for name in names], permanent=True)
    return {name: library[f"terrazzo_{name}"] for name in names}
