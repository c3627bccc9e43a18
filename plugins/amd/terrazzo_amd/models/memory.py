"""Buffer accesses, copies from global memory to LDS, and reads of LDS that transpose."""

from __future__ import annotations

from typing import Any

import numpy as np
from terrazzo.simulator import GLOBAL, SHARED, Array, Block, Call, Model, Models, from_bytes, to_bytes

from terrazzo_amd.chips import Chip
from terrazzo_amd.models.lanes import first_active_lane

#: A buffer's base and its size in bytes.
_Resource = tuple[Array, Array]


def _locate(resource: _Resource, offset: Array, scalar_offset: Array, width: int) -> tuple[Array, Array]:
    """The addresses, and which are in range. The scalar offset is not checked."""
    base, size = resource
    start = offset.astype(np.uint64)
    return base + start + scalar_offset, start + np.uint64(width) <= size


def _whole_waves(block: Block) -> Array:
    """The counters of outstanding copies belong to waves."""
    return block.by_warp(block.active).any(axis=1)[block.warp]


def _copy_in_lane_order(block: Block, base: Array, data: Array, is_marked: str | None) -> None:
    """The wave has one address in LDS, and each lane's bytes go in its own slot from there on.

    A wait counts the `asyncmark`s between marked copies, and otherwise each copy.
    """
    block.copy_async(first_active_lane(block, base) + block.lane * max(data.shape[1], 4), data)
    if not is_marked:
        block.shared.commit_copies(_whole_waves(block))


def register(models: Models, chip: Chip) -> None:
    @models.model(r"llvm\.amdgcn\.make\.buffer\.rsrc\..*")
    def make_resource(block: Block, base: Array, stride: Array, size: Array, flags: Array) -> _Resource:
        return base, size.astype(np.uint64)

    @models.factory(r"llvm\.amdgcn\.raw\.ptr\.buffer\.load\.v?\d*b?[fi]\d+")
    def buffer_load(call: Call) -> Model:
        width = call.result.stored_bytes

        def model(block: Block, resource: _Resource, offset: Array, scalar: Array, cache: Array) -> Any:
            pointers, inside = _locate(resource, offset, scalar, width)
            return from_bytes(block.load(GLOBAL, pointers, width, inside, min(width, 4)), call.result)

        return model

    @models.factory(r"llvm\.amdgcn\.raw\.ptr\.buffer\.store\..*")
    def buffer_store(call: Call) -> Model:
        type = call.parameters[0]

        def model(
            block: Block, value: Array, resource: _Resource, offset: Array, scalar: Array, _: Array
        ) -> None:
            pointers, inside = _locate(resource, offset, scalar, type.stored_bytes)
            block.store(GLOBAL, pointers, to_bytes(value, type), inside, min(type.stored_bytes, 4))

        return model

    @models.factory(r"llvm\.amdgcn\.raw\.ptr\.buffer\.load(\.async)?\.lds")
    def buffer_to_lds(call: Call, is_marked: str | None) -> Model | None:
        width = call.constants[2]

        def model(
            block: Block, resource: _Resource, base: Array, _: Array, offset: Array, *rest: Array
        ) -> None:
            pointers, inside = _locate(resource, offset, rest[0], width)
            data = block.load(GLOBAL, pointers, width, inside, min(width, 4))
            _copy_in_lane_order(block, base, data, is_marked)

        return model if call.constants[5] == 0 else None

    @models.factory(r"llvm\.amdgcn\.(?:global\.load(\.async)?\.lds|load\.to\.lds\.p1)")
    def global_to_lds(call: Call, is_marked: str | None) -> Model | None:
        width = call.constants[2]

        def model(block: Block, pointers: Array, base: Array, *immediates: Array) -> None:
            data = block.load(GLOBAL, pointers, width, align=min(width, 4))
            _copy_in_lane_order(block, base, data, is_marked)

        return model if call.constants[3] == 0 else None

    @models.factory(r"llvm\.amdgcn\.global\.load\.async\.to\.lds\.b(\d+)")
    def scatter_to_lds(call: Call, bits: str) -> Model:
        def model(block: Block, pointers: Array, targets: Array, offset: Array, cache: Array) -> None:
            inside = targets + offset < chip.shared_bytes  # the hardware drops what is beyond all LDS
            block.copy_async(
                targets + offset, block.load(GLOBAL, pointers + offset, int(bits) // 8, inside), inside
            )
            block.shared.commit_copies(_whole_waves(block))

        return model

    @models.model(r"llvm\.amdgcn\.asyncmark")
    def mark(block: Block) -> None:
        block.shared.commit_copies(_whole_waves(block))

    @models.factory(r"llvm\.amdgcn\.(?:wait\.asyncmark|s\.wait\.asynccnt)")
    def wait(call: Call) -> Model:
        def model(block: Block, _: Array) -> None:
            block.shared.wait_for_copies(_whole_waves(block), call.constants[0])
            block.sync_warps()

        return model

    @models.factory(r"llvm\.amdgcn\.s\.waitcnt")
    def wait_for_counters(call: Call) -> Model:
        """`vmcnt` is read as on the chips that copy to LDS. It counts other loads too, so no fewer land."""
        # Its low four bits are bits 0-3 of the operand, and its high two are bits 14-15.
        pending = call.constants[0] & 15 | call.constants[0] >> 10 & 48

        def model(block: Block, _: Array) -> None:
            if block.shared.wait_for_copies(_whole_waves(block), pending):
                block.sync_warps()

        return model

    @models.factory(r"llvm\.amdgcn\.ds\.(read\.tr(?:8|16)\.b64|load\.tr16\.b128)\..*")
    def read_transposed(call: Call, form: str) -> Model:
        """A group of lanes reads a matrix row by row, and each lane gets one column."""
        width, columns = call.result.stored_bytes, 16 if form.startswith("read") else 8
        element = 1 if "tr8" in form else 2

        def model(block: Block, addresses: Array) -> Any:
            block.require_whole_warps("a read that transposes")
            matrices = block.load(SHARED, addresses, width, align=8).reshape(
                -1, width // element, columns, element
            )
            return from_bytes(matrices.transpose(0, 2, 1, 3).reshape(-1, width), call.result)

        return model
