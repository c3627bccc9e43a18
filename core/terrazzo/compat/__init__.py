"""The drop-in layer: after `install()`, `import triton` gives terrazzo."""

from __future__ import annotations

import os
import sys
import warnings

from terrazzo.errors import TerrazzoError

__all__ = ["TRITON_VERSION", "install"]

#: The release of Triton whose language and API terrazzo follows.
TRITON_VERSION = "3.9.0"


def install() -> None:
    """Make `import triton` give terrazzo, here and in child processes, even if Triton is installed.

    No file is written. Call it before anything imports `triton` or uses PyTorch's compiler; calling it
    again does nothing.
    """
    from terrazzo.compat import _importer

    imported = sys.modules.get("triton")
    if imported is not None and getattr(imported, "_importer", None) is not _importer:
        raise TerrazzoError(
            f"another `triton` is already imported, from {getattr(imported, '__file__', None)}. Call "
            "terrazzo.compat.install() before anything imports it, or start Python with `terrazzo run`."
        )
    _importer.register()
    sys.path[:] = _put_first(_importer.SITE, sys.path)
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join(_put_first(_importer.SITE, inherited))
    if imported is None and "torch._dynamo" in sys.modules:
        warnings.warn(
            "PyTorch's compiler is already imported and has found no Triton, so torch.compile cannot "
            "generate kernels for terrazzo. Call terrazzo.compat.install() before importing other "
            "libraries, or start Python with `terrazzo run`.",
            RuntimeWarning,
            stacklevel=2,
        )
    import _terrazzo_watch

    _terrazzo_watch.start()


def _put_first(folder: str, path: list[str]) -> list[str]:
    return [folder, *(entry for entry in path if entry != folder)]
