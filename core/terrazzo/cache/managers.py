"""The interface that a cache's storage has, and its implementation in a folder."""

from __future__ import annotations

import abc
import contextlib
import json
import os

from terrazzo import knobs
from terrazzo.cache import eviction
from terrazzo.host.systems import system


class CacheManager(abc.ABC):
    """Keeps the files of one key. A group lists files that belong together, and is written after them."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key

    @abc.abstractmethod
    def get_file(self, filename: str) -> str | None:
        """The path of a local copy of the file, if it is stored."""

    @abc.abstractmethod
    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        """Store a file and return the path of a local copy."""

    @abc.abstractmethod
    def get_group(self, filename: str) -> dict[str, str] | None:
        """The local path of each file of the group by its name, if all are stored."""

    @abc.abstractmethod
    def put_group(self, filename: str, group: dict[str, str]) -> object: ...


def group_file(filename: str) -> str:
    return f"__grp__{filename}"


def as_bytes(data: object) -> bytes:
    return data if isinstance(data, bytes) else str(data).encode(errors="backslashreplace")


def write_atomically(path: str, data: bytes) -> str:
    """Readers see the old file or the new one, never a part of either."""
    folder = os.path.dirname(path)
    # Another process may evict the folder at any moment. If it is not there to write to, `open` says why.
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
    temporary = os.path.join(folder, f"tmp.{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
        system.replace_file(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise
    return path


class FileCacheManager(CacheManager):
    """Keeps each key's files in a folder of their own: in the cache, or among the dumps or overrides."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self._capped = not (dump or override)
        root = knobs.cache.dump_dir if dump else knobs.cache.override_dir if override else eviction.root()
        self.cache_dir = os.path.join(root, key)
        #: Never used here, but subclasses written for Triton check that it is set.
        self.lock_path = self._make_path("lock")

    def _make_path(self, filename: str) -> str:
        return (
            filename if os.path.isabs(filename) else os.path.join(self.cache_dir, system.file_name(filename))
        )

    def has_file(self, filename: str) -> bool:
        return os.path.isfile(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        return write_atomically(self._make_path(filename), as_bytes(data))

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            with open(self._make_path(group_file(filename)), "rb") as file:
                group = {name: self._make_path(path) for name, path in json.load(file)["child_paths"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        if not all(map(os.path.isfile, group.values())):
            return None
        eviction.mark_used(self.cache_dir)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        # Relative paths let the cache be moved, or mounted in different places.
        paths = {name: name if path == self._make_path(name) else path for name, path in group.items()}
        path = self.put(json.dumps({"child_paths": paths}), group_file(filename), binary=False)
        if self._capped:
            eviction.record([path, *group.values()])
        return path
