"""What a tracing compiler needs to know of a launch that it cannot run yet."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from terrazzo.dependencies import Record, recording
from terrazzo.errors import TerrazzoError
from terrazzo.ir import Function, ops
from terrazzo.runtime.arguments.descriptor import TensorDescriptor
from terrazzo.runtime.arguments.validity import Validity
from terrazzo.runtime.compile.footprint import AddressTracer, Footprint
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.mode import launch_mode

_REPORTS = (ops.print_, ops.assert_, ops.host_call)


class TensorToCome:
    """Stands for a tensor of which only the element type and the device are known."""

    def __init__(self, dtype: Any, device: Any) -> None:
        self.dtype, self.device = dtype, device

    @staticmethod
    def data_ptr() -> int:
        return 0


class UncheckedDescriptor(TensorDescriptor):
    """Describes a tensor that has no address yet. The launch makes a descriptor that is checked."""

    def __post_init__(self) -> None:
        pass


def descriptor_to_come(base: TensorToCome, block_shape: list[int]) -> TensorDescriptor:
    return UncheckedDescriptor(base, block_shape, [16] * (len(block_shape) - 1) + [1], block_shape)


#: For each class, a number that kernels are not specialised on.
ANY_NUMBER = {bool: True, int: 3, float: 1.5}


class Effects(NamedTuple):
    """What a launch may do, beside reading its arguments."""

    #: The parameters whose storages it may write.
    written: frozenset[str]
    #: Whether it may read, and write, memory that is no argument's: through a table of pointers, say.
    reads_untraced: bool = False
    writes_untraced: bool = False
    #: Whether it may store an argument's address, for another launch to follow.
    stores_addresses: bool = False
    #: Whether it may print or raise.
    reports: bool = False

    @property
    def is_untraced(self) -> bool:
        return self.reads_untraced or self.writes_untraced


def innermost(kernel: Any) -> JITFunction:
    """The function under a kernel's autotuners and heuristics."""
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


class Forecast:
    """The effects that any of some launches may have. Each launch is its arguments by name.

    If none compiles, it may write every argument, and the launch itself will report why.
    """

    def __init__(self, kernel: JITFunction, launches: Iterable[Mapping[str, Any]]) -> None:
        self._kernel = kernel
        self._launches = [{k: v for k, v in each.items() if k in kernel.arg_names} for each in launches]
        self.effects = self._analyse()
        #: Equal for forecasts of the same variants of the same kernel.
        self.key = (self.effects, *self._variants)

    def holds(self) -> bool:
        """Whether the effects are still the same. The kernel itself may have changed."""
        if self._mode is launch_mode() and self._reads and all(each.holds(()) for each in self._reads):
            return True
        if self._analyse() == self.effects:
            return True
        self._reads.clear()
        return False

    def _analyse(self) -> Effects:
        self._mode, self._records = launch_mode(), list[Record]()
        self._variants: list[Hashable] = [id(self._kernel)]
        found = [effects for arguments in self._launches if (effects := self._effects_of(arguments))]
        self._reads: list[Validity] = [Validity(record, {}) for record in self._records]
        self._records.clear()
        if not found:
            return Effects(frozenset(self._kernel.arg_names), reports=True)
        written, *flags = zip(*found, strict=True)
        return Effects(frozenset().union(*written), *map(any, flags))

    def _effects_of(self, arguments: dict[str, Any]) -> Effects | None:
        try:
            _, variant = self._kernel.specialize(**arguments)
            backend = make_backend(variant.target) if variant.target else None
            self._variants.append((variant.key, *map(id, variant.src.roots())))
            with recording(variant.src.roots()) as record:
                self._records.append(record)
                function = variant.src.build(variant.parsed, backend)
        except (TerrazzoError, TypeError, ValueError):
            return None
        return _effects(function, {name for name, value in arguments.items() if isinstance(value, int)})


def _effects(function: Function, integers: set[str]) -> Effects:
    """`integers` are the parameters that are given one. If it is a pointer's, that is no tensor's address."""
    footprint = Footprint.of(function)
    names = [parameter.name.partition(".")[0] for parameter in function.parameters]
    read, written = ({names[i] for i in positions} for positions in (footprint.read, footprint.written))
    return Effects(
        frozenset(written),
        reads_untraced=footprint.reads_untraced or bool(read & integers),
        writes_untraced=footprint.writes_untraced or bool(written & integers),
        stores_addresses=AddressTracer(function).stores_an_address(),
        reports=any(op.kind in _REPORTS for op in function.body.walk()),
    )
