"""Runs the LLVM IR of a GPU kernel on this process's memory, and reports what a GPU would not define.

Users need `count` and the errors. The rest is for plugins, which describe a `Chip` with `Models`.
"""

from terrazzo.simulator import floats
from terrazzo.simulator.addresses import (
    CONSTANT,
    GENERIC,
    GLOBAL,
    LOCAL,
    RANK_SHIFT,
    SHARED,
    convert_pointers,
    untagged,
)
from terrazzo.simulator.arithmetic import atomic_update
from terrazzo.simulator.block import Block, Until, Waiting
from terrazzo.simulator.counts import Counts, count
from terrazzo.simulator.faults import (
    DivergenceError,
    MisalignedAccessError,
    OutOfBoundsError,
    RaceError,
    SimulationError,
    UninitializedReadError,
    UnsupportedError,
)
from terrazzo.simulator.kernel import Kernel
from terrazzo.simulator.models import Call, Chip, Limits, Model, Models, RaceChecker
from terrazzo.simulator.shared import SharedMemory
from terrazzo.simulator.values import (
    Array,
    CustomValue,
    Type,
    choose,
    from_bytes,
    reinterpret,
    signed,
    to_bytes,
    unsigned,
)

__all__ = [
    "CONSTANT",
    "GENERIC",
    "GLOBAL",
    "LOCAL",
    "RANK_SHIFT",
    "SHARED",
    "Array",
    "Block",
    "Call",
    "Chip",
    "Counts",
    "CustomValue",
    "DivergenceError",
    "Kernel",
    "Limits",
    "MisalignedAccessError",
    "Model",
    "Models",
    "OutOfBoundsError",
    "RaceChecker",
    "RaceError",
    "SharedMemory",
    "SimulationError",
    "Type",
    "UninitializedReadError",
    "UnsupportedError",
    "Until",
    "Waiting",
    "atomic_update",
    "choose",
    "convert_pointers",
    "count",
    "floats",
    "from_bytes",
    "reinterpret",
    "signed",
    "to_bytes",
    "unsigned",
    "untagged",
]
