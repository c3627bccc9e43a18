"""What libraries ask Triton about a device, whatever its vendor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from terrazzo.compat._driver import Utils
from terrazzo.errors import TargetError
from terrazzo.plugin import Target
from terrazzo.runtime.driver import driver

_DotSize = Callable[[Any, Any], tuple[int, int, int]]


def get_device_key() -> int:
    return driver.active.get_current_device()


def max_shared_mem(device: int) -> int:
    return Utils(driver.active).get_device_properties(device)["max_shared_mem"]


def any_dot_size(target: Target) -> _DotSize:
    """The least M, N and K of a dot of two types. Every size compiles, for every target."""
    return lambda lhs_type, rhs_type: (1, 1, 1)


def min_dot_size(target: Target) -> _DotSize:
    """Tuners start their search here, so K is kept at the 256 bits that Triton demands on NVIDIA's GPUs."""
    return lambda lhs_type, rhs_type: (1, 1, 256 // lhs_type.scalar.primitive_bitwidth)


def get_dram_gbps(device: int | None = None) -> float:
    """The peak bandwidth of the device's memory, which moves data twice in a cycle."""
    facts = driver.active.get_device_properties(get_device_key() if device is None else device)
    if "mem_clock_rate" not in facts:
        backend = driver.active.get_current_target().backend
        raise TargetError(
            f"this {backend} device does not report its memory's speed; measure it with do_bench"
        )
    return 2 * facts["mem_clock_rate"] * facts["mem_bus_width"] / 8e6  # from kHz and bits


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """`do_bench`. No graph is captured, so the times include the cost of launching."""
    from terrazzo.testing import do_bench

    return do_bench(fn, 0, rep, grad_to_none, quantiles, return_mode)
