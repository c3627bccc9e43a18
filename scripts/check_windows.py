"""Install terrazzo's wheels in Windows' own Python, and check them under Wine, on x86-64 Linux.

It needs `wine` (Debian's wine and wine64) and `micromamba`. Python comes from conda-forge, and all else from
PyPI. What is set up stays in FOLDER, but terrazzo itself is built and installed anew each time.

examples:
  tox -e windows
  tox -e windows -- --only threads
  tox -e windows -- --only tests --pytest "tests/math -x"
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DISTRIBUTIONS = {"terrazzo": ".", "terrazzo-nvidia": "plugins/nvidia", "terrazzo-amd": "plugins/amd"}

PYTHON = "3.11"
#: Later releases of NumPy call functions that Wine 8 lacks.
NUMPY = "numpy==2.1.3"
FOR_TESTS = ["pytest", "pytest-timeout", "hypothesis", "mpmath<1.4", "nvidia-cuda-nvdisasm"]
#: pip evaluates markers for the system that it runs on, so what only Windows needs is named here.
ONLY_ON_WINDOWS = ["psutil", "colorama"]
TORCH = [
    "torch==2.13.0",
    "filelock",
    "fsspec",
    "jinja2",
    "markupsafe",
    "networkx",
    "sympy",
    "typing-extensions",
]
FOR_WINDOWS = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]

TESTS = (
    "tests/host tests/faults tests/checks tests/runtime tests/autotune tests/aot tests/compat "
    "tests/cpu/test_pool.py tests/nvidia/test_compile.py"
)


class Wine:
    def __init__(self, folder):
        self.folder = folder
        # Paths with spaces and with letters that no code page has are a part of the check.
        self.home = folder / "größe und 漢字"
        self.scripts = self.home / "venv" / "Scripts"
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PIP_"))
        }
        self.variables = inherited | {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "winedbg.exe,mscoree,mshtml=d",  # no debugger after a crash, and no downloads
            "LC_ALL": "C.UTF-8",
            "KMP_AFFINITY": "disabled",  # Intel's OpenMP would ask for NUMA nodes, which Wine 8 cannot list
            "TERRAZZO_CACHE_DIR": windows_path(self.home / "cache"),
            "TERRAZZO_PEER_PYTHON": "",
        }

    def run(self, program, *arguments):
        """Whether it succeeded. Python cannot start under Wine on some kinds of file, so it gets a pipe."""
        words = [windows_path(each) if isinstance(each, Path) else each for each in arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(["wine", program, *words], cwd=ROOT, env=self.variables, **streams) as child:
            while chunk := child.stdout.read1():
                print(chunk.decode(errors="replace"), end="", flush=True)
        return child.returncode == 0

    def python(self, *arguments):
        return self.run(self.scripts / "python.exe", *arguments)

    def terrazzo(self, *arguments):
        return self.run(self.scripts / "terrazzo.exe", *arguments)


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def install(wine):
    base, ours, others = (wine.folder / name for name in ("python", "our wheels", "other wheels"))
    shutil.rmtree(ours, ignore_errors=True)
    pip("wheel", "--no-deps", "--wheel-dir", ours, *(ROOT / folder for folder in DISTRIBUTIONS.values()))
    offline = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-index", "-f", ours, "-f", others]
    if (ready := wine.folder / "ready").exists():
        return wine.python(*offline, "--force-reinstall", "--no-deps", *DISTRIBUTIONS)

    channel = ["--override-channels", "--channel", "conda-forge", "--platform", "win-64"]
    subprocess.run(
        ["micromamba", "create", "-qy", "--prefix", base, *channel, f"python={PYTHON}"], check=True
    )
    pip("download", *FOR_WINDOWS, "--dest", others, *ours.iterdir(), NUMPY, *FOR_TESTS, *ONLY_ON_WINDOWS)
    for name in ours.iterdir():
        (others / name.name).unlink(missing_ok=True)
    environment = wine.scripts.parent
    if not (
        wine.run(base / "python.exe", "-m", "venv", environment)
        and wine.python(*offline, *DISTRIBUTIONS, *FOR_TESTS)
    ):
        return False
    pip(
        "install",
        *FOR_WINDOWS,
        "--no-deps",
        "--no-compile",
        "--target",
        environment / "Lib/site-packages",
        *TORCH,
    )
    ready.touch()
    return True


def readme(wine):
    sample = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    (script := wine.home / "read me.py").write_text(f"{sample}assert (out == 2).all()\n", "utf-8")
    return wine.python(ROOT / "examples/softmax.py") and wine.terrazzo("run", script)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout", "600"]
    threads = ROOT / "benchmarks/threads.py"
    checks = {
        "readme": readme,
        "targets": lambda wine: wine.terrazzo("targets", "--check"),
        "conformance": lambda wine: wine.terrazzo("conform"),
        "gpus": lambda wine: wine.terrazzo(
            "conform", "--simulate", "--arch", "sm90,gfx942", "-k", "kernels."
        ),
        "tests": lambda wine: wine.python(*pytest, *shlex.split(options.pytest)),
        "threads": lambda wine: wine.python(threads) and wine.python(threads, "--torch"),
    }
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", action="append", choices=checks, help="may be repeated")
    parser.add_argument("--pytest", default=TESTS, metavar="ARGUMENTS", help="(default: %(default)s)")
    options = parser.parse_args()
    if missing := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
        sys.exit(f"{' and '.join(missing)} must be on PATH")

    wine = Wine(options.folder.resolve())
    wine.home.mkdir(parents=True, exist_ok=True)
    if not install(wine):
        sys.exit("the wheels could not be installed")
    passed = {}
    for name in options.only or checks:
        print(f"== {name}", flush=True)
        passed[name] = checks[name](wine)
    print(*(f"{name}: {'passed' if ok else 'FAILED'}" for name, ok in passed.items()), sep="\n")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
