"""The pool in a C program on Linux, and the function that launches one exported kernel on it."""

import functools
import hashlib
from ctypes import POINTER, c_char, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from typing import Annotated

from terrazzo.codegen.llvm import clike as c
from terrazzo.codegen.llvm.clike import I32, C, Pointer, Value
from terrazzo.host.systems import REQUEST_TILES
from terrazzo.plugin import Metadata
from terrazzo.plugin.launch_record import LaunchRecord

from terrazzo_cpu.chips import Chip
from terrazzo_cpu.pool.abi import OTHER_PROCESSOR, POLL, WAIT, Kernel
from terrazzo_cpu.pool.entry import launch_grid
from terrazzo_cpu.pool.helpers import wait
from terrazzo_cpu.pool.programs import poll
from terrazzo_cpu.pool.sharing import reset, start

#: For each machine, the bit of each feature in what `_processor_features` gives.
_FEATURE_BITS = {
    "x86_64": {"popcnt": 2, "sse4.2": 8, "avx2": 10, "fma": 14, "bmi": 16, "bmi2": 17}
    | {"avx512f": 15, "avx512vl": 20, "avx512bw": 21, "avx512dq": 22, "avx512cd": 23}
    | {"avx512vnni": 34, "avx512bf16": 36},
    "aarch64": {"lse": 8, "dotprod": 20, "sve2": 33},
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_RTLD_LAZY, _RTLD_NOLOAD, _RTLD_NODELETE = 0x1, 0x4, 0x1000
_CPUSet = c_uint64 * 16

once, cores = c.Global("once", c_int32), c.Global("cores", c_int32)


def _processor_features(machine: str) -> Value:
    if machine == "x86_64":  # the C compiler's own library has these, for `__builtin_cpu_supports`
        c.External("__cpu_indicator_init")(returns=None)
        low, high = c.External("__cpu_model", c_uint32 * 4)[3], c.External("__cpu_features2", c_uint32).value
    else:
        low, high = (C.getauxval(c_uint64(entry), returns=c_uint64) for entry in (_AT_HWCAP, _AT_HWCAP2))
    return low.cast(c_uint32) | (high.cast(c_uint64) << 32)


def _stay_loaded() -> None:
    """Workers outlive a launch, so a shared library that holds their code must survive `dlclose`."""
    # Weak, so that nothing more need be linked: a program that lacks them cannot unload a library either.
    dladdr, dlopen = (c.External(name, linkage="extern_weak") for name in ("dladdr", "dlopen"))
    with c.if_((dladdr != 0) & (dlopen != 0)), c.if_(dladdr(set_up, info := c.local(c_void_p * 4))):
        dlopen(info[0], _RTLD_LAZY | _RTLD_NOLOAD | _RTLD_NODELETE, returns=c_void_p)


@c.unoptimized
@c.function
def set_up() -> None:
    _stay_loaded()
    size, allowed = c_size_t(sizeof(_CPUSet)), c.local(_CPUSet, 0)
    C.sched_getaffinity(0, size, allowed)
    cores.value = c.maximum(c.External("__sched_cpucount")(size, allowed), 1)  # `CPU_COUNT`
    start()
    C.pthread_atfork(None, None, reset)


@c.function
def explain(status: I32) -> Pointer:
    return c.as_value(None)


@functools.cache
def _shared() -> dict[str, Value]:
    """These are weak, so all of a program's kernels use one pool. The digest keeps other releases' apart."""
    shared = launch_grid, poll, wait, start, reset, once, cores
    digest = hashlib.sha256(c.write_module({}, [*shared, set_up], system="linux").encode()).hexdigest()[:12]
    return c.prefixed(f"terrazzo_pool_{digest}_", *shared)


def launcher_text(metadata: Metadata, chip: Chip, attributes: str) -> str:
    """A `CLauncher`'s code. It lacks the kernel, and its `POLL` and `WAIT` must replace the kernel's own."""
    bits = _FEATURE_BITS[chip.machine]
    needs = sum(1 << bits[name] for name in chip.features & bits.keys())
    words = len(metadata["parameters"])
    kernel = c.Global(
        "kernel", Kernel, c.External(metadata["symbol"]), bytes(Kernel.of(metadata))[Kernel.cost.offset :]
    )

    @c.function
    def launch(threads: I32, x: I32, y: I32, z: I32, arguments: Annotated[Value, POINTER(c_int64)]) -> I32:
        c.return_if(_processor_features(chip.machine) & needs != needs, OTHER_PROCESSOR)
        if chip.has_amx:
            c.return_if(C.syscall(*map(c_int64, REQUEST_TILES), returns=c_int64) != 0, OTHER_PROCESSOR)
        C.pthread_once(once, set_up)
        room = c.local(c_char * (sizeof(LaunchRecord) + 8 * words), align=8)
        record = room.cast(POINTER(LaunchRecord))
        record.grid[0], record.grid[1], record.grid[2] = x, y, z
        record.setting = c.select(threads > 0, threads, cores.value)
        for k in range(words):
            record.arguments[k] = arguments[k]
        if metadata["prints"]:
            C.fflush(None)
        return launch_grid(kernel, record)

    hooks = {POLL: c.Global("poll", c_void_p, poll), WAIT: c.Global("wait", c_void_p, wait)}
    return c.write_module(_shared() | hooks, [launch, explain], "weak", attributes, system="linux")
