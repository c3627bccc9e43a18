"""Check this machine's GPU feature by feature, run the tests and benchmarks on it, and write a report.

It runs from the checkout, installs nothing and needs no network. Python must have torch, NumPy, ml_dtypes,
pluggy and pytest. What else it lacks can be carried in the folder wheels/: see --wheels.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: The seconds after which a silent step is taken to hang, as a kernel that waits for a barrier would.
PATIENCE = 40
CARRY = (
    "pip download --no-deps --only-binary :all: --python-version {}.{} -d wheels "
    "'llvmlite>=0.50' pyelftools msgpack"
)

DESCRIBE = """
import elftools, llvmlite, terrazzo, torch
version = tuple(int(part) for part in llvmlite.__version__.split(".")[:2])
if version < (0, 50):
    raise ImportError(f"llvmlite {llvmlite.__version__} is older than 0.50")
print(f"torch {torch.__version__}, llvmlite {llvmlite.__version__}")
target, device = terrazzo.driver.active.get_current_target(), terrazzo.driver.active.get_active_torch_device()
if target.backend == "cpu":
    raise SystemExit("no plugin finds a GPU")
print(target, "simulated" if device.type == "cpu" else torch.cuda.get_device_name(device))
"""


def environment(scratch, wheels):
    """Variables with which Python finds the checkout, its plugins' entry points, and the wheels."""
    site = scratch / "site"
    for wheel in sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                os.chmod(archive.extract(member, site), member.external_attr >> 16 & 0o777 | 0o600)
    plugins = sorted(folder for folder in (ROOT / "plugins").iterdir() if folder.is_dir())
    record = site / "terrazzo_checkout-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: terrazzo-checkout\nVersion: 0\n")
    entries = [f"{folder.name} = terrazzo_{folder.name}\n" for folder in plugins]
    (record / "entry_points.txt").write_text("".join(["[terrazzo]\n", *entries]))
    path = os.pathsep.join(map(str, [ROOT / "core", *plugins, site]))
    inherited = {name: value for name, value in os.environ.items() if name != "TERRAZZO_CACHE_DIR"}
    return inherited | {"PYTHONPATH": path, "TRITON_CACHE_DIR": str(scratch / "cache")}


class Check:
    """Runs steps within one deadline, and keeps the report up to date in case the machine is taken away."""

    def __init__(self, variables, folder, seconds, patience):
        self.variables, self.folder, self.deadline = variables, folder, time.monotonic() + seconds
        self.lines, self.passed, self.patience = ["# terrazzo on a GPU"], True, patience

    def run(self, name, share, *arguments):
        """Run Python for at most this share of the time that is left. Returns its output."""
        log, start = self._new_log(name), time.monotonic()
        self._conclude(name, self._python(log, arguments, start + share * (self.deadline - start)), start)
        return log.read_text(errors="replace")

    def run_steps(self, name, share, *arguments, matters=True):
        """Likewise a script of steps, which is started again after one that kills it or hangs.

        Returns the record of each step.
        """
        log, start = self._new_log(name), time.monotonic()
        end, records, resume = start + share * (self.deadline - start), {}, []
        while True:
            outcome, known = self._python(log, [*arguments, *resume], end, self.patience), len(records)
            lines = log.read_text(errors="replace").splitlines()
            records = {x["name"]: x for x in (json.loads(x) for x in lines if x.startswith('{"name"'))}
            if records.pop(None, None) or len(records) == known or time.monotonic() >= end:
                break
            resume = ["--after", [*records][-1]]
        errors = sum("error" in record for record in records.values())
        self._conclude(name, f"FAILED in {errors} of {len(records)}" if errors else outcome, start, matters)
        return records

    def _new_log(self, name):
        (log := self.folder / f"{name}.log").write_text("")
        return log

    def _python(self, log, arguments, end, patience=math.inf):
        """It is stopped at the time `end`, or once it has been silent for `patience` seconds."""
        with log.open("a") as file:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.variables, stdout=file, stderr=file, start_new_session=True
            )
        size, heard = 0, time.monotonic()
        try:
            while time.monotonic() < min(end, heard + patience):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return f"FAILED with status {status}" if (status := process.wait(0.2)) else "passed"
                if size != (size := log.stat().st_size):
                    heard = time.monotonic()
            return "FAILED to finish in time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _conclude(self, name, outcome, start, matters=True):
        self.passed &= outcome == "passed" or not matters
        self.add(f"\n## {name}: {outcome} ({time.monotonic() - start:.0f} s)\n")

    def add(self, *lines):
        self.lines += lines
        print(*lines, sep="\n", flush=True)
        (self.folder / "report.md").write_text("\n".join([*self.lines, ""]))

    def quote(self, text, count=25):
        self.add(*(f"    {line[:200]}" for line in text.splitlines()[-count:]))


def failure(record):
    return "FAILED: " + " ".join(record["error"].split())[:200]


def feature_table(records):
    yield "| Feature | Result |\n|---|---|"
    for name, record in records.items():
        result = (
            failure(record) if "error" in record else "right" if record["is_used"] else "right, but not used"
        )
        yield f"| {name} | {result} |"


def comparison(ours, theirs):
    yield "| Kernel | ms | TFLOP/s | vs Triton | vs torch | First call, s | Triton's |\n|---|" + "--:|" * 6
    gains = []
    for name, own in ours.items():
        if "error" in own:
            yield f"| {name} | {failure(own)} |" + " |" * 5
            continue
        peer = theirs.get(name, {})
        ratios = [ms and ms / own["ms"] for ms in (peer.get("ms"), own.get("torch_ms"))]
        rate = own.get("flops", 0) / own["ms"] / 1e9
        figures = rate, *ratios, own.get("first_call_s"), peer.get("first_call_s")
        yield f"| {name} | {own['ms']:.4f} | " + " | ".join(f"{x:.2f}" if x else "" for x in figures) + " |"
        if ratios[0] and "flops" in own:
            gains.append(ratios[0])
    yield "\nRatios above 1 favour terrazzo. Launches are timed on the host, beside `torch.add`."
    if gains:
        mean = statistics.geometric_mean(gains)
        yield f"Against Triton on {len(gains)} kernels: geometric mean {mean:.2f}, worst {min(gains):.2f}."


def run_all(check, options):
    check.quote(check.run("targets", 0.2, "-m", "terrazzo", "targets"))
    check.quote(machine := check.run("machine", 0.3, "-c", DESCRIBE))
    if not check.passed:
        if re.search(r"ImportError|ModuleNotFoundError", machine):
            check.add("\nWhere there is a network, run this in the checkout, and carry wheels/ along:\n")
            check.quote(CARRY.format(*sys.version_info))
        return
    small = ["--small"] * bool(options.simulate)
    features = check.run_steps(
        "features", 0.3, "benchmarks/gpu/features.py", "--only", options.features, *small
    )
    check.add(*feature_table(features))
    cores = min(os.cpu_count() or 1, 8)
    parallel = ["-n", cores] if cores > 2 and importlib.util.find_spec("xdist") else []
    vendors = sorted(ROOT / "tests" / folder.name for folder in (ROOT / "plugins").iterdir())
    folders = [ROOT / "tests/language", *(each for each in vendors if each.is_dir() and each.name != "cpu")]
    arguments = "-q", "--tb=short", "-p", "no:cacheprovider", "--on-device", "-k", options.tests, *parallel
    check.quote(check.run("tests", 0.5, "-m", "pytest", *folders, *arguments))
    benchmark = ["benchmarks/gpu/device.py", "--only", options.kernels, *small]
    ours, theirs = check.run_steps("benchmarks", 0.5, *benchmark), {}
    if importlib.util.find_spec("triton") and not options.simulate:
        theirs = check.run_steps("triton", 1, *benchmark, "--triton", matters=False)
    check.add(*comparison(ours, theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the report")
    carry = f"wheels that win over what is installed, from: {CARRY.format(*sys.version_info)}"
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", help=carry)
    parser.add_argument("--seconds", type=float, default=570, help="the time for everything")
    parser.add_argument("--features", default="", help="check only the features whose names contain this")
    parser.add_argument("--tests", default="", help="choose tests, as pytest's -k does")
    parser.add_argument("--kernels", default="", help="time only the kernels whose names contain this")
    parser.add_argument("--simulate", metavar="ARCH", help="try the command itself out, on a simulated GPU")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="terrazzo-check-") as scratch:
        variables = environment(Path(scratch), options.wheels)
        if options.simulate:
            variables |= {"TERRAZZO_SIMULATE": "1", "TERRAZZO_OVERRIDE_ARCH": options.simulate}
        check = Check(variables, options.out, options.seconds, math.inf if options.simulate else PATIENCE)
        run_all(check, options)
    where = "in the SIMULATOR, whose times mean nothing" if options.simulate else "on the device"
    check.add(f"\n**{f'Passed {where}' if check.passed else 'FAILED'}.** The logs are in {options.out}.")
    return int(not check.passed)


if __name__ == "__main__":
    sys.exit(main())
