"""The processors that code can be generated for, and what the code generator must know of each."""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import TYPE_CHECKING, NamedTuple

from terrazzo.errors import TargetError
from terrazzo.host.systems import system

if TYPE_CHECKING:
    from terrazzo.codegen.llvm.machine import Machine

#: In bytes. Apple's lines are twice as long, which costs only some false sharing.
CACHE_LINE = 64
AMX = frozenset(["amx-tile", "amx-int8", "amx-bf16"])


class Chip(NamedTuple):
    name: str
    machine: str
    #: LLVM's features, which a host must have to run the code.
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    #: The narrowest element, in bits, that a masked vector load or store takes; 0 if there are none.
    masked_bits: int = 0
    has_fma: bool = True
    converts_f16: bool = True
    #: Its instructions that sum several narrow products into each lane, best first: see `products`.
    packed_products: tuple[str, ...] = ("pmaddwd",)
    #: LLVM's name for it, where that differs, and the features that this name does not imply.
    cpu: str = ""
    extensions: frozenset[str] = frozenset()
    #: The operating system that its code is always for, if it has its own.
    own_system: str = ""

    def extended(self, suffix: str, features: Set[str], *products: str) -> Chip:
        """The same chip with more instructions for products."""
        return self._replace(
            name=f"{self.cpu or self.name}-{suffix}",
            cpu=self.cpu or self.name,
            features=self.features | features,
            extensions=self.extensions | features,
            packed_products=(*products, *self.packed_products),
        )

    @property
    def has_amx(self) -> bool:
        return self.features >= AMX

    @property
    def has_ldexp(self) -> bool:
        return "avx512f" in self.features

    @property
    def permutation(self) -> str:
        """LLVM's name for the instruction, if any, that picks 32-bit lanes by the low bits of indices."""
        if self.vector_bytes == 64:
            return "x86.avx512.permvar.si.512" if "avx512f" in self.features else ""
        return "x86.avx2.permd" if "avx2" in self.features else ""

    @property
    def has_mask_registers(self) -> bool:
        """Without them a masked store is slow, and narrow elements have none."""
        return self.masked_bits == 8

    @property
    def divides_slowly(self) -> bool:
        """Whether its divider is much narrower than its vectors."""
        return self.vector_bytes > 32

    @property
    def system(self) -> str:
        """The one that code is for: this system, if it runs on such processors here, and else Linux."""
        return self.own_system or (system.name if self.machine == system.machine else "linux")

    @property
    def for_llvm(self) -> Machine:
        from terrazzo.codegen.llvm.systems import machine_for

        features = ",".join(f"+{feature}" for feature in sorted(self.extensions))
        machine = machine_for(self.system, self.machine, self.cpu or self.name, features)
        # x86 scales an index within any access, which is all that strength reduction would give a nest.
        return machine._replace(reduces_strength=self.machine != "x86_64")


_V2 = frozenset(["cx16", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"])
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_NEON = frozenset(["neon"])
_AVX512 = Chip("x86-64-v4", "x86_64", _V4, 64, 32, masked_bits=8)
_VNNI = _AVX512.extended("vnni", {"avx512vnni"}, "vpdpbusd")
_BF16 = _VNNI.extended("bf16", {"avx512bf16"}, "vdpbf16ps")
_M1 = Chip(
    "apple-m1", "aarch64", _NEON | {"lse", "dotprod"}, 16, 32, packed_products=("sdot",), own_system="macos"
)
_M2 = _M1._replace(name="apple-m2", features=_M1.features | {"bf16", "i8mm"})

#: Each machine's chips, from the least to the most capable.
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("x86-64-v2", "x86_64", _V2, 16, 16, has_fma=False, converts_f16=False),
        Chip("x86-64-v3", "x86_64", _V3, 32, 16, masked_bits=32),
        _AVX512,
        _VNNI,
        _BF16,
        _BF16.extended("amx", AMX),
        Chip("armv8-a", "aarch64", _NEON, 16, 32, packed_products=(), cpu="generic"),
        Chip("neoverse-v2", "aarch64", _NEON | {"sve2", "lse", "dotprod"}, 16, 32, packed_products=("sdot",)),
        _M1,
        _M2,
        _M2._replace(name="apple-m4", features=_M2.features | {"sme2"}),
    )
}


_host_features = functools.cache(system.cpu_features)


def runs_here(chip: Chip) -> bool:
    return (chip.machine, chip.system) == (system.machine, system.name) and chip.features <= _host_features()


@functools.cache
def host_chip() -> Chip:
    for chip in reversed(CHIPS.values()):
        if runs_here(chip):
            return chip
    raise TargetError(f"this {system.machine} processor is none of {', '.join(CHIPS)}")


def chip_named(name: int | str) -> Chip:
    """An empty name means the host's."""
    if name and name not in CHIPS:
        raise TargetError(f"unknown CPU architecture {name!r}; choose one of {', '.join(CHIPS)}")
    return CHIPS[str(name)] if name else host_chip()
