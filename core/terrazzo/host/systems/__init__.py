"""All that differs between Linux, macOS and Windows, as Python sees it. `system` is the one that this is.

What differs for generated code is in `codegen.llvm.systems`.
"""

import sys

from terrazzo.errors import TargetError
from terrazzo.host.systems.interface import REQUEST_TILES, TITLES, System

__all__ = ["REQUEST_TILES", "TITLES", "System", "system"]


def _this_system() -> System:
    name: str = sys.platform
    if name == "linux":
        from terrazzo.host.systems.linux import Linux

        return Linux()
    if name == "darwin":
        from terrazzo.host.systems.macos import MacOS

        return MacOS()
    if name == "win32":
        from terrazzo.host.systems.windows import Windows

        return Windows()
    raise TargetError(f"terrazzo runs on {', '.join(TITLES.values())}, and this is {name}")


system = _this_system()
