"""A compiled kernel: its stages and metadata, loading it on a device, and launching it."""

from __future__ import annotations

import collections
import copy
import functools
import json
import keyword
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from terrazzo import knobs
from terrazzo.host.locks import exclusive
from terrazzo.plugin import Grid, Launcher, Metadata, Options, Target
from terrazzo.runtime.arguments.placement import Placement
from terrazzo.runtime.arguments.readers import Path
from terrazzo.runtime.arguments.relaunch import Relauncher, named_extents
from terrazzo.runtime.arguments.signature import freeze_constants
from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.cache.entries import read_files
from terrazzo.runtime.cache.managers import as_bytes
from terrazzo.runtime.compile.validity import unconditional
from terrazzo.runtime.driver import SIMULATED, Device, device_loading, device_running, make_backend
from terrazzo.runtime.sources import Source


def pack_files(
    stem: str, outputs: Mapping[str, str | bytes], recorded: Metadata, target: Target, options: Options
) -> dict[str, bytes]:
    """The files that a `CompiledKernel` is made from."""
    stages = [[name, "bytes" if isinstance(output, bytes) else "text"] for name, output in outputs.items()]
    description = {**vars(options), **recorded, "target": vars(target), "stages": stages}
    files = {f"{stem}.{name}": as_bytes(output) for name, output in outputs.items()}
    return files | {f"{stem}.json": json.dumps(description, default=str).encode()}


def _relocated(description: str, file: str) -> Metadata:
    """The kernel may have been compiled from a copy of `file`, but its errors must name this one."""
    original = json.loads(description)["source_file"]
    return json.loads(description.replace(json.dumps(original), json.dumps(file)))


class AsmDict(dict[str, Any]):
    """The output of each kept stage. The back end makes more entries, such as assembly, when asked."""

    def __init__(self, outputs: Mapping[str, Any], target: Target | None) -> None:
        super().__init__(outputs)
        self._target = target

    def _derived(self) -> Mapping[str, Callable[[Mapping[str, Any]], str]]:
        return make_backend(self._target).derived_outputs() if self._target else {}

    def __missing__(self, key: str) -> Any:
        derived = self._derived()
        if key not in derived:
            raise KeyError(f"the kernel has no {key!r}; it has {', '.join([*self, *derived])}")
        self[key] = derived[key](self)
        return self[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._derived()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class LazyDict:
    """What launch hooks are given. A kernel's `launch_metadata` function runs only if one calls `get`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        self.extras: list[tuple[Callable[..., Any], Sequence[Any]]] = []

    def add(self, func: Callable[..., Any], args: Sequence[Any]) -> None:
        self.extras.append((func, args))

    def get(self) -> dict[str, Any]:
        while self.extras:
            func, args = self.extras.pop(0)
            self.data = self.data | func(*args)
        return self.data


@functools.cache
def _metadata_class(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", names)


def as_record(facts: Mapping[str, Any]) -> Any:
    usable = [
        name for name in facts if name.isidentifier() and name[0] != "_" and not keyword.iskeyword(name)
    ]
    return _metadata_class(tuple(sorted(usable)))(**{name: facts[name] for name in usable})


class Handles:
    """All of a kernel that cannot leave this process."""

    def __init__(self) -> None:
        self.launchers: dict[Device | None, Launcher] = {}
        self.relauncher: Relauncher | None = None


class CompiledKernel:
    """What `compile` and launches return. `kernel[grid](*args)` runs it again, on arguments that fit it.

    Everything but `module` and `function` pickles, and those come back with `_init_handles`.
    """

    module: Handles | None = None
    function: Launcher | None = None
    validity = unconditional()
    #: The constants as they were at compilation, for they may be mutable.
    _constants: dict[Path, Any] | None = None
    #: The options as they were given, where a stage has recorded others.
    _given_options: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        src: Source,
        metadata_group: dict[str, str],
        hash: str,
        *,
        files: Mapping[str, bytes] | None = None,
        options: Options | None = None,
    ) -> None:
        files = files or read_files(metadata_group)
        stem = next(name for name in files if name.endswith(".json")).removesuffix(".json")
        recorded = _relocated(files[f"{stem}.json"].decode(), src.file)
        target, outputs = Target(**recorded.pop("target")), {}
        for stage, form in recorded.pop("stages"):
            self.kernel = files[f"{stem}.{stage}"]
            outputs[stage] = self.kernel if form == "bytes" else self.kernel.decode()
        # The entry may have been made with other values of the options that this target ignores.
        ignored = make_backend(target).ignored_options if options else ()
        recorded |= {name: value for name, value in vars(options or Options()).items() if name in ignored}
        self.metadata_group = metadata_group
        self._given_options = dict(vars(options)) if options else {}
        self._describe(src, hash, target, recorded, outputs)

    def _describe(
        self, src: Source, hash: str, target: Target | None, recorded: Metadata, outputs: Mapping[str, Any]
    ) -> None:
        self.src = src
        self.hash = hash
        self.name: str = recorded["name"]
        self.asm = AsmDict(outputs, target)
        self.metadata = as_record({"shared": 0, **recorded, "hash": hash, "target": target})
        self.packed_metadata = (self.metadata.num_warps, self.metadata.num_ctas, self.metadata.shared)
        self.n_regs: int = recorded.get("n_regs", 0)
        self.n_spills: int = recorded.get("n_spills", 0)
        self._recorded = recorded
        self._constants = freeze_constants(getattr(src, "constants", {}))

    @property
    def _options(self) -> dict[str, Any]:
        """The options that it was compiled with."""
        target = self.metadata.target
        names = vars(make_backend(target).parse_options({}) if target else Options())
        return {name: self._recorded[name] for name in names if name in self._recorded} | {
            **self._given_options
        }

    def launch(
        self, grid: Grid, at: Placement, values: list[Any], args: Sequence[Any], stream: Any = None
    ) -> None:
        """Run the kernel on `values`, which are `args` flattened."""
        if at.is_doubtful:
            at.check(self.name, self.metadata.written, grid, values)
        device = at.device
        launcher = self._launcher(device, args)
        if stream is None:
            stream = device.driver.get_current_stream(device.index) if device else 0
        hooks = knobs.runtime
        if hooks.launch_enter_hook.calls or hooks.launch_exit_hook.calls:
            metadata = self.launch_metadata(grid, stream, *args)
            _run_hooked(
                launcher, grid, stream, values, metadata, hooks.launch_enter_hook, hooks.launch_exit_hook
            )
        elif 0 not in grid:
            launcher(grid, stream, values)

    def _launcher(self, device: Device | None, args: Sequence[Any]) -> Launcher:
        handles = self.module
        launcher: Any = (handles and handles.launchers.get(device)) or self._load(device)
        if device is SIMULATED:
            return launcher.within(args)
        if "checked" in self._recorded:
            names, extents = named_extents(self.src, args)
            return functools.partial(launcher, extents=extents, names=names)
        return launcher

    def _load(self, device: Device | None) -> Launcher:
        assert device is not None
        runner = device_loading(self.name, self.metadata.target, device)
        with exclusive(id(self)):
            handles = self.module or Handles()
            if device not in handles.launchers:
                knobs.runtime.kernel_load_start_hook(*self._hook_arguments())
                self.function = handles.launchers[device] = self._make_launcher(runner)
                self.module = handles
                knobs.runtime.kernel_load_end_hook(*self._hook_arguments())
            return handles.launchers[device]

    def _make_launcher(self, device: Device) -> Launcher:
        if device is SIMULATED:
            from terrazzo.runtime.simulated import SimulatedLauncher

            return SimulatedLauncher(self)
        target = self.metadata.target
        binary = device.driver.binary_for(self.asm, target, device.index) or self.kernel
        with exclusive(device):  # a driver sets itself up during its first load
            return device.driver.load(binary, self._recorded, target, device.index)

    def _hook_arguments(self) -> tuple[Any, ...]:
        return self.module, self.function, self.name, self.metadata_group, self.hash

    def _init_handles(self) -> None:
        """Load the kernel on the current device, unless it is loaded."""
        if self.module is None:
            self._load(self._current_device())

    def _current_device(self) -> Device | None:
        return device_running(self.metadata.target)

    def __del__(self) -> None:
        # At exit, the module `knobs` may have been emptied already.
        if self.function is not None and (group := getattr(knobs, "runtime", None)):
            group.kernel_unload_hook(*self._hook_arguments())
        self.module = self.function = None

    def launch_metadata(self, grid: Grid, stream: int, *args: Any) -> LazyDict | None:
        """What the launch hooks are given for these arguments, or None if there are no hooks."""
        if not (knobs.runtime.launch_enter_hook or knobs.runtime.launch_exit_hook):
            return None
        metadata = LazyDict({"name": self.name, "function": self.function, "stream": stream})
        if describe := getattr(getattr(self.src, "fn", None), "launch_metadata", None):
            metadata.add(describe, (grid, self.metadata, dict(zip(self.src.arg_names, args, strict=False))))
        return metadata

    def _relauncher(self) -> Relauncher:
        self._init_handles()
        assert self.module is not None
        if self.module.relauncher is None:
            self.module.relauncher = Relauncher(self, self._current_device())
        return self.module.relauncher

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        extents, relauncher = None if callable(grid) else complete_grid(grid), self._relauncher()

        def launch(*args: Any, **kwargs: Any) -> None:
            stream = kwargs.pop("stream", None) if kwargs and "stream" not in self.src.arg_names else None
            at, values, arguments = relauncher.bind(args, kwargs)
            size = extents or complete_grid(grid(dict(zip(self.src.arg_names, arguments, strict=True))))
            self.launch(size, at, values, arguments, stream)

        return launch

    @property
    def run(self) -> Callable[..., None]:
        """The launcher in the form that PyTorch calls, which trusts the arguments to fit the signature."""
        relauncher = self._relauncher()

        def run(
            x: int,
            y: int,
            z: int,
            stream: int | None,
            function: object,
            packed_metadata: object,
            metadata: LazyDict | None,
            enter_hook: Callable[..., Any] | None,
            exit_hook: Callable[..., Any] | None,
            *args: Any,
        ) -> None:
            grid = complete_grid((x, y, z))
            at, values, arguments = relauncher.bind_trusted(args)
            if at.is_doubtful:
                at.check(self.name, self.metadata.written, grid, values)
            if enter_hook or exit_hook:
                metadata = metadata or self.launch_metadata(grid, stream or 0, *arguments)
            launcher = self._launcher(at.device, arguments)
            _run_hooked(launcher, grid, stream or 0, values, metadata, enter_hook, exit_hook)

        return run

    def __getstate__(self) -> dict[str, Any]:
        src: Any = copy.copy(self.src)
        if hasattr(getattr(src, "fn", None), "without_function"):
            src.fn = src.fn.without_function()
        portable = {"src": src, "metadata": self.metadata._asdict(), "module": None, "function": None}
        return vars(self) | portable

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, metadata=as_record(state["metadata"]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.hash[:12]}>"


def _run_hooked(
    launcher: Launcher,
    grid: Grid,
    stream: int,
    values: list[Any],
    metadata: LazyDict | None,
    enter_hook: Callable[..., Any] | None,
    exit_hook: Callable[..., Any] | None,
) -> None:
    if enter_hook:
        enter_hook(metadata)
    try:
        if 0 not in grid:
            launcher(grid, stream, values)
    finally:
        if exit_hook:
            exit_hook(metadata)
