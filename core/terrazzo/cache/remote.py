"""A cache that machines share. When its server fails, the cache on disk carries on alone."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from terrazzo import knobs
from terrazzo.cache.managers import (
    CacheManager,
    FileCacheManager,
    as_bytes,
    group_file,
    write_atomically,
)
from terrazzo.host.processes import on_fork
from terrazzo.host.systems import system

T = TypeVar("T")

#: How many seconds a server that failed is left alone.
_RETRY_AFTER = 60.0
#: Marks an entry on disk that the server has too.
_SHARED = "shared"

_failures: dict[tuple[Any, ...], float] = {}


class RemoteCacheBackend:
    """Stores the files of one key on a server."""

    def __init__(self, key: str) -> None:
        self.key = key

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        """Those of the files that are stored."""
        raise NotImplementedError

    def put(self, filename: str, data: bytes) -> None:
        raise NotImplementedError


class RedisRemoteCacheBackend(RemoteCacheBackend):
    """Stores files on the server that `knobs.redis` names."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._key_format = knobs.redis.key_format
        self._client = _redis_client(*_redis_address(), knobs.redis.timeout)

    def _get_key(self, filename: str) -> str:
        return self._key_format.format(key=self.key, filename=filename)

    def get(self, filenames: list[str]) -> dict[str, bytes]:
        values = self._client.mget([self._get_key(filename) for filename in filenames])
        return {name: value for name, value in zip(filenames, values, strict=True) if value is not None}

    def put(self, filename: str, data: bytes) -> None:
        self._client.set(self._get_key(filename), data)


def _redis_address() -> tuple[str | None, str, int]:
    return knobs.redis.url, knobs.redis.host, knobs.redis.port


@functools.cache
def _redis_client(url: str | None, host: str, port: int, timeout: float) -> Any:
    try:
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError as error:
        raise ImportError("the Redis cache needs `pip install terrazzo[redis]`") from error
    patience: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    patience["retry"] = Retry(NoBackoff(), 0)
    return Redis.from_url(url, **patience) if url else Redis(host, port, **patience)


on_fork(after_in_child=_redis_client.cache_clear)


@functools.cache
def _spare_folder() -> Any:
    import tempfile

    return tempfile.TemporaryDirectory(prefix="terrazzo-", ignore_cleanup_errors=True)


class RemoteCacheManager(CacheManager):
    """Keeps files in `knobs.cache.remote_manager_class`, and copies of them in the `local` cache."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key
        self.local = FileCacheManager(key, override, dump)
        self._local_only = override or dump
        self._backend_class = knobs.cache.remote_manager_class
        if self._backend_class is None:
            raise RuntimeError("RemoteCacheManager needs a back end: set TERRAZZO_REMOTE_CACHE_BACKEND")
        self._server = (self._backend_class, *_redis_address())
        self._failed = False

    @functools.cached_property
    def _backend(self) -> RemoteCacheBackend:
        return self._backend_class(self.key)

    @property
    def is_shared(self) -> bool:
        """Whether the local copy is known to have come from the server, or to have reached it."""
        return self.local.has_file(_SHARED)

    def _ask(self, request: Callable[[RemoteCacheBackend], T]) -> T | None:
        failed_at = _failures.get(self._server)
        resting = failed_at is not None and time.monotonic() - failed_at < _RETRY_AFTER
        if not (self._local_only or self._failed or resting):
            try:
                return request(self._backend)
            except Exception as error:
                _failures[self._server] = time.monotonic()
                if failed_at is None:
                    message = f"the remote kernel cache failed, so only the local one is used: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._failed = True
        return None

    def _materialize(self, filename: str, data: bytes) -> str:
        try:
            return self.local.put(data, filename)
        except OSError:  # a machine with a read-only disk can still use the server
            folder = os.path.join(_spare_folder().name, self.key)
            return write_atomically(os.path.join(folder, system.file_name(filename)), data)

    def _keep_group(self, filename: str, group: dict[str, str]) -> None:
        with contextlib.suppress(OSError):
            if not self._failed:
                self.local.put(b"", _SHARED)
            self.local.put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        found = self._ask(lambda backend: backend.get([filename]))
        if found is None:
            return self.local.get_file(filename)
        return self._materialize(filename, found[filename]) if found.get(filename) is not None else None

    def put(self, data: bytes | str, filename: str, binary: bool = True) -> str:
        self._ask(lambda backend: backend.put(filename, as_bytes(data)))
        return self._materialize(filename, as_bytes(data))

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self._ask(lambda backend: backend.get([group_file(filename)]))
        names = _listed(listing.get(group_file(filename))) if listing else []
        files = self._ask(lambda backend: backend.get(names)) if names else None
        if self._failed:
            return self.local.get_group(filename)
        if not files or any(files.get(name) is None for name in names):
            return None
        group = {name: self._materialize(name, files[name]) for name in names}
        self._keep_group(filename, group)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        listing = json.dumps({"child_paths": sorted(group)}).encode()
        self._ask(lambda backend: backend.put(group_file(filename), listing))
        self._keep_group(filename, group)


def _listed(listing: bytes | None) -> list[str]:
    """The file names in a group, or none if it is damaged or names a file in another folder."""
    try:
        names = list(json.loads(listing or b"")["child_paths"])
        return names if all(name.isprintable() and os.path.basename(name) == name for name in names) else []
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
