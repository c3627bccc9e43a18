"""All of the language's tests, which must run every op. `tox -e gpus` compiles them for the other chips."""

import json
from pathlib import Path

import pytest

HERE = Path(__file__).parent

#: No kernel has these as it leaves the front end: passes make them, or they are the interpreter's.
NOT_FROM_KERNELS = ["guarded", "host_call", "patch"]


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_the_language_passes_in_the_simulator(python, tmp_path, arch):
    tests = HERE.parent / "language", HERE / "test_foreign.py"
    options = "--arch", arch, "--missed-ops", "missed.json"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, *options)
    assert json.loads((tmp_path / "missed.json").read_text()) == {arch: NOT_FROM_KERNELS}
