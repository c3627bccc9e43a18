"""Keeping the cache's folder under its cap, without a lock and without listing it at every write.

Each writer appends to a tally file one byte for each KiB that it stored, so the tally's length bounds the
cache's size. Whoever takes it over the cap removes the entries unused for longest, and corrects the tally.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from terrazzo import knobs

_TALLY = "tally"
_UNIT = 1024
#: Eviction goes down to this share of the cap, so that the next is not due at once.
_HEADROOM = 0.8
#: The name of an entry's folder. The user may have other things under the name `terrazzo`, such as a clone.
_ENTRY = r"[A-Z2-7]{26,}"


class CacheInfo(NamedTuple):
    """The cache on disk. Sizes are in bytes, and a `max_size` of 0 is no cap."""

    path: str
    entries: int
    size: int
    max_size: int


class _Folder(NamedTuple):
    last_used: float
    size: int
    path: str


def root() -> str:
    """terrazzo's own part of a cache folder, which it may share with Triton."""
    folder = os.path.expanduser(knobs.cache.dir)
    if folder.startswith("~"):  # the user has no home; under this path every access fails
        folder = os.devnull
    return os.path.abspath(os.path.join(folder, "terrazzo"))


def info() -> CacheInfo:
    folders = _folders()
    return CacheInfo(root(), len(folders), sum(folder.size for folder in folders), knobs.cache.max_size)


def clear() -> None:
    """Remove every entry on disk. Kernels that are loaded, in any process, keep working."""
    _shrink_to(-1)


def mark_used(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(folder)


def record(paths: Iterable[str]) -> None:
    """Count files that were just stored, and evict if the cap is passed."""
    cap = knobs.cache.max_size
    with contextlib.suppress(OSError):
        size = sum(map(os.path.getsize, paths))
        with open(os.path.join(root(), _TALLY), "ab") as tally:
            is_new = tally.tell() == 0
            tally.write(bytes(-(-size // _UNIT)))
            bound = tally.tell() * _UNIT
        if is_new or 0 < cap < bound:
            _shrink_to(cap * _HEADROOM if cap else float("inf"))


def _folders() -> list[_Folder]:
    folders = []
    with contextlib.suppress(OSError), os.scandir(root()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process may be evicting too
                if re.fullmatch(_ENTRY, entry.name) and entry.is_dir(follow_symlinks=False):
                    with os.scandir(entry) as files:
                        size = sum(file.stat().st_size for file in files)
                    folders.append(_Folder(entry.stat().st_mtime, size, entry.path))
    return folders


def _shrink_to(limit: float) -> None:
    import shutil

    folders = sorted(_folders(), reverse=True)
    total = sum(folder.size for folder in folders)
    while folders and total > limit:
        oldest = folders.pop()
        shutil.rmtree(oldest.path, ignore_errors=True)
        total -= oldest.size
    with contextlib.suppress(OSError):
        os.truncate(os.path.join(root(), _TALLY), -(-total // _UNIT))
