"""scripts/check_gpu.py, as far as it goes without a GPU."""

import importlib.util
from pathlib import Path

import pytest
from terrazzo_nvidia.driver import CUDADriver

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.py"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="the command needs torch")


def test_a_simulated_run_writes_a_report_that_says_so(python, tmp_path):
    python(SCRIPT, "--simulate", "sm90", "--tests", "test_extras or test_gather", "--kernels", "vector add")
    report = (tmp_path / "gpu-report" / "report.md").read_text()
    assert "## tests: passed" in report and "| vector add fp32 4096 |" in report
    assert "Passed in the SIMULATOR" in report


@pytest.mark.skipif(CUDADriver.is_active(), reason="there is a GPU")
def test_it_fails_where_there_is_no_gpu(python):
    assert "no plugin finds a GPU" in python(SCRIPT, status=1).stdout


def test_it_keeps_to_its_deadline(python):
    assert "FAILED to finish in time" in python(SCRIPT, "--seconds", "0", status=1).stdout
