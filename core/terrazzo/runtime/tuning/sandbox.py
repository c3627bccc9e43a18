"""Where a tuning's trials run, so that each sees the launch's own inputs and none leaves a trace."""

from __future__ import annotations

import contextlib
import contextvars
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from terrazzo.host.workers import THREAD_NAME
from terrazzo.runtime.arguments.views import HOST, Extent
from terrazzo.runtime.compile.footprint import Footprint
from terrazzo.runtime.jit import JITFunction
from terrazzo.runtime.tuning.allocations import (
    Allocation,
    allocations_of,
    fills_its_reach,
    reach,
    tensors_in,
    with_tensors,
)
from terrazzo.runtime.tuning.backups import Backup, StandIn
from terrazzo.runtime.tuning.config import UNFIT, Config, NoSafeTrial
from terrazzo.runtime.tuning.heuristics import layers
from terrazzo.runtime.tuning.launches import Launch, is_plain, is_tuner, launches, needs_hooks
from terrazzo.runtime.tuning.search import Site

if TYPE_CHECKING:
    from terrazzo.runtime.autotuner import Autotuner

#: A stand-in this large is made only for memory that the kernel reads and writes, or as a last resort.
LARGE = 1 << 25

#: Whether this thread's launches are part of a trial.
in_trial = contextvars.ContextVar("in_trial", default=False)


@dataclass
class _Effects:
    """What the launches of one config may do."""

    read: list[Extent] = field(default_factory=list)
    written: list[Extent] = field(default_factory=list)
    reads_untraced: bool = False
    #: Whether they print, or write through untraced addresses.
    escapes: bool = False
    compiled: list[tuple[Launch, Any]] = field(default_factory=list)


class Sandbox:
    """Guards each allocation that a config may write with a `Backup` or a `StandIn`, or else plans a dry run.

    `args` and `kwargs` are the launch's, with stand-ins for the allocations that have one.
    """

    def __init__(self, tuner: Autotuner, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._tuner, self._site = tuner, site
        self.args, self.kwargs = args, kwargs
        self._allocations = allocations_of([*args, *kwargs.values()])
        self._guards: dict[Allocation, Backup | StandIn] = {}
        self._read: set[Allocation] = set()
        self._restored = self._restored_by_user()
        self._is_dirty = self._has_hooks = False
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Sandbox:
        self._site.settle()
        self._token = in_trial.set(True)
        return self

    def __exit__(self, *exception: object) -> None:
        in_trial.reset(self._token)
        with self._cleanup:
            try:
                self._close_guards()
            except KeyboardInterrupt:  # it must not leave the caller's memory half restored
                self._close_guards()
                raise

    def _close_guards(self) -> None:
        self._await_host_writes()
        for allocation in list(self._guards):
            self._guards[allocation].close()
            del self._guards[allocation]

    def guard_from_hooks(self, configs: Sequence[Config]) -> None:
        """A losing config's hook may write to any argument, but a large one is not copied on suspicion."""
        inner = [config for kernel in layers(self._tuner.fn) if is_tuner(kernel) for config in kernel.configs]
        self._has_hooks = any(config.pre_hook for config in (*configs, *inner))
        for allocation in self._allocations if self._has_hooks else ():
            if allocation.extent.size < LARGE // 4:
                self._guard(allocation, is_read=True, thrifty=True)
        self._is_dirty |= self._has_hooks

    def guard_outputs(self, configs: Sequence[Config]) -> None:
        """Hooks prepare what the kernel writes, even for a config that turns out not to compile."""
        if (self._has_hooks or self._tuner.user_defined_pre_hook) and not needs_hooks(self.args, self.kwargs):
            for config in configs:
                self._guard_all(self._effects(config, hooks=False), thrifty=True)

    def admit(self, config: Config) -> dict[str, Any]:
        """Make trials of `config` safe, and return their keywords. Their arguments are then `args`."""
        for thrifty in (True, False):
            effects = self._effects(config, hooks=True)
            if self._guard_all(effects, thrifty):
                effects = self._effects(config, hooks=True)
            self.reset()
            if not effects.escapes and all(map(self._is_guarded, effects.written)):
                return self.kwargs
            if path := self._dry_run(effects):
                return self.kwargs | {"ir_override": path}
        raise NoSafeTrial(
            "it prints, or writes through addresses that cannot be traced to its arguments"
            if effects.escapes
            else "it writes to an argument that cannot be copied, for lack of memory or of known bounds"
        )

    def mark_dirty(self) -> None:
        self._is_dirty = True

    def reset(self) -> None:
        """Give the next trial the launch's inputs. Doing this ahead keeps it out of the trial's time."""
        if self._is_dirty:
            self._await_host_writes()
            for allocation in self._read & self._guards.keys():
                self._guards[allocation].reset()
            self._is_dirty = False

    def _await_host_writes(self) -> None:
        if not self._site.is_host and any(allocation.location == HOST for allocation in self._guards):
            self._site.synchronize()

    def _effects(self, config: Config, hooks: bool) -> _Effects:
        effects, is_known = _Effects(), is_plain(self._tuner.fn)
        self.reset()
        self._is_dirty = hooks and self._has_hooks
        try:
            for launch in launches(self._tuner, config, self.args, self.kwargs, hooks):
                with contextlib.suppress(*UNFIT):
                    if (compiled := launch.compile()) is not None:
                        _add(effects, launch, compiled)
        except Exception:  # the trial reports it, unless the user's code gets the launch past it
            if hooks and (self._tuner.user_defined_pre_hook or self._tuner._has_own_bench()):
                is_known = False
        if not is_known:
            everything = [reach(tensor) for tensor in tensors_in([*self.args, *self.kwargs.values()])]
            effects.read += everything
            effects.written += everything
            effects.compiled.clear()
        return effects

    def _guard_all(self, effects: _Effects, thrifty: bool) -> bool:
        """Returns whether the arguments have changed."""
        before = self.args
        for allocation in self._allocations:
            extent = self._guards.get(allocation, allocation).extent
            is_read = effects.reads_untraced or any(map(extent.overlaps, effects.read))
            if any(map(extent.overlaps, effects.written)):
                # A pointer table leads to the original, where a kernel would miss its writes to a stand-in.
                self._guard(allocation, is_read, thrifty, may_move=not effects.reads_untraced)
            elif is_read:
                self._mark_read(allocation)
        return self.args is not before

    def _mark_read(self, allocation: Allocation) -> None:
        self._is_dirty |= allocation in self._guards and allocation not in self._read
        self._read.add(allocation)

    def _guard(self, allocation: Allocation, is_read: bool, thrifty: bool, may_move: bool = True) -> None:
        """Guard it if that can be done. While `thrifty`, a dry run is preferred to a costly stand-in."""
        if is_read:
            self._mark_read(allocation)
        if allocation in self._guards or allocation.extent in self._restored:
            return
        size, shown, is_read = allocation.extent.size, allocation.shown, allocation in self._read
        is_on_host = allocation.location == HOST
        may_move = may_move and allocation.is_movable and (self._site.is_host or not is_on_host)
        is_costly = (size > max(LARGE, 4 * shown)) if is_read else (is_on_host and shown > LARGE)
        is_ours = allocation.is_private and _is_only_thread()
        with contextlib.suppress(MemoryError):
            if is_ours and (shown == size or (is_costly and not is_read) or not may_move):
                self._guards[allocation] = Backup(allocation, is_read)
            elif may_move and not (thrifty and is_costly):
                self._move(allocation, StandIn(allocation, is_read))

    def _move(self, allocation: Allocation, stand_in: StandIn) -> None:
        def replaced(argument: Any) -> Any:
            return with_tensors(argument, lambda tensor: stand_in.tensors.get(id(tensor), tensor))

        self._guards[allocation] = stand_in
        self.args = [replaced(argument) for argument in self.args]
        self.kwargs = {name: replaced(argument) for name, argument in self.kwargs.items()}
        if allocation in self._read or allocation.extent.size <= LARGE:
            stand_in.reset()

    def _is_guarded(self, extent: Extent) -> bool:
        guarded = (*(guard.extent for guard in self._guards.values()), *self._restored)
        return not extent.size or any(each.holds(extent) for each in guarded)

    def _restored_by_user(self) -> list[Extent]:
        """What `restore_value` covers in full, and `reset_to_zero` where no allocation is known."""
        tuner = self._tuner
        if not tuner._restores_plainly():
            return []
        named = dict(zip(tuner.arg_names, self.args, strict=False)) | self.kwargs
        restored, zeroed = (
            [reach(tensor) for tensor in tensors_in(map(named.get, names)) if fills_its_reach(tensor)]
            for names in (tuner.restore_value, tuner.reset_to_zero)
        )
        known = [allocation.extent for allocation in self._allocations]
        return restored + [extent for extent in zeroed if extent not in known]

    def _dry_run(self, effects: _Effects) -> str | None:
        """The path of the IR that trials can run in place of the kernel's own."""
        from terrazzo import ir
        from terrazzo.runtime.tuning.dry_run import dry_run

        is_nested = any(map(is_tuner, layers(self._tuner.fn)))
        if len(effects.compiled) != 1 or is_nested or self._site.device is None:
            return None
        ((launch, compiled),) = effects.compiled
        if launch.kwargs.get("ir_override") or "ttir" not in compiled.asm:
            return None
        pointers = launch.pointers()
        exposed = [position for position, extent in pointers.items() if not self._is_guarded(extent)]
        changing = [position for position, at in pointers.items() if any(map(at.overlaps, effects.written))]
        if (function := dry_run(ir.parse(compiled.asm["ttir"]), exposed, changing)) is None:
            return None
        path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "dry_run.ttir")
        path.write_text(ir.to_text(function), encoding="utf-8")
        # A key has the path's `repr`, which may escape any of it but the folder's random name.
        self._cleanup.callback(_forget_variants, launch.kernel, path.parent.name)
        return str(path)


def _add(effects: _Effects, launch: Launch, compiled: Any) -> None:
    footprint, pointers = Footprint.recorded(compiled.metadata), launch.pointers()
    effects.read += [pointers[position] for position in footprint.read]
    effects.written += [pointers[position] for position in footprint.written]
    effects.reads_untraced |= footprint.reads_untraced
    effects.escapes |= footprint.writes_untraced or footprint.prints
    effects.compiled.append((launch, compiled))


def _forget_variants(kernel: JITFunction, mark: str) -> None:
    for kernels, *_ in list(kernel.device_caches.values()):
        for key in [key for key in list(kernels) if mark in key]:
            del kernels[key]


def _is_only_thread() -> bool:
    """Putting memory back would undo what another thread wrote to its own part of it meanwhile."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(thread.name.startswith(THREAD_NAME) for thread in others)
