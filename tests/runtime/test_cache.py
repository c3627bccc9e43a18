import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import terrazzo
from terrazzo import knobs
from terrazzo.cache import managers
from terrazzo.runtime import cache
from terrazzo.runtime.cache import FileCacheManager


def entry_folders(cache_dir):
    return [path for path in (cache_dir / "terrazzo").iterdir() if path.is_dir()]


def launch_anew(add):
    """Launch as a new process would, and check the result."""
    add.device_caches.clear()
    x = np.zeros(4)
    kernel = add[(1,)](x, x, 4)
    assert x.tolist() == [1] * 4
    return kernel


def test_a_hit_in_a_new_process_imports_nothing_that_only_compiling_needs(python):
    code = """
    misses = count_compilations()
    assert filled(3)
    heavy = ["frontend", "passes", "codegen.math", "interpreter", "runtime.compile.pipeline", "host.workers"]
    heavy += ["codegen.llvm.clike", "dependencies.reach", "runtime.relaunch.signature"]
    others = ["torch", "redis", "importlib.metadata", "concurrent.futures", "terrazzo_cpu.emit"]
    print(len(misses), [name for name in [*(f"terrazzo.{n}" for n in heavy), *others] if name in sys.modules])
    """
    assert python(code).startswith("1 ['terrazzo.frontend'")
    assert python(code) == "0 []"


def test_the_key_follows_the_compilers_code_and_not_its_place(python, tmp_path):
    copy = tmp_path / "copy" / "terrazzo"
    shutil.copytree(Path(terrazzo.__file__).parent, copy)
    moved = shutil.copytree(copy, tmp_path / "moved" / "terrazzo")
    code = "from terrazzo.runtime.cache import compiler_key; print(compiler_key())"
    original = python(code, PYTHONPATH=copy.parent)
    assert python(code, PYTHONPATH=moved.parent) == original
    with open(moved / "passes" / "rewrite.py", "a") as file:
        file.write("# an edit\n")
    assert python(code, PYTHONPATH=moved.parent) != original


def test_an_error_names_the_file_at_hand_and_not_the_copy_that_was_compiled(python):
    code = """
    @terrazzo.jit(debug=True)
    def check(n):
        tl.device_assert(n < 0)

    misses = count_compilations()
    try:
        check[(1,)](2)
    except AssertionError as error:
        print(len(misses), error.span.file == __file__)
    """
    assert [python(code), python(code)] == ["1 True", "0 True"]


def truncate(data):
    return data[: len(data) // 2]


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, lambda data: b"[]", None])
def test_a_damaged_entry_is_a_miss_and_is_repaired(add, compiled, damage):
    files = sorted(Path(launch_anew(add).metadata_group["add.obj"]).parent.iterdir())
    assert len(files) == 6
    for count, path in enumerate(files, 2):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        launch_anew(add)
        launch_anew(add)
        assert len(compiled) == count, path.name


def test_an_entry_under_another_key_is_a_miss(cache_dir):
    cache.put_bytes("a", b"first")
    (first,) = entry_folders(cache_dir)
    cache.put_bytes("b", b"second")
    (second,) = set(entry_folders(cache_dir)) - {first}
    shutil.copytree(first, second, dirs_exist_ok=True)
    assert (cache.get_bytes("a"), cache.get_bytes("b")) == (b"first", None)


def test_a_folder_that_cannot_be_made_costs_one_warning(add, tmp_path):
    (tmp_path / "file").touch()
    knobs.cache.dir = tmp_path / "file" / "cache"
    with pytest.warns(RuntimeWarning, match="cannot be cached") as warnings:
        launch_anew(add)
        launch_anew(add)
    assert len(warnings) == 1 and cache.info().entries == 0


@pytest.mark.needs("posix files")
def test_a_missing_home_means_no_cache(add, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    knobs.cache.dir = "~no such user/cache"
    with pytest.warns(RuntimeWarning, match="cannot be cached"):
        launch_anew(add)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_cache_is_still_read(add, compiled, monkeypatch, cache_dir, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    launch_anew(add)
    monkeypatch.setattr(managers.os, "replace", refuse)
    monkeypatch.setattr(managers.os, "utime", refuse)
    launch_anew(add)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        assert cache.cached_bytes("new", lambda: b"built") == b"built"
    assert len(compiled) == 1 and not list(cache_dir.rglob("tmp.*"))


@pytest.mark.needs("limits")
def test_a_disk_that_fills_in_the_middle_of_a_file(python, cache_dir):
    code = """
    import resource, warnings
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    with warnings.catch_warnings(record=True) as caught:
        print(filled(3), filled(4), sum("cannot be cached" in str(each.message) for each in caught))
    """
    assert python(code, PYTHONDONTWRITEBYTECODE=1) == "True True 1"
    assert not list(cache_dir.rglob("tmp.*")) and not list(cache_dir.rglob("__grp__fill*"))


def test_a_process_killed_while_writing_leaves_no_entry(start_python, python):
    code = """
    replace = os.replace
    os.replace = lambda old, new: os._exit(9) if new.endswith("fill.obj") else replace(old, new)
    filled(3)
    """
    assert start_python(code).wait(120) == 9
    assert python("misses = count_compilations(); print(filled(3), len(misses))") == "True 1"


def test_a_folder_that_is_evicted_as_it_is_made_is_not_taken_for_unwritable(monkeypatch, recwarn):
    make = os.mkdir

    def found_and_then_evicted(path, mode=0o777):
        if os.path.basename(os.path.dirname(path)) == "terrazzo":
            raise FileExistsError(path)
        make(path, mode)

    monkeypatch.setattr(os, "mkdir", found_and_then_evicted)
    assert cache.cached_bytes("evicted", lambda: b"built") == b"built"
    assert not recwarn.list


def test_eight_processes_share_a_cache_that_keeps_being_evicted(start_python):
    code = """
    from terrazzo.runtime.cache import cached_bytes
    for step in range(60):
        assert cached_bytes(str(step % 20), lambda: bytes([step % 20]) * 5000) == bytes([step % 20]) * 5000
        assert filled(step // 20)
    """
    variables = {"TERRAZZO_CACHE_MAX_SIZE": "60K", "PYTHONWARNINGS": "error::RuntimeWarning"}
    for process in [start_python(code, **variables) for _ in range(8)]:
        assert process.communicate(timeout=120)[1] == "" and process.returncode == 0


def test_eviction_keeps_the_cap_and_what_was_used_last(cache_dir):
    foreign = cache_dir / "UPSTREAM" / "kernel.cubin"
    foreign.parent.mkdir(parents=True)
    foreign.write_bytes(bytes(500_000))
    knobs.cache.max_size = 100_000
    cache.put_bytes("favourite", b"kept")
    for step in range(40):
        for folder in entry_folders(cache_dir):  # let a second pass
            os.utime(folder, (0, folder.stat().st_mtime - 1))
        assert cache.get_bytes("favourite") == b"kept"
        cache.put_bytes(str(step), bytes(10_000))
        assert cache.info().size <= 100_000
    assert cache.get_bytes("0") is None and cache.get_bytes("39") and cache.info().entries > 5
    cache.clear()
    assert cache.info()[1:3] == (0, 0) and foreign.exists()


def test_only_entries_are_ever_removed(cache_dir, write):
    clone = write("cache/terrazzo/docs/page.md", "text" * 1000)
    knobs.cache.max_size = 1000
    cache.put_bytes("key", bytes(2000))
    cache.clear()
    assert entry_folders(cache_dir) == [clone.parent] and clone.exists()


def test_a_cache_can_be_moved(add, compiled, cache_dir, tmp_path):
    launch_anew(add)
    knobs.cache.dir = cache_dir.rename(tmp_path / "elsewhere")
    launch_anew(add)
    assert len(compiled) == 1


def test_a_manager_of_the_users_own(add, compiled, tmp_path):
    class Flat(cache.CacheManager):
        groups = {}  # noqa: RUF012

        def get_file(self, filename):
            raise NotImplementedError

        def put(self, data, filename, binary=True):
            (tmp_path / f"{self.key}-{filename}").write_bytes(data)
            return str(tmp_path / f"{self.key}-{filename}")

        def get_group(self, filename):
            return self.groups.get((self.key, filename))

        def put_group(self, filename, group):
            self.groups[self.key, filename] = group

    knobs.cache.manager_class = Flat
    launch_anew(add)
    assert Path(launch_anew(add).metadata_group["add.obj"]).parent == tmp_path
    assert len(compiled) == 1 and cache.info().entries == 0


def test_format_1_of_an_entry_stays_readable():
    from terrazzo.cache.entries import load

    manager = FileCacheManager("VM")
    checksum = "2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881"
    manager.put("x", "a.txt")
    manager.put(f'{{"format": 1, "key": "ab", "sha256": {{"a.txt": "{checksum}"}}}}', "checksums")
    manager.put('{"child_paths": {"a.txt": "a.txt", "checksums": "checksums"}}', "__grp__a")
    assert load("ab", "a").files == {"a.txt": b"x"}
