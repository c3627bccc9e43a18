"""scripts/check_gpu.py, as far as it goes without a GPU."""

import importlib.util
import os
import runpy
from pathlib import Path

import pytest
from terrazzo_nvidia.driver import CUDADriver

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.py"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="the command needs torch")


def test_a_simulated_run_writes_a_report_that_says_so(python, tmp_path):
    choices = "--features", "TMA store", "--tests", "test_extras", "--kernels", "vector add"
    python(SCRIPT, "--simulate", "sm90", *choices)
    report = (tmp_path / "gpu-report" / "report.md").read_text()
    assert "## tests: passed" in report and "| vector add fp32 |" in report
    assert "| TMA store | right |" in report
    assert "Passed in the SIMULATOR" in report


def test_the_steps_after_one_that_crashes_or_hangs_still_run(write, tmp_path):
    script = write(
        "script.py",
        """
        import json, os, sys, time
        steps = {"first": dict, "crashes": lambda: os._exit(9), "hangs": lambda: time.sleep(99), "last": dict}
        for name in [*steps][[*steps].index(sys.argv[2]) + 1 if sys.argv[1:] else 0 :]:
            print(json.dumps({"name": name, "error": "unfinished"}), flush=True)
            print(json.dumps({"name": name, **steps[name]()}), flush=True)
        print(json.dumps({"name": None}))
        """,
    )
    check = runpy.run_path(SCRIPT)["Check"](dict(os.environ), tmp_path, seconds=400, patience=4)
    errors = {name: "error" in record for name, record in check.run_steps("steps", 1, script).items()}
    assert errors == {"first": False, "crashes": True, "hangs": True, "last": False} and not check.passed


@pytest.mark.skipif(CUDADriver.is_active(), reason="there is a GPU")
def test_it_fails_where_there_is_no_gpu(python):
    assert "no plugin finds a GPU" in python(SCRIPT, status=1).stdout


def test_it_keeps_to_its_deadline(python):
    assert "FAILED to finish in time" in python(SCRIPT, "--seconds", "0", status=1).stdout
