"""What a plugin implements: a `Family` of targets, a `Backend` that compiles and a `Driver` that launches."""

from __future__ import annotations

import abc
import contextlib
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from terrazzo import knobs
from terrazzo.errors import OutOfResources

if TYPE_CHECKING:
    from terrazzo.frontend import Semantic
    from terrazzo.ir import DType, Function
    from terrazzo.plugin.export import Exporter
    from terrazzo.plugin.tools import Tool
    from terrazzo.simulator import Chip

#: The version of these interfaces. A plugin states the one it was written for as `TERRAZZO_API_VERSION`.
API_VERSION = 1


@dataclass(frozen=True)
class Target:
    """A chip to compile for, such as `Target("cpu", "x86-64-v3", 1)`. An empty `arch` means the device's."""

    backend: str
    arch: int | str
    warp_size: int


@dataclass(frozen=True)
class Options:
    """The compile options of every target. A back end subclasses this to add and to validate its own."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    debug: bool = False
    sanitize_overflow: bool = True
    enable_fp_fusion: bool = True
    launch_cooperative_grid: bool = False
    extern_libs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        """The options that `given` names, and defaults for the rest. None means the default."""
        names = {option.name for option in fields(cls)}
        values = {name: value for name, value in given.items() if name in names and value is not None}
        values["debug"] = bool(values.get("debug") or knobs.runtime.debug)
        fuse = values.get("enable_fp_fusion", knobs.language.default_fp_fusion)
        values["enable_fp_fusion"] = bool(fuse) and not knobs.language.force_disable_fp_fusion
        try:
            libraries = dict(values.get("extern_libs", ()))
        except (TypeError, ValueError):
            raise OptionError(f"extern_libs must map names to paths, not {values['extern_libs']!r}") from None
        values["extern_libs"] = tuple((name, str(path)) for name, path in libraries.items())
        for name in values.keys() & _COUNTS:
            values[name] = _count(name, values[name])
        return cls(**values)


_COUNTS = {"num_warps", "num_stages", "num_ctas"}

#: The options that tune kernels for GPUs. Other back ends take these as their `ignored_options`.
GPU_OPTIONS = frozenset(
    {*_COUNTS, "maxnreg", "launch_pdl", "enable_reflect_ftz", "max_num_imprecise_acc_default", "schedule"}
    | {"ptx_version", "ptx_options", "sched4reg", "clc", "min_shared_mem"}
    | {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "allow_flush_denorm", "unsafe_atomics"}
    | {"schedule_hint", "wgp_cu_mode", "llvm_fn_attrs"}
)


class OptionError(ValueError, AssertionError):
    """An option has a value that no target takes. Programs written for Triton catch an AssertionError."""


def _count(name: str, value: Any) -> int:
    count = operator.index(value) if hasattr(value, "__index__") else -1
    if count < 0:
        raise OptionError(f"{name} must be a whole number, not {value!r}")
    if name == "num_warps" and count.bit_count() != 1:
        raise OptionError(f"num_warps must be a power of 2, not {count}")
    return count


@dataclass(frozen=True)
class Capabilities:
    """What the core checks a kernel against. The conformance suite passes over the cases that need more."""

    #: The element types that the target lacks.
    missing_dtypes: frozenset[DType] = frozenset()
    default_dot_precision: str = "ieee"
    max_tile_elements: int = 1 << 20
    #: The names of the ops that the target lacks, such as "atomic_cas".
    missing_ops: frozenset[str] = frozenset()
    #: The names of the ops that the back end wants whole, although the core can decompose them: "dot_scaled".
    optional_ops: frozenset[str] = frozenset()
    #: Whether the back end wants inline PTX as `ops.inline_asm`, although the core can translate it.
    assembles_ptx: bool = False


#: Facts that stages record for the driver. They are cached as JSON.
Metadata = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """One step of a pipeline. The first is given an IR `Function`, and the last returns the binary.

    The output of a stage that is `kept` appears under its name in `kernel.asm`, and can be overridden.
    Outputs are a `Function`, text or bytes. Those that are kept, and every `Function`, can be dumped.
    """

    name: str
    run: Callable[[Any, Metadata], Any]
    kept: bool = False


class Retry(OutOfResources):
    """A stage lacks a resource, and asks to go back to the earlier `stage`, whose input gains `attrs`.

    That stage must have left its input, a `Function`, as it was. Each set of attributes is tried once.
    """

    def __init__(self, required: int, limit: int, name: str, stage: str, attrs: dict[str, Any]) -> None:
        super().__init__(required, limit, name)
        self.stage, self.attrs = stage, attrs


class Usage(NamedTuple):
    """What one program of a kernel takes of a GPU's multiprocessor."""

    threads: int
    #: Of each thread: its registers, and the words of its stack.
    registers: int
    spills: int
    #: Bytes of shared memory.
    shared: int
    #: How many of the kernel's warps a multiprocessor has room for, and how many it can hold at most.
    resident_warps: int
    most_warps: int
    #: How often each is in the code, by the vendor's name for it.
    matrix_instructions: dict[str, int]


class Backend(abc.ABC):
    """The compiler for one target. Making one, and compiling with it, needs no device."""

    options_class: type[Options] = Options
    #: Options of other targets that mean nothing here. They are accepted, and left out of cache keys.
    ignored_options: frozenset[str] = frozenset()
    #: The names that the option `schedule` takes here, for an autotuner to try. A kernel's metadata then has
    #: `applied_schedule`: those that took effect, joined by `+`.
    schedules: tuple[str, ...] = ()
    capabilities = Capabilities()

    def __init__(self, target: Target) -> None:
        self.target = target

    @abc.abstractmethod
    def stages(self, options: Any) -> list[Stage]:
        """The pipeline for these options."""

    def verify(self, function: Function, options: Any) -> None:  # noqa: B027
        """Raise `IRError` if the back end's own rules are broken. Runs with `ir.verify`, between stages."""

    @abc.abstractmethod
    def hash(self) -> str:
        """All that decides the output beyond the kernel, the target, the options, and the source files of
        the core and of this plugin: the chip's features, the versions of tools."""

    def parse_options(self, options: Mapping[str, Any]) -> Options:
        """This back end's options among `options`. Other names are passed over."""
        return self.options_class.parse(options)

    def semantic_class(self) -> type[Semantic]:
        """The language's rules on this target."""
        from terrazzo.frontend import Semantic

        return Semantic

    def derived_outputs(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        """Entries of `kernel.asm` that are made from the others when first asked for."""
        return {}

    def usage(self, outputs: Mapping[str, Any], metadata: Metadata) -> Usage | None:
        """A GPU's figures, from a kernel's `asm` and metadata."""
        return None


Grid = tuple[int, int, int]

#: Runs a loaded kernel: `launcher(grid, stream, args)`. There is one argument for each parameter of the IR
#: function: an address for a pointer, else a Python number that fits. No extent of the grid is zero.
Launcher = Callable[[Grid, int, Sequence[Any]], None]


class NativeEntry(NamedTuple):
    """A way to launch with no Python. A launcher that has one returns it from a method `native_entry`.

    The function is `int32 f(void *context, int64 *record)`, and is called without the GIL. The record holds
    the grid's three extents, what `setting` returned, a word for the function's own use, and then each
    argument at the start of its own word. If the result is not zero, `fail(result, that word, grid)` raises.
    """

    function: int
    context: int
    setting: Callable[[], int]
    fail: Callable[[int, int, Grid], None]


#: Calls a function that launches kernels, and returns the milliseconds that they took.
Timer = Callable[[Callable[[], object]], float]


def time_once(fn: Callable[[], object], synchronize: Callable[[], None]) -> float:
    """Milliseconds from the call of `fn` until the device is idle."""
    synchronize()
    start = time.perf_counter()
    fn()
    synchronize()
    return (time.perf_counter() - start) * 1e3


class Driver(abc.ABC):
    """Runs binaries on a family's devices. Its constructor takes no arguments."""

    #: Where its own tensors are, as torch names devices.
    device_type = "cpu"
    #: Whether some of the host's memory can be given to a kernel. If so, `device_address` says which.
    reaches_host_memory = False

    @classmethod
    @abc.abstractmethod
    def is_active(cls) -> bool:
        """Whether a device is present. Must not initialise it."""

    @classmethod
    def takes_torch_tensors(cls) -> bool:
        """False if the torch that is imported means another vendor's devices by the family's device types."""
        return True

    @abc.abstractmethod
    def get_current_target(self) -> Target: ...

    @abc.abstractmethod
    def load(self, binary: bytes, metadata: Metadata, target: Target, device: int) -> Launcher:
        """Load what the last stage made, or raise `TargetError` if the device cannot run it.

        `metadata["name"]` is the IR function's name, and `metadata["parameters"]` names the type of each
        of its parameters, as in `["*f32", "i32"]`. The code is unloaded when the launcher is dropped.
        One thread at a time calls this for a device.
        """

    def get_device_properties(self, device: int) -> dict[str, Any]:
        """Facts for programs to read. `multiprocessor_count`, how many programs run at once, is required."""
        return {"multiprocessor_count": 1}

    def target_of(self, device: int) -> Target:
        """The target of one device. A driver whose devices can differ overrides this."""
        return self.get_current_target()

    def binary_for(self, outputs: Mapping[str, Any], target: Target, device: int) -> bytes | None:
        """What to load in place of the last stage's output, made from those of the kept stages."""
        return None

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def synchronize(self) -> None:  # noqa: B027  (a driver whose launches block has nothing to do)
        """Wait for every launch so far."""

    def device_address(self, address: int, device: int) -> int | None:
        """What a kernel must be given for memory not known to be the device's. None if out of its reach."""
        return address

    @contextlib.contextmanager
    def device_copy(self, data: memoryview, device: int) -> Iterator[int]:
        """The address of a copy of `data` on the device, aligned to 16 bytes. Leaving copies it back.

        Only the conformance suite calls this, and only if kernels cannot take the host's tensors. By default
        torch does the work.
        """
        import torch

        host = torch.frombuffer(data, dtype=torch.uint8)
        copy = host.to(torch.device(self.device_type, device), copy=True)
        yield copy.data_ptr()
        host.copy_(copy)

    @contextlib.contextmanager
    def timer(self, device: int | None = None) -> Iterator[Timer]:
        """Set up for timing launches. By default the host's clock does it."""
        yield lambda fn: time_once(fn, self.synchronize)


@dataclass(frozen=True, eq=False)
class Family:
    """A plugin's hardware. The factories are called on first use, so that importing a plugin is cheap."""

    #: The plugin's name for `DEFAULT_BACKEND`.
    name: str
    #: The `backend` field of its targets.
    backend: str
    #: Where tensors must be, as torch names devices.
    device_types: tuple[str, ...]
    #: The architecture names to list for users.
    architectures: tuple[str, ...]
    #: The target for an architecture name, or None if the name is not this family's.
    parse_architecture: Callable[[str], Target | None]
    make_backend: Callable[[Target], Backend]
    driver_class: Callable[[], type[Driver]]
    #: Modules of builtins by their name in `tl.extra`, as import paths.
    language_extras: Mapping[str, str] = field(default_factory=dict)
    #: DLPack's numbers for its devices. The host's need not be listed.
    dlpack_device_types: tuple[int, ...] = ()
    #: The programs that its back ends run, for `terrazzo targets` to show.
    tools: Callable[[], Sequence[Tool]] = tuple
    #: Describes a GPU to the simulator, which runs the kept stage `llir` with the metadata's `shared` bytes.
    simulated_chip: Callable[[Target], Chip] | None = None
    #: How its kernels are stored in bundles and called from C. None means as they are, and not from C.
    exporter: Callable[[], Exporter] | None = None
    #: A line about each device, for `terrazzo targets`. It raises `TargetError` to say why there is none.
    describe_devices: Callable[[], Sequence[str]] | None = None
    #: For a vendor that Triton has too, the import path of what the alias serves as `triton.backends.NAME`.
    compat_module: str | None = None
