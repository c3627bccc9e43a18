"""`python -m tests.differential.planted` spoils copies of the compiler, for the quick run to catch."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ["core", "plugins/cpu", "plugins/nvidia", "plugins/amd"]
PASSES, SIMT, CPU = "core/terrazzo/passes", "core/terrazzo/codegen/simt", "plugins/cpu/terrazzo_cpu"

#: The file, some text that is in it once, and what takes its place.
MISCOMPILES = {
    "a remainder is taken not to wrap": (f"{PASSES}/affine.py", " & (greatest - passed < divisor.base)", ""),
    "a mask loses its last element": (f"{PASSES}/recover.py", " - (op.kind is ops.le)", ""),
    "a pointer moves the wrong way": (
        f"{PASSES}/loop_offsets.py",
        "ops.sub if step.kind is ops.sub else ",
        "",
    ),
    "a load leaves its loop": (f"{PASSES}/hoist.py", "op.kind.reads or ", ""),
    "accesses are taken not to overlap": (f"{CPU}/emit/overlap.py", "loops.w.both(*tests)", "TRUE"),
    "a tail is not filled in": (
        f"{CPU}/emit/tails.py",
        "w.count(done, stop, lanes)",
        "w.count(stop, stop, lanes)",
    ),
    "a sum miscounts its tail": (
        f"{CPU}/emit/combine.py",
        "self.loops.size, last)",
        "self.loops.size + 1, last)",
    ),
    "a run outlasts its period": (
        f"{CPU}/emit/runs.py",
        "ordinary, left, 1)",
        "ordinary, index(_ENDLESS), 1)",
    ),
    "padding joins a reduction": (
        f"{SIMT}/padding.py",
        "inside.where(operands[0], identity).value",
        "operands[0]",
    ),
    "a barrier is left out": (f"{SIMT}/barriers.py", "and overlap and not same_thread", "and False"),
}


def is_caught(file, right, wrong):
    with tempfile.TemporaryDirectory() as folder:
        for source in SOURCES:
            shutil.copytree(ROOT / source, Path(folder, source))
        Path(folder, file).write_text((ROOT / file).read_text().replace(right, wrong))
        paths = os.pathsep.join(str(Path(folder, source)) for source in SOURCES)
        test = "tests/differential/test_differential.py::test_generated_kernels_agree"
        run = subprocess.run(
            [sys.executable, "-m", "pytest", "-xq", test],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
    return next((line for line in run.stdout.splitlines() if "AssertionError: seed" in line), None)


if __name__ == "__main__":
    missed = 0
    for name in sys.argv[1:] or MISCOMPILES:
        report = is_caught(*MISCOMPILES[name])
        print(f"{name}: {report.partition('Error: ')[2] if report else 'MISSED'}", flush=True)
        missed += not report
    sys.exit(bool(missed))
