"""The cache of compiled kernels, on disk and on a server. Nothing read from it is unpickled."""

from terrazzo.runtime.cache.entries import cached_bytes, get_bytes, get_cache_manager, put_bytes
from terrazzo.runtime.cache.eviction import CacheInfo, clear, info
from terrazzo.runtime.cache.keys import compiler_key
from terrazzo.runtime.cache.managers import CacheManager, FileCacheManager
from terrazzo.runtime.cache.native_code import load_native
from terrazzo.runtime.cache.remote import RedisRemoteCacheBackend, RemoteCacheBackend, RemoteCacheManager

__all__ = [
    "CacheInfo",
    "CacheManager",
    "FileCacheManager",
    "RedisRemoteCacheBackend",
    "RemoteCacheBackend",
    "RemoteCacheManager",
    "cached_bytes",
    "clear",
    "compiler_key",
    "get_bytes",
    "get_cache_manager",
    "info",
    "load_native",
    "put_bytes",
]
