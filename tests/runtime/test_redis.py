import shutil
import socket
import subprocess
import time

import pytest
from terrazzo import knobs
from terrazzo.runtime import cache

redis = pytest.importorskip("redis", reason="the Python package redis is not installed")
pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")

COUNT = "misses = count_compilations(); print(filled(1), filled(2), len(misses))"


@pytest.fixture
def server(tmp_path):
    """A server of the test's own, which the knobs point at."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to accept" in line.lower() for line in process.stdout)
            process.client = redis.Redis("127.0.0.1", port)
            knobs.redis.host, knobs.redis.port = "127.0.0.1", port
            knobs.cache.remote_manager_class = cache.RedisRemoteCacheBackend
            yield process
        finally:
            process.kill()


def test_what_one_machine_compiled_no_other_compiles(server, python, tmp_path):
    assert python(COUNT) == "True True 2"
    assert python(COUNT, TERRAZZO_CACHE_DIR=tmp_path / "second") == "True True 0"
    (tmp_path / "file").touch()
    assert python(COUNT, TERRAZZO_CACHE_DIR=tmp_path / "file" / "no disk") == "True True 0"


def test_a_server_killed_in_mid_run_loses_nothing(server, python):
    code = f"""
    import signal, warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert filled(1)
        os.kill({server.pid}, signal.SIGKILL)
        assert filled(2) and filled(3)
    print([str(warning.message)[:30] for warning in caught])
    """
    assert python(code) == "['the remote kernel cache failed']"
    assert python(COUNT) == "True True 0"


def test_a_server_that_hangs_is_waited_for_once(server, monkeypatch):
    knobs.redis.timeout = 0.2
    server.client.client_pause(60_000)
    calls, get = [], cache.RedisRemoteCacheBackend.get
    monkeypatch.setattr(cache.RedisRemoteCacheBackend, "get", lambda *args: calls.append(1) or get(*args))
    with pytest.warns(RuntimeWarning, match="Timeout") as warnings:
        assert [cache.cached_bytes(key, key.encode) for key in "abc"] == [b"a", b"b", b"c"]
    assert len(warnings) == len(calls) == 1 and cache.get_bytes("b") == b"b"


def test_what_was_made_during_an_outage_is_shared_afterwards(server, tmp_path, monkeypatch):
    server.client.config_set("maxmemory", 1)
    with pytest.warns(RuntimeWarning):
        cache.put_bytes("key", b"value")
    server.client.config_set("maxmemory", 0)
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 61)
    assert cache.get_bytes("key") == b"value"
    knobs.cache.dir = tmp_path / "second"
    assert cache.get_bytes("key") == b"value"


@pytest.mark.parametrize("filename", ["data", "checksums", "__grp__data"])
def test_a_damaged_value_is_a_miss(server, tmp_path, filename):
    cache.put_bytes("key", b"value")
    (name,) = server.client.keys(f"*:{filename}")
    server.client.setrange(name, 2, "?")
    knobs.cache.dir = tmp_path / "second"
    assert cache.cached_bytes("key", lambda: b"rebuilt") == b"rebuilt"
    knobs.cache.dir = tmp_path / "third"
    assert cache.get_bytes("key") == b"rebuilt"


def test_a_listing_cannot_name_a_file_outside_its_entry(server, tmp_path):
    cache.put_bytes("key", b"value")
    (listing,) = server.client.keys("*:__grp__data")
    server.client.set(listing, '{"child_paths": ["../stray"]}')
    server.client.set(listing.replace(b"__grp__data", b"../stray"), "text")
    knobs.cache.dir = tmp_path / "second"
    assert cache.get_bytes("key") is None and not list(tmp_path.rglob("stray"))


def test_a_url_can_hold_a_password(server, tmp_path):
    server.client.config_set("requirepass", "sesame")
    knobs.redis.url = f"redis://:sesame@127.0.0.1:{knobs.redis.port}/2"
    cache.put_bytes("key", b"value")
    knobs.cache.dir = tmp_path / "second"
    assert cache.get_bytes("key") == b"value"
