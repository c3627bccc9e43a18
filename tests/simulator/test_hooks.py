"""The hooks for a chip's background units, on a chip that exists only here."""

import numpy as np
import pytest
from terrazzo import simulator

KERNEL = """
@shared = external addrspace(3) global [0 x i8], align 16
define ptx_kernel void @kernel(ptr addrspace(1) %data) {
entry:
  store i32 7, ptr addrspace(1) %data
  call void @barrier()
  %x = load i32, ptr addrspace(1) %data
  store i32 %x, ptr addrspace(3) @shared
  ret void
}
"""
MODELS = simulator.Models()


@MODELS.model("barrier")
def barrier(block):
    yield from block.barrier()


def run(**hooks):
    data = np.zeros(1, np.int32)
    simulator.Kernel(KERNEL, simulator.Chip(32, MODELS, **hooks), 1, shared=4)((1,), 0, [data.ctypes.data])


def test_a_race_checker_is_told_of_global_accesses_and_barriers():
    events = []

    class Listener:
        def __init__(self, block):
            pass

        def record(self, kind, threads, pointers, width, data):
            events.append((kind, len(threads), width))

        def pass_barrier(self):
            events.append("barrier")

    run(race_checkers=[Listener])
    assert events == [("write", 32, 4), "barrier", ("read", 32, 4)]


def test_a_chips_shared_memory_checks_the_accesses_of_threads():
    class Busy(simulator.SharedMemory):
        def check_background(self, threads, offsets, width, verb):
            raise simulator.RaceError(f"thread {threads[0]} {verb} {width} busy bytes")

    with pytest.raises(simulator.RaceError, match="thread 0 writes 4 busy bytes"):
        run(shared_memory=Busy)
