"""An entry is a group of files with a manifest of their checksums. One that is damaged is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from terrazzo import knobs
from terrazzo.cache import eviction
from terrazzo.cache.keys import compiler_key, digest, folder_name
from terrazzo.cache.managers import CacheManager, FileCacheManager
from terrazzo.cache.remote import RemoteCacheManager

FORMAT = 1
_MANIFEST = "checksums"
_DATA = "data"

_unwritable: set[str] = set()


class Entry(NamedTuple):
    """Each file's content and path, by its name. There are no paths if it could not be stored."""

    files: Mapping[str, bytes]
    paths: dict[str, str]


def get_cache_manager(key: str) -> CacheManager:
    """The storage that the knobs choose, for a key in hexadecimal."""
    default = RemoteCacheManager if knobs.cache.remote_manager_class else FileCacheManager
    return (knobs.cache.manager_class or default)(folder_name(key))


def load(key: str, group: str) -> Entry | None:
    manager = get_cache_manager(key)
    if isinstance(manager, RemoteCacheManager) and (entry := _read(manager.local, key, group)):
        return entry if manager.is_shared else store(key, group, entry.files)
    return _read(manager, key, group)


def store(key: str, group: str, files: Mapping[str, bytes]) -> Entry:
    manager = get_cache_manager(key)
    try:
        paths = {name: manager.put(data, name) for name, data in files.items()}
        manager.put_group(group, paths | {_MANIFEST: manager.put(_manifest(key, files), _MANIFEST)})
    except OSError as error:
        paths = {}
        # Windows has the same error for a cache's folder that cannot be made.
        was_evicted = isinstance(error, FileNotFoundError) and os.path.isdir(eviction.root())
        if not was_evicted and knobs.cache.dir not in _unwritable:
            _unwritable.add(knobs.cache.dir)
            message = f"kernels cannot be cached ({error}); set TERRAZZO_CACHE_DIR to a writable folder"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Entry(files, paths)


def _manifest(key: str, files: Mapping[str, bytes]) -> bytes:
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return json.dumps({"format": FORMAT, "key": key, "sha256": checksums}, sort_keys=True).encode()


def _read(manager: CacheManager, key: str, group: str) -> Entry | None:
    with contextlib.suppress(OSError):
        paths = dict(manager.get_group(group) or {})
        files = read_files(paths)
        if files.pop(_MANIFEST, None) == _manifest(key, files):
            return Entry(files, {name: paths[name] for name in files})
    return None


def read_files(paths: Mapping[str, str]) -> dict[str, bytes]:
    files = {}
    for name, path in paths.items():
        with open(path, "rb") as file:
            files[name] = file.read()
    return files


def get_bytes(key: str) -> bytes | None:
    """What `put_bytes` stored under `key`, which is any text, with this version of terrazzo."""
    entry = load(digest(compiler_key(), key), _DATA)
    return entry.files[_DATA] if entry else None


def put_bytes(key: str, data: bytes) -> None:
    store(digest(compiler_key(), key), _DATA, {_DATA: data})


def cached_bytes(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, which must cover all that `build` depends on, or else what it gives."""
    data = get_bytes(key)
    if data is None:
        data = build()
        put_bytes(key, data)
    return data
