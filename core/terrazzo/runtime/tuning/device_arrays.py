"""Copying and zeroing an array on a device without its library's help, which DLPack does not offer."""

from __future__ import annotations

import contextlib
import math
import weakref

import terrazzo.language as tl
from terrazzo.errors import TargetError
from terrazzo.plugin.gpu import GPUDriver
from terrazzo.runtime.arguments.views import View
from terrazzo.runtime.driver import device_holding
from terrazzo.runtime.jit import jit
from terrazzo.runtime.tuning.config import AutotunerError

_BLOCK = 1024


@jit
def _assign(target, target_strides, source, source_strides, shape, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Copy `source`, or zeros if that is None."""
    rest = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask, target_offset, source_offset = rest < size, rest * 0, rest * 0
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        target_offset += rest % shape[axis] * target_strides[axis]
        source_offset += rest % shape[axis] * source_strides[axis]
        rest //= shape[axis]
    tl.store(target + target_offset, 0 if source is None else tl.load(source + source_offset, mask), mask)


class DeviceArray:
    """The elements of a view as integers, with the methods of torch's tensors that a tuner uses."""

    def __init__(self, view: View) -> None:
        assert view.location and view.shape is not None
        self._view, self._shape = view, (*view.shape, 1)
        self._strides = (*(stride // view.item_bytes for stride in view.strides), 1)
        self._holder = device_holding(*view.location)
        self.dtype, self.device = f"uint{8 * view.item_bytes}", "{}:{}".format(*view.location)

    def data_ptr(self) -> int:
        return self._view.address

    def clone(self) -> DeviceArray:
        driver, index, item = self._holder.driver, self._holder.index, self._view.item_bytes
        if not isinstance(driver, GPUDriver):
            raise AutotunerError(f"cannot copy an array on {self.device}; leave it out of `restore_value`")
        with contextlib.ExitStack() as held, driver.using(index):
            size, stream = max(math.prod(self._shape), 1) * item, driver.get_current_stream(index)
            try:
                address = held.enter_context(driver.temporary(size, index, stream))
            except TargetError as error:
                raise MemoryError(str(error)) from None
            dense = [item * math.prod(self._shape[axis:]) for axis in range(1, len(self._shape))]
            twin = DeviceArray(self._view._replace(address=address, strides=dense))
            weakref.finalize(twin, _release, driver, index, held.pop_all())
        twin.copy_(self)
        return twin

    def copy_(self, source: DeviceArray | None) -> None:
        size, strides = math.prod(self._shape), (source or self)._strides
        _assign[(-(-size // _BLOCK),)](self, self._strides, source, strides, self._shape, size, _BLOCK)

    def zero_(self) -> None:
        self.copy_(None)


def _release(driver: GPUDriver, index: int, held: contextlib.ExitStack) -> None:
    with driver.using(index):
        held.close()
