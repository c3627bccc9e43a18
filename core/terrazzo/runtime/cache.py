"""The public names of the cache. Nothing read from it is unpickled."""

from terrazzo.cache.entries import cached_bytes, get_bytes, get_cache_manager, put_bytes
from terrazzo.cache.eviction import CacheInfo, clear, info
from terrazzo.cache.keys import compiler_key
from terrazzo.cache.managers import CacheManager, FileCacheManager
from terrazzo.cache.native_code import load_native
from terrazzo.cache.remote import RedisRemoteCacheBackend, RemoteCacheBackend, RemoteCacheManager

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
