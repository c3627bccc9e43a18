"""The drop-in layer: after `install()`, `import triton` gives terrazzo."""

from __future__ import annotations

import os
import sys
import warnings

from terrazzo.errors import TerrazzoError

__all__ = ["TRITON_VERSION", "install"]

#: The release of Triton whose language and API terrazzo follows.
TRITON_VERSION = "3.9.0"

#: Holds the package `triton` and its metadata. Any process with this folder on its path has the alias.
_SITE = os.path.join(os.path.dirname(os.path.realpath(__file__)), "site")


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
    sys.path[:] = _site_first(sys.path)
    _export()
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


def _export() -> None:
    """Give the alias to the processes that this one starts."""
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(_site_first(inherited.split(os.pathsep) if inherited else []))


def _site_first(path: list[str]) -> list[str]:
    return [_SITE, *(entry for entry in path if entry != _SITE)]
