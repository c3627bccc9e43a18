"""`wgmma`: products that a warpgroup makes in the background, from shared memory into registers."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
from terrazzo.simulator import Array, Block, DivergenceError, RaceError, floats

from terrazzo_nvidia.models.async_proxy import AsyncSharedMemory
from terrazzo_nvidia.models.in_flight import InFlight
from terrazzo_nvidia.models.instruction import DTYPES, RAW, Instruction, Meaning, define
from terrazzo_nvidia.models.matrices import fragment_elements, fragment_matrix
from terrazzo_nvidia.models.matrix_descriptors import DEPTH_BYTES, chunks_of, element_bytes, factor_in


class _Queue:
    """A program's wgmmas in flight. Each warp numbers its commit groups from 1."""

    def __init__(self, block: Block) -> None:
        self._block, warps = block, block.threads // 32
        self.committed, self.finished = np.zeros((2, warps), np.int64)
        self.is_fenced = np.zeros(warps, bool)
        #: A digest of what each warp has asked for, which must be the same throughout a warpgroup.
        self.history = [0] * warps
        #: The warps, the group of each and the chunks, of every product that some warp has not waited for.
        self.reads: list[tuple[Array, Array, Array]] = []
        #: For each instruction, the group in which each warp last ran it, and the registers of its `a` then.
        self._last_runs: dict[Hashable, tuple[Array, Array]] = {}
        block.at_end.append(self._check_agreement)

    def is_due(self, tickets: Array) -> bool:
        block = self._block
        return not (block.active & (tickets > self.finished[block.warp])).any()

    def take_registers(self, instruction: Hashable, warps: Array, a: Array, is_new_sum: bool) -> None:
        """An instruction names the same registers each time, so its last run must have let go of them."""
        groups, held = self._last_runs.setdefault(instruction, (np.zeros_like(self.committed), a.copy()))
        running = warps[groups[warps] > self.finished[warps]]
        if len(running) and (is_new_sum or (held[running] != a[running]).any()):
            what = "accumulator" if is_new_sum else "left operand"
            raise RaceError(f"the registers of a wgmma's {what} are overwritten before the wait for it")
        groups[warps], held[warps] = self.committed[warps] + 1, a[warps]

    def wait(self, warps: Array, pending: int) -> None:
        self.finished[warps] = np.maximum(self.finished[warps], self.committed[warps] - pending)
        self.is_fenced[warps] = False
        reads, self.reads = self.reads, []
        for readers, groups, offsets in reads:
            if (over := groups <= self.finished[readers]).any():
                self._block.own(AsyncSharedMemory).end_read(readers[over], offsets)
            if not over.all():
                self.reads.append((readers[~over], groups[~over], offsets))

    def _check_agreement(self) -> None:
        for first in range(0, len(self.history), 4):
            if (group := self.history[first : first + 4]) != [group[0]] * 4 and any(group):
                raise DivergenceError(
                    f"warps {first} to {first + 3} do not all run the same wgmma with the same descriptors"
                )


@define("wgmma.fence wgmma.commit_group wgmma.wait_group")
def _order(instruction: Instruction) -> Meaning:
    instruction.ignore("sync", "aligned")
    name = instruction.opcode

    def order(block: Block, pending: Array = None) -> None:
        queue, warps = block.own(_Queue), block.require_whole_warps(name)
        if name == "wgmma.fence":
            queue.is_fenced[warps] = True
        elif name == "wgmma.commit_group":
            queue.committed[warps] += 1
        else:
            queue.wait(warps, int(pending[0]))

    return Meaning(order, ("u32",), has_result=False)


def _uniform(block: Block, descriptors: Array, warps: Array) -> int:
    given = block.by_warp(descriptors)[warps]
    if (given != given[0, 0]).any():
        raise DivergenceError(f"the threads of warpgroup {warps[0] // 4} give wgmma different descriptors")
    return int(given[0, 0])


@define("wgmma.mma_async")
def _multiply(instruction: Instruction) -> Meaning:
    shape = next((word for word in instruction.unread if re.fullmatch(r"m64n\d+k\d+", word)), "")
    _, n, k = map(int, re.findall(r"\d+", shape))
    d_type, a_type, b_type = instruction.types
    saturates, in_registers = instruction.has("satfinite"), instruction.shapes[1] is not None
    instruction.ignore("sync", "aligned", shape)
    accumulator, unit = DTYPES[d_type], element_bytes(a_type)
    if k * unit != DEPTH_BYTES or 8 * (instruction.shapes[0] or 0) != n * accumulator.itemsize:
        raise ValueError(shape)

    def products(block: Block, a: Any, b: Array, flags: list[int], warps: Array) -> Array:
        """`(warps, 16, n)`, for those warps of one warpgroup."""
        queue = block.own(_Queue)
        a_transposed, b_transposed = (False, False, *map(bool, flags[2:]))[-2:]
        descriptors = [_uniform(block, x, warps) for x in ([b] if in_registers else [b, a])]
        offsets = np.concatenate(
            [*map(chunks_of, descriptors, (n, 64), (b_transposed, a_transposed), [unit] * 2)]
        )
        data = block.own(AsyncSharedMemory).start_read(warps * 32, offsets)
        queue.reads.append((warps, queue.committed[warps] + 1, offsets))
        for warp in warps.tolist():
            queue.history[warp] = hash((queue.history[warp], block.site, *descriptors))
        if in_registers:
            lhs = a[warps]
        else:
            lhs = factor_in(data[2 * n :], a_type, 64, a_transposed).reshape(4, 16, k)[warps % 4]
        return lhs @ factor_in(data[: 2 * n], b_type, n, b_transposed).T * np.prod(flags[:2])

    def multiply(block: Block, d: list[Any], a: Any, b: Array, adds: Array, *immediates: Array) -> list[Any]:
        queue, warps = block.own(_Queue), block.require_whole_warps("wgmma")
        if (in_registers or type(d[0]) is not InFlight) and not queue.is_fenced[warps].all():
            raise RaceError("wgmma takes registers that no wgmma.fence has ordered")
        a_words = [*map(_word, a)] if in_registers else []
        is_new_sum = type(d[0]) is not InFlight and (adds & block.active).any()
        held = np.array(a_words).T.reshape(block.threads // 32, 32 * len(a_words))
        queue.take_registers((block.site, multiply), warps, held, is_new_sum)
        if in_registers:
            a = fragment_matrix(fragment_elements(a_words, a_type), 16, k // 8)
        total, flags = np.zeros((block.threads // 32, 16, n)), [int(x[0]) for x in immediates]
        for group in set((warps // 4).tolist()):
            members = warps[warps // 4 == group]
            total[members] = products(block, a, b, flags, members)
        # Each 8 columns are a fragment of `mma`, and a row here is one element of every thread.
        total = total.reshape(-1, 2, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(n // 2, -1)
        if (adds & block.active).any():
            words = np.array([_word(x.value if type(x) is InFlight else x) for x in d])
            old = words.view(accumulator).reshape(len(d), block.threads, -1).swapaxes(1, 2)
            total += np.where(adds, old.reshape(total.shape), 0)
        if d_type == "s32":
            total = (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int64)
        result = total.astype(np.int32) if d_type == "s32" else floats.round_to(total, accumulator)
        result = np.ascontiguousarray(result.reshape(len(d), -1, block.threads).swapaxes(1, 2))
        tickets, is_due = (queue.committed + 1)[block.warp], queue.is_due
        return [InFlight(word, tickets, is_due) for word in result.view(np.uint32)[:, :, 0]]

    sources = RAW if in_registers else "b64", "b64", "pred", *["s32"] * 4
    return Meaning(multiply, sources, updates_result=True)


def _word(register: Array) -> Array:
    return (
        register.view(np.uint32).reshape(-1) if register.ndim == 1 else register.copy().view(np.uint32)[:, 0]
    )
