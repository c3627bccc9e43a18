"""Runs a case as a GPU's code, in the simulator."""

import random
from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from terrazzo import ir
from terrazzo.host import workers
from terrazzo.plugin.registry import registry
from terrazzo.runtime.simulated import SimulatedLauncher

#: Each vendor's simulator, and the chips that take turns in it.
SIMULATORS = {"nvidia": ["sm80", "sm90"], "amd": ["gfx942", "gfx1100"]}


def with_alignment(function, values):
    """Say which arguments are multiples of 16, as a launch would."""
    pairs = zip(function.parameters, values, strict=True)
    parameters = [replace(parameter, divisibility=1 if value % 16 else 16) for parameter, value in pairs]
    return ir.Function(function.name, parameters, function.body, function.attrs)


def simulated(vendor, case, function, fused=False):
    choose = random.Random(f"{vendor} {case.seed}").choice
    target = registry().parse_architecture(choose(SIMULATORS[vendor]))
    backend = registry().family_of(target).make_backend(target)
    launch = {"num_warps": choose([1, 2, 4, 4, 8]), "num_stages": choose([1, 2, 3, 4])}
    options = backend.parse_options({"enable_fp_fusion": fused, "debug": False, **launch})
    buffers, values, _ = case.memory()

    output = with_alignment(function, values)
    metadata = {"name": "kernel", "parameters": [arg.dtype.name for arg in function.body.args]}
    with mock.patch.object(workers, "_is_worker", True):  # a case has a process of its own already
        for stage in backend.stages(options):
            output = stage.run(output, metadata)
            if stage.name == "llir":
                break
    metadata |= {"target": target, "n_regs": 32}  # nothing was assembled to count them
    facts = namedtuple("Metadata", metadata)(**metadata)
    kernel = SimpleNamespace(name="kernel", metadata=facts, asm={"llir": output}, src=None)
    # Generated programs read what earlier ones wrote, so none may give way to the next.
    with mock.patch("terrazzo.simulator.kernel._MAX_RESIDENT", 1):
        SimulatedLauncher(kernel)((case.programs, 1, 1), 0, values)
    return buffers
