"""Reading the assembly of a kernel for an AMD chip."""

import runpy
from pathlib import Path

_READER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu" / "machine_code.py"))


def main_loop(kernel):
    """The instructions of the innermost loop with the most matrix products, one on each line."""
    _, loop = _READER["kernel_and_main_loop"](kernel.asm["amdgcn"])
    return "\n".join(loop)
