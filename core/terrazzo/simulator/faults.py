"""What the simulator reports. Whoever finds a fault raises it bare, and the engine adds program and line."""

from __future__ import annotations

from terrazzo.errors import LocatedError


class SimulationError(LocatedError, RuntimeError):
    """The kernel did something whose result a GPU does not define, or that the simulator cannot run."""


class RaceError(SimulationError):
    """Two threads accessed the same memory, one of them writing, and nothing orders them."""


class UninitializedReadError(SimulationError):
    """A thread read shared memory that no thread of its program has written."""


class DivergenceError(SimulationError):
    """Only some of the threads that must reach a barrier, or an instruction for whole warps, did."""


class MisalignedAccessError(SimulationError):
    """An address is not a multiple of what its instruction needs."""


class OutOfBoundsError(SimulationError, IndexError):
    """An access is outside the argument that its pointer came from, or outside the program's memory."""


class UnsupportedError(SimulationError, NotImplementedError):
    """The simulator has no model of an instruction."""
