"""Show or empty the cache of compiled kernels and tuning results.

Only the subfolder `terrazzo` of the cache folder is touched, and never a remote cache.
"""

from __future__ import annotations

import argparse
import json

from terrazzo.errors import TerrazzoError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"])
    parser.add_argument("--json", action="store_true", help="print the cache's state as an object")


def execute(arguments: argparse.Namespace) -> int:
    from terrazzo.runtime import cache

    state = before = cache.info()
    if arguments.action == "clear":
        cache.clear()
        state = cache.info()
        if state.entries and state.entries >= before.entries:
            raise TerrazzoError(f"cannot remove the entries in {state.path}; check its permissions")
    if arguments.json:
        print(json.dumps(state._asdict(), indent=2))
    elif arguments.action == "clear":
        print(f"removed {before.entries} entries ({_size(before.size)}) from {state.path}")
    else:
        limit = _size(state.max_size) if state.max_size else "none"
        print(
            f"folder:  {state.path}\nentries: {state.entries}\nsize:    {_size(state.size)}\nlimit:   {limit}"
        )
    return 0


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
