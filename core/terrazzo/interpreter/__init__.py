"""Runs IR with NumPy on this process's memory: the reference meaning of a kernel, and its debugger."""

from terrazzo.interpreter.machine import Observer, run
from terrazzo.interpreter.memory import Extent, OutOfBoundsError

__all__ = ["Extent", "Observer", "OutOfBoundsError", "run"]
