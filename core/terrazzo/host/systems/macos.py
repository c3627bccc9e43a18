"""macOS. Beside each number and layout is the header of Apple's that defines it."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from terrazzo.host.systems.interface import Region
from terrazzo.host.systems.posix import Posix

# <mach/vm_region.h> and <mach/vm_prot.h>. The information is nine ints, of which the protection is the first.
_VM_REGION_BASIC_INFO_64, _VM_REGION_BASIC_INFO_COUNT_64 = 9, 9
_VM_PROT_READ, _VM_PROT_WRITE = 1, 2

#: LLVM's name for each `hw.optional.arm.FEAT_*` that tells Apple's chips apart.
_ARM_FEATURES = {"lse": "LSE", "dotprod": "DotProd", "bf16": "BF16", "i8mm": "I8MM", "sme2": "SME2"}


class _SignalAction(ctypes.Structure):
    """<sys/signal.h>, as are the flags."""

    _fields_ = (("handler", c_void_p), ("mask", c_uint32), ("flags", c_int))


class MacOS(Posix):
    name = "macos"
    library_path_variable = "DYLD_LIBRARY_PATH"
    _signal_action, _fault_flags = _SignalAction, 0x40 | 0x1 | 0x10

    def __init__(self) -> None:
        super().__init__()
        self._default_environment = c_void_p(self.function_address("_FE_DFL_ENV"))  # <fenv.h>

    def cores(self) -> int:
        """Efficiency cores count too: a thread that is done with its part helps the slower ones."""
        return os.cpu_count() or 1

    def cpu_features(self) -> frozenset[str]:
        """LLVM does not ask macOS about Arm's."""
        if self.machine != "aarch64":
            return super().cpu_features()
        present = (ours for ours, its in _ARM_FEATURES.items() if self._sysctl(f"hw.optional.arm.FEAT_{its}"))
        return frozenset(["neon", *present])

    def _sysctl(self, name: str) -> int:
        """0 for a name that this release does not know."""
        value, size = c_int(), c_size_t(ctypes.sizeof(c_int))
        failed = self.c_library.sysctlbyname(name.encode(), byref(value), byref(size), None, c_size_t(0))
        return 0 if failed else value.value

    def regions(self) -> Iterator[Region]:
        task = c_uint32.in_dll(self.c_library, "mach_task_self_")
        address, size, unused_port = c_uint64(), c_uint64(), c_uint32()
        info, count = (c_int * _VM_REGION_BASIC_INFO_COUNT_64)(), c_uint32(_VM_REGION_BASIC_INFO_COUNT_64)
        results = byref(address), byref(size), _VM_REGION_BASIC_INFO_64, info, byref(count)
        # Each call moves `address` on to the start of the next region, and fails after the last.
        while self.c_library.mach_vm_region(task, *results, byref(unused_port)) == 0:
            if info[0] & _VM_PROT_READ:
                yield Region(address.value, address.value + size.value, bool(info[0] & _VM_PROT_WRITE))
            address.value += size.value

    def loaded_libraries(self) -> list[str]:
        names = map(self._image_name, range(self.c_library["_dyld_image_count"]()))
        return [os.fsdecode(name) for name in names if name]

    @functools.cached_property
    def _image_name(self) -> Callable[[int], bytes | None]:
        """<mach-o/dyld.h>"""
        return ctypes.CFUNCTYPE(c_char_p, c_uint32)(("_dyld_get_image_name", self.c_library))
