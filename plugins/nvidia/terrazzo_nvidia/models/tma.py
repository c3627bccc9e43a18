"""TMA: tensor maps, and `cp.async.bulk` between global and shared memory.

A load lands at once, but is ordered only by its mbarrier. A store reads its source at once and holds it until
`wait_group`, and reaches global memory as late as it may: at a wait without `.read`, or at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from terrazzo.simulator import (
    GENERIC,
    GLOBAL,
    SHARED,
    Array,
    Block,
    MisalignedAccessError,
    RaceError,
    SimulationError,
    UnsupportedError,
    atomic_update,
    reinterpret,
)

from terrazzo_nvidia.models import mbarriers
from terrazzo_nvidia.models.async_proxy import CHUNK_BYTES, AsyncSharedMemory
from terrazzo_nvidia.models.clusters import ranks_in
from terrazzo_nvidia.models.instruction import DTYPES, RAW, Instruction, Meaning, define, is_float
from terrazzo_nvidia.models.matrix_descriptors import swizzled
from terrazzo_nvidia.models.tma_races import Access, TMARaces
from terrazzo_nvidia.tensor_maps import MAP_BYTES, MapParameter, Tensor

#: NVIDIA does not publish a tensor map's layout. These fields are named as in `tensormap.replace`.
_MAP = np.dtype(
    [
        ("global_address", "u8"),
        ("global_stride", "u8", 4),
        *((name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")),
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
        ("is_parameter", "u8"),
    ]
)
_ELEMENTS = {**dict(enumerate(("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32"))), 9: "f64", 10: "bf16"}
_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")


def encode(parameter: MapParameter, tensor: Tensor) -> bytes:
    """What `cuTensorMapEncodeTiled` does on a device."""
    map, rank = np.zeros((), _MAP), len(parameter.box)
    if not all(0 <= x < 2**40 for x in tensor.stride_bytes) or not all(0 < x < 2**32 for x in tensor.shape):
        raise SimulationError(
            f"a tensor map needs strides from 0 to 2**40 - 1 and no empty axis, not {tensor}"
        )
    map["global_address"], map["global_stride"][: rank - 1] = tensor.address, tensor.stride_bytes
    map["global_dim"][:rank], map["box_dim"][:rank], map["element_stride"] = tensor.shape, parameter.box, 1
    map["rank"], map["elemtype"], map["swizzle_mode"] = rank - 1, parameter.element_type, parameter.swizzle
    map["fill_mode"], map["is_parameter"] = tensor.pads_with_nan, True
    _decode(content := map.tobytes())  # the launch is refused, even if the kernel never uses the map
    return content


class _Map(NamedTuple):
    address: int
    element: str
    shape: list[int]
    stride_bytes: list[int]
    #: For each dimension, the steps from a box's corner to its elements.
    steps: list[Array]
    swizzle_bytes: int
    pads_with_nan: bool
    is_parameter: bool


@functools.lru_cache(maxsize=256)
def _decode(content: bytes) -> _Map:
    map = np.frombuffer(content, _MAP)[0]
    rank, element = int(map["rank"]) + 1, _ELEMENTS.get(int(map["elemtype"]))
    if element is None or map["interleave_layout"] or map["swizzle_mode"] > 3:
        raise UnsupportedError("the simulator has no model of this tensor map's type, interleave or swizzle")
    shape, box, gaps = (map[name][:rank].tolist() for name in ("global_dim", "box_dim", "element_stride"))
    size, strides = DTYPES[element].itemsize, map["global_stride"][: rank - 1].tolist()
    address, swizzle = int(map["global_address"]), CHUNK_BYTES << int(map["swizzle_mode"])
    needs = {
        "at most 5 dimensions, none of them empty": rank <= 5 and all(shape),
        "a base and strides that are multiples of 16 bytes": not any(x % 16 for x in (address, *strides)),
        "strides from 0 to 2**40 - 1": all(x < 2**40 for x in strides),
        "a box of 1 to 256 elements a side": all(1 <= x <= 256 for x in box),
        "element strides from 1 to 8": all(1 <= x <= 8 for x in gaps),
        "rows of a multiple of 16 bytes in its box": box[0] * size % CHUNK_BYTES == 0,
        "rows as wide as its swizzle": swizzle in (CHUNK_BYTES, box[0] * size),
        "floats to pad with NaN": is_float(element) or not map["fill_mode"],
    }
    for need in (need for need, is_met in needs.items() if not is_met):
        raise SimulationError(f"a tensor map needs {need} (shape {shape}, strides {strides}, box {box})")
    steps = [np.arange(0, side, gap) for side, gap in zip(box, [1, *gaps[1:]], strict=True)]
    flags = bool(map["fill_mode"]), bool(map["is_parameter"])
    return _Map(address, element, shape, [size, *strides], steps, swizzle, *flags)


class _Region(NamedTuple):
    """The elements of a copy, in the order of its chunks of shared memory."""

    element: str
    chunks: Array
    inside: Array
    #: For the elements that are inside the tensor.
    pointers: Array
    padding: float = 0
    #: The address of its tensor map.
    map: int | None = None


def _box(
    block: Block, thread: int, operand: tuple[Array, list[Array]], start: int, stores: bool, by_rows: bool
) -> _Region:
    """`by_rows` is `tile::gather4` or `tile::scatter4`, whose corner is a column and four rows."""
    pointer, corner = int(operand[0][thread]), [int(x[thread]) for x in operand[1]]
    if pointer % 64 or start % 128:
        raise MisalignedAccessError("a tensor map must be aligned to 64 bytes, and its box to 128")
    map = _decode(block.peek(thread, pointer, MAP_BYTES))
    if not (map.is_parameter or block.state.get((_MAP, _address(pointer)))):
        raise RaceError(
            "a tensor map that a kernel wrote is used with no fence.proxy.tensormap to acquire it"
        )
    if by_rows and (len(corner) != 5 or [len(x) for x in map.steps[1:]] != [1]):
        raise SimulationError("a gather or a scatter needs four rows, and a matrix whose box has one row")
    if len(corner) != len(map.shape) and not by_rows:
        raise SimulationError(f"a tensor map of {len(map.shape)} dimensions is given the corner {corner}")
    size = map.stride_bytes[0]
    if corner[0] * size % CHUNK_BYTES:
        raise MisalignedAccessError(f"a box starts at byte {corner[0] * size} of a row, not a multiple of 16")
    if stores and min(corner) < 0:
        raise SimulationError(f"a box that is stored cannot have the negative corner {corner}")
    offsets, inside = np.zeros(1, np.int64), np.ones(1, bool)
    firsts = [corner[0], np.array(corner[1:])] if by_rows else corner
    for first, steps, side, stride in zip(firsts, map.steps, map.shape, map.stride_bytes, strict=True):
        at = (first + steps)[:, None]
        offsets, inside = (at * stride + offsets).ravel(), ((at >= 0) & (at < side) & inside).ravel()
    chunks = swizzled(np.arange(start, start + len(offsets) * size, CHUNK_BYTES), map.swizzle_bytes)
    pointers = _pointers(block, map.address, offsets[inside], size)
    return _Region(
        map.element, chunks, inside, pointers, np.nan if map.pads_with_nan else 0, _address(pointer)
    )


def _run(block: Block, pointer: int, start: int, length: int, element: str) -> _Region:
    if (pointer | start | length) % CHUNK_BYTES:
        raise MisalignedAccessError("the addresses and the size of a bulk copy must be multiples of 16")
    offsets = np.arange(0, length, size := DTYPES[element].itemsize)
    pointers = _pointers(block, pointer, offsets, size)
    return _Region(
        element, np.arange(start, start + length, CHUNK_BYTES), np.ones(len(offsets), bool), pointers
    )


def _pointers(block: Block, base: int, offsets: Array, width: int) -> Array:
    """Pointers for `global_memory`, counted as one request and held to the argument that `base` is in."""
    pointers = offsets.astype(np.uint64) + np.uint64(block.global_memory.retagged(base))
    if len(pointers):
        block.count_global(np.zeros_like(offsets), pointers, width)
    return pointers


def _address(pointer: int) -> int:
    return pointer & (1 << 48) - 1


def _load(block: Block, thread: int, region: _Region, mbarrier: int, ranks: list[int] | None) -> None:
    """A multicast writes the same bytes, and counts them at the same mbarrier, in each block of `ranks`."""
    elements = np.full(len(region.inside), region.padding, DTYPES[region.element])
    if len(region.pointers):
        threads = np.full(len(region.pointers), thread)
        data = block.global_memory.read(threads, region.pointers, elements.itemsize)
        block.own(TMARaces).record_copy(Access("", block.site, threads, region.pointers, elements.itemsize))
        elements[region.inside] = data.view(elements.dtype)[:, 0]
    addresses = np.append(region.chunks, mbarrier)
    for each in (
        [addresses] if ranks is None else (block.cluster.in_block(addresses, np.array(x)) for x in ranks)
    ):
        _deliver(block, thread, region._replace(chunks=each[:-1]), elements, each[-1:])


def _deliver(block: Block, thread: int, region: _Region, elements: Array, mbarrier: Array) -> None:
    """The block that gets the data must wait for it, which also keeps it from exiting too soon."""
    shared, threads = block.own(AsyncSharedMemory), np.full(len(region.chunks), thread)
    chunks = block.cluster.locate(threads, region.chunks, CHUNK_BYTES, visits=False)
    offset = int(block.cluster.locate(threads[:1], mbarrier, 8, visits=False)[0])
    barrier = mbarriers.find(block, threads[:1], offset)
    shared.start_write(thread, chunks, elements.view(np.uint8).reshape(-1, CHUNK_BYTES), offset)
    if region.map is not None:
        block.state.setdefault((_load, region.map), {})[offset] = shared.tick()
    barrier.update(block, bytes=-elements.nbytes)


@dataclass
class _Store:
    thread: int
    group: int
    #: The chunks that it is still reading.
    chunks: Array
    map: int | None
    write: Callable[[], None]


class _Stores:
    """A program's bulk stores that have not reached global memory."""

    def __init__(self, block: Block) -> None:
        self.committed = np.zeros(block.threads, np.int64)
        self._block = block
        self._stores: list[_Store] = []
        block.at_end.append(self._write_all)

    def start(self, thread: int, region: _Region, reduction: str, by_rows: bool) -> None:
        memory, races, dtype = self._block.global_memory, self._block.own(TMARaces), DTYPES[region.element]
        inside = region.inside.reshape(len(region.chunks), -1)
        if not (needed := inside.any(axis=1)).any():
            return
        data = self._block.own(AsyncSharedMemory).start_read(np.array([thread]), region.chunks[needed])
        elements, threads = data.view(dtype)[inside[needed]], np.full(len(region.pointers), thread)
        memory.read(threads, region.pointers, dtype.itemsize)  # a fault is reported at this line

        access = Access(reduction or "write", self._block.site, threads, region.pointers, dtype.itemsize)
        races.record_copy(access, is_scatter=by_rows)

        def write() -> None:
            left = np.arange(len(elements))
            while len(left):  # with a stride of zero, several elements have one address
                firsts = np.unique(region.pointers[left], return_index=True)[1]
                turn, left = left[firsts], np.delete(left, firsts)
                pointers, new = region.pointers[turn], elements[turn]
                if reduction:
                    old = memory.read(threads[turn], pointers, dtype.itemsize).view(dtype)[:, 0]
                    new = _reduce(reduction, region.element, old, new)
                memory.write(threads[turn], pointers, reinterpret(new, np.uint8))
            races.complete(access)

        self._stores.append(_Store(thread, self.committed[thread], region.chunks[needed], region.map, write))

    def is_reading_through(self, map: int) -> bool:
        return any(store.map == map and len(store.chunks) for store in self._stores)

    def wait(self, pending: int, only_reads: bool) -> None:
        block, stores, self._stores = self._block, self._stores, []
        for store in stores:
            is_due = block.active[store.thread] and store.group < self.committed[store.thread] - pending
            if is_due:
                block.own(AsyncSharedMemory).end_read(
                    np.array([store.thread // block.warp_size]), store.chunks
                )
                store.chunks = store.chunks[:0]
            if is_due and not only_reads:
                store.write()
            else:
                self._stores.append(store)

    def _write_all(self) -> None:
        for store in self._stores:
            store.write()


def _reduce(name: str, element: str, old: Array, new: Array) -> Array:
    if name in ("min", "max") and not is_float(element):
        return (np.minimum if name == "min" else np.maximum)(old, new)
    renamed = {"inc": "uinc_wrap", "dec": "udec_wrap"}.get(name, name)
    return atomic_update("f" * is_float(element) + renamed)(old, new).astype(old.dtype)


@define("cp.async.bulk.commit_group")
def _commit(instruction: Instruction) -> Meaning:
    def commit(block: Block) -> None:
        block.own(_Stores).committed += block.active

    return Meaning(commit, (), has_result=False)


@define("cp.async.bulk.wait_group")
def _wait(instruction: Instruction) -> Meaning:
    only_reads = instruction.has("read")
    return Meaning(
        lambda block, n: block.own(_Stores).wait(int(n[0]), only_reads), ("u32",), has_result=False
    )


@define("cp.async.bulk cp.reduce.async.bulk")
def _copy(instruction: Instruction) -> Meaning:
    is_tensor, spaces = instruction.has("tensor"), (instruction.space(), instruction.space())
    reduction, element = instruction.pick(_REDUCTIONS), (instruction.types or ["u8"])[0]
    stores = {(SHARED, GLOBAL): False, (GLOBAL, SHARED): True}[spaces]
    if not instruction.has("bulk_group" if stores else "mbarrier::complete_tx::bytes"):
        raise ValueError("the copy has no way to complete")
    by_rows = instruction.has("tile::scatter4" if stores else "tile::gather4")
    instruction.ignore("tile", "L2::cache_hint", "noftz", *(f"{rank}d" for rank in range(1, 6)))
    multicasts = not stores and instruction.has("multicast::cluster")

    def copy(block: Block, destination: Any, source: Any, *rest: Array) -> None:
        far, starts = (destination, source) if stores else (source, destination)
        for thread in np.flatnonzero(block.active).tolist():
            start = int(starts[thread])
            if is_tensor:
                region = _box(block, thread, far, start, stores, by_rows)
            else:
                region = _run(block, int(far[thread]), start, int(rest[0][thread]), element)
            if stores:
                block.own(_Stores).start(thread, region, reduction, by_rows)
            else:
                mbarrier, *more = (int(operand[thread]) for operand in rest[not is_tensor :])
                _load(block, thread, region, mbarrier, ranks_in(block, more[0]) if multicasts else None)

    return Meaning(copy, (RAW,) * 6, has_result=False)


@define("tensormap.replace")
def _replace(instruction: Instruction) -> Meaning:
    space, name = instruction.space(), instruction.pick(_MAP.fields or ())
    instruction.ignore("tile", "b1024")
    field, offset = (_MAP.fields or {})[name][:2]

    def replace(block: Block, pointers: Array, *operands: Array) -> None:
        index = int(operands[0][0]) if field.shape else 0
        if index >= max(field.shape, default=1):
            raise SimulationError(f"a tensor map has no {name} number {index}")
        block.store(space, pointers + offset + index * field.base.itemsize, operands[-1].astype(field.base))

    return Meaning(replace, (RAW, instruction.type, instruction.type), has_result=False)


@define("tensormap.cp_fenceproxy")
def _publish(instruction: Instruction) -> Meaning:
    instruction.ignore("")

    def publish(block: Block, pointers: Array, sources: Array, size: Array) -> None:
        block.require_whole_warps("tensormap.cp_fenceproxy")
        first = block.lane == 0
        content = block.load(SHARED, sources, MAP_BYTES, first).view(_MAP)
        content["is_parameter"] = False
        block.store(GENERIC, pointers, content.view(np.uint8), first)
        for thread in np.flatnonzero(block.active & first).tolist():
            address = _address(int(pointers[thread]))
            block.state[_MAP, address] = False
            loads = block.state.pop((_load, address), {}).items()
            if not all(block.own(AsyncSharedMemory).has_landed(thread, *load) for load in loads):
                raise RaceError("a tensor map is overwritten before the wait for a load through it")
            if block.own(_Stores).is_reading_through(address):
                raise RaceError("a tensor map is overwritten before the wait for a store through it")

    return Meaning(publish, (RAW,) * 3, has_result=False)


@define("fence.proxy.tensormap::generic.acquire")
def _acquire(instruction: Instruction) -> Meaning:
    instruction.ignore("")

    def acquire(block: Block, pointers: Array, size: Array) -> None:
        for pointer in set(pointers[block.active].tolist()):
            block.state[_MAP, _address(pointer)] = True

    return Meaning(acquire, (RAW, RAW), has_result=False)


@define("fence.proxy.async")
def _fence(instruction: Instruction) -> Meaning:
    space = instruction.space()

    def fence(block: Block) -> None:
        warps = np.unique(block.warp[block.active]).astype(np.intp)
        for each in (SHARED, GLOBAL) if space == GENERIC else (space,):
            block.own(AsyncSharedMemory).fence(warps, is_global=each == GLOBAL)

    return Meaning(fence, (), has_result=False)
