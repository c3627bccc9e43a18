"""A compiled kernel: its stages and metadata, loading it on a device, and launching it."""

from __future__ import annotations

import collections
import copy
import functools
import json
import keyword
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.cache.entries import read_files
from terrazzo.cache.managers import as_bytes
from terrazzo.dependencies import Guards
from terrazzo.errors import TargetError
from terrazzo.host.locks import exclusive, unforked
from terrazzo.plugin import Grid, Launcher, Metadata, NativeEntry, Options, Target
from terrazzo.runtime.arguments.paths import Path
from terrazzo.runtime.arguments.placement import Placement
from terrazzo.runtime.arguments.validity import unconditional
from terrazzo.runtime.binder import complete_grid
from terrazzo.runtime.driver import SIMULATED, Device, device_loading, device_running, make_backend
from terrazzo.runtime.relaunch import relaunch
from terrazzo.runtime.relaunch.frozen import freeze_constants
from terrazzo.runtime.sources import Source

if TYPE_CHECKING:
    from terrazzo.runtime.relaunch.relauncher import Relauncher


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


class CompiledKernel:
    """What `compile` and launches return. `kernel[grid](*args)` runs it again, on arguments that fit it.

    Everything but `module` and `function` pickles, and those come back with `_init_handles`.
    """

    #: The launcher for each device that the kernel is loaded on, and the latest of them.
    module: dict[Device | None, Launcher] | None = None
    function: Launcher | None = None
    validity = unconditional()
    _relauncher: Relauncher | None = None
    #: The constants as they were at compilation, for they may be mutable.
    _constants: dict[Path, Any] | None = None
    #: The options as they were given. A stage may have recorded other values under their names.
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
        # Triton had `cluster_dims` up to 3.5, and the Inductor of PyTorch 2.9 reads it.
        defaults = {"shared": 0, "cluster_dims": (recorded["num_ctas"], 1, 1)}
        self.metadata = as_record({**defaults, **recorded, "hash": hash, "target": target})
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
        self,
        grid: Any,
        at: Placement,
        values: list[Any],
        args: Sequence[Any],
        stream: Any = None,
        hooks: tuple[Any, ...] | None = None,
    ) -> None:
        """Every launch from Python ends here. `values` are the numbers that `args` were bound to.

        `hooks` replaces the knobs' hooks: it is empty, or has one to enter, one to exit and their metadata.
        """
        if callable(grid):
            grid = grid(dict(zip(self.src.arg_names, args, strict=False)))
        grid = complete_grid(grid)
        if at.is_doubtful:
            at.check(self.name, self.metadata.written, grid, values)
        device, loaded = at.device, self.module
        launcher: Any = (loaded and loaded.get(device)) or self._load(device)
        if device is None or device is SIMULATED or "checked" in self._recorded:
            launcher = functools.partial(launcher, **at.bounds(args))
        if stream is None:
            stream = device.driver.get_current_stream(device.index) if device else 0
        group = knobs.runtime
        if hooks is None and (group.launch_enter_hook.calls or group.launch_exit_hook.calls):
            hooks = group.launch_enter_hook, group.launch_exit_hook, None
        if hooks:
            enter_hook, exit_hook, metadata = hooks
            metadata = metadata or self.launch_metadata(grid, stream, *args)
            if enter_hook:
                enter_hook(metadata)
        try:
            if 0 not in grid:
                launcher(grid, stream, values)
        finally:
            if hooks and exit_hook:
                exit_hook(metadata)

    def native_entry(self, at: Placement, guards: Guards) -> NativeEntry | None:
        """Native code that does all that `launch` would, while the guards that this adds hold."""
        guards.entry(vars(self), "module")
        launcher: Any = (self.module or {}).get(at.device)
        chains = [guards.entry(vars(knobs.runtime), f"launch_{when}_hook") for when in ("enter", "exit")]
        has_hooks = any(guards.length(guards.entry(vars(chain), "calls")) for chain in chains)
        if has_hooks or at.is_doubtful or not hasattr(launcher, "native_entry"):
            return None
        return launcher.native_entry()

    def _load(self, device: Device | None) -> Launcher:
        assert device is not None
        runner = device_loading(self.name, self.metadata.target, device)
        self._require_checks()
        with exclusive(id(self)):
            loaded = self.module or {}
            if device not in loaded:
                knobs.runtime.kernel_load_start_hook(*self._hook_arguments())
                self.function = loaded[device] = self._make_launcher(runner)
                self.module = loaded
                knobs.runtime.kernel_load_end_hook(*self._hook_arguments())
            return loaded[device]

    def _require_checks(self) -> None:
        """A check that was asked for must not pass because the kernel lacks it."""
        for name in ("check_races", "check_nans"):
            if getattr(knobs.runtime, name) and name not in self._recorded.get("checks", ()):
                target, variable = self.metadata.target, f"TERRAZZO_{name.upper()}"
                raise TargetError(
                    f"{variable} is on, but the code of {self.name} for {target.backend} {target.arch} "
                    "lacks that check, which needs a kernel's source and a CPU. Launch from source on CPU "
                    f"tensors, as under `terrazzo run --cuda-as-cpu`, or unset {variable}"
                )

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
            self._load(self.metadata.target and device_running(self.metadata.target))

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

    @property
    def relauncher(self) -> Relauncher:
        if self._relauncher is None:
            with unforked():
                from terrazzo.runtime.relaunch.relauncher import Relauncher
            self._relauncher = Relauncher(self)
        return self._relauncher

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        self._init_handles()
        return functools.partial(relaunch, self._launch, grid if callable(grid) else complete_grid(grid))

    def _launch(self, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        relauncher, is_plain = self.relauncher, not kwargs and type(grid) is tuple
        if is_plain and (replay := relauncher.shortcut.launch):
            replay(grid, *args)
            return
        stream = kwargs.pop("stream", None) if kwargs and "stream" not in self.src.arg_names else None
        self.launch(grid, *(bound := relauncher.bind(args, kwargs)), stream)
        if is_plain and relauncher.shortcut.is_due():
            relauncher.record(self, bound[0], args, is_trusted=False)

    @property
    def run(self) -> Callable[..., None]:
        """The launcher in the form that PyTorch calls, which trusts the arguments to fit the signature."""
        self._init_handles()
        relauncher, shortcut = self.relauncher, self.relauncher.trusted_shortcut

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
            hooks = (enter_hook, exit_hook, metadata) if enter_hook or exit_hook else ()
            if shortcut.launch and not hooks:
                shortcut.launch((x, y, z), *args)
                return
            at, values, arguments = relauncher.bind_trusted(args)
            self.launch((x, y, z), at, values, arguments, stream or 0, hooks)
            if shortcut.is_due():
                relauncher.record(self, at, args, is_trusted=True)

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
