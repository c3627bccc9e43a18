"""The package as users get it: installed far from the checkout, with only what it declares."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

PROGRAM = """
    import importlib.metadata, importlib.resources, importlib.util, sys
    import numpy as np
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": 2**i}) for i in range(7, 11)], key=["n"])
    @triton.jit
    def softmax(x, y, n, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        row = tl.load(x + tl.program_id(0) * n + i, i < n, other=-float("inf"))
        e = tl.exp(row - tl.max(row))
        tl.store(y + tl.program_id(0) * n + i, e / tl.sum(e), i < n)

    x = np.random.default_rng(0).standard_normal((2000, 100), np.float32)
    y = np.empty_like(x)
    softmax[(2000,)](x, y, 100)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert importlib.util.find_spec("torch") is None and tl.__file__.startswith(sys.prefix)
    for package in ("terrazzo", "terrazzo_cpu"):
        assert importlib.resources.files(package).joinpath("py.typed").is_file()
    print(triton.runtime.driver.active.get_current_target().backend, importlib.metadata.version("triton"))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return run(sys.executable, "-m", "pip", *arguments, env=env)


@pytest.fixture
def repository(tmp_path):
    """The work tree as it stands, less what git ignores, as a repository of one commit."""
    if not shutil.which("git") or not (CHECKOUT / ".git").exists():
        pytest.skip("needs git, and a clone")
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Everything"]):
        run("git", *command, cwd=copy)
    return copy


FAMILIES = """
    import os
    import numpy as np
    import terrazzo
    import terrazzo.language as tl

    @terrazzo.jit
    def square(x):
        at = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(at, tl.dot(tl.load(at), tl.load(at)))

    def works():
        x = np.ones((32, 32), np.float16)
        kernel = square[(1,)](x)
        assert (x == 32).all() and kernel.kernel.startswith(b"\\x7fELF")
        terrazzo.aot.save("square.tzb", [kernel])
        terrazzo.aot.load("square.tzb")["square"][(1,)](x)
        assert (x == 32**3).all()
        if (backend := kernel.metadata.target.backend) != "hip":
            terrazzo.aot.export_c(kernel, "square.h")
            os.remove("square.o")
        return backend

    print(works())
    terrazzo.knobs.runtime.simulate = True
    for arch, plugin in {"sm80": "terrazzo-nvidia", "gfx942": "terrazzo-amd"}.items():
        terrazzo.knobs.runtime.override_arch = arch
        try:
            print(works())
        except terrazzo.errors.TargetError as error:
            assert f"install {plugin}" in str(error), error
"""


@pytest.mark.parametrize(
    ("origin", "order"), [("wheel", ["amd", "nvidia"]), ("git", ["nvidia", "amd"])], ids=["wheel", "git"]
)
@pytest.mark.needs("posix files", "ptxas")
def test_each_distribution_installs_and_needs_no_other_program(origin, order, repository, tmp_path, write):
    """The two orders try the core alone, with either plugin, and with both."""
    environment, bare = tmp_path / "environment", {"PATH": "", "HOME": str(tmp_path)}
    venv.create(environment, symlinks=True)

    def install(folder):
        requirement = f"git+{repository.as_uri()}" + f"#subdirectory={folder}" * bool(folder)
        if origin == "wheel":
            pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "wheels" / folder, repository / folder)
            (requirement,) = (tmp_path / "wheels" / folder).glob("*.whl")
        pip("--python", environment / "bin/python", "install", "--no-compile", requirement)

    def terrazzo(*arguments):
        away = repository.rename(tmp_path / "away")
        output = run(environment / "bin/terrazzo", *arguments, cwd=tmp_path / "work", env=bare)
        away.rename(repository)
        return output

    install("")
    softmax, families = write("work/softmax.py", PROGRAM), write("work/families.py", FAMILIES)
    assert terrazzo("run", softmax) == "cpu 3.9.0\n"
    backends = ["cpu"]
    for plugin in order:
        install(f"plugins/{plugin}")
        backends.append({"amd": "hip", "nvidia": "cuda"}[plugin])
        assert terrazzo("run", families).split() == sorted(backends)
        assert f"from: terrazzo-{plugin} " in terrazzo("targets", "--check")

    (installed,) = environment.glob("lib/*/site-packages")
    tracked = run("git", "ls-files", "-z", "core", "plugins", cwd=repository).split("\0")
    in_packages = [match[1] for name in tracked if (match := re.match(r"(?:core|plugins/\w+)/(.+/.+)", name))]
    assert in_packages and not [name for name in in_packages if not (installed / name).is_file()]
