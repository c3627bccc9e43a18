"""`compile`: find a kernel in the cache, or run the front end and the pipeline and store it there."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from terrazzo import knobs
from terrazzo.cache import entries
from terrazzo.cache.keys import digest, folder_name
from terrazzo.cache.managers import FileCacheManager
from terrazzo.dependencies import Record, recording
from terrazzo.errors import CompilationError
from terrazzo.host.floating_point import default_environment
from terrazzo.host.locks import exclusive, unforked
from terrazzo.plugin import Target
from terrazzo.plugin.registry import registry
from terrazzo.runtime.arguments.validity import Validity, unconditional
from terrazzo.runtime.compile.fingerprint import effective_options, ir_digest, library_digests, toolchain_key
from terrazzo.runtime.driver import current_target, make_backend
from terrazzo.runtime.kernel import CompiledKernel, pack_files
from terrazzo.runtime.sources import ASTSource, IRSource, Source

if TYPE_CHECKING:
    from terrazzo import ir
    from terrazzo.runtime.compile.pipeline import Job, Lowered

#: Triton adds these to every launch for its sanitisers, and so do libraries that imitate its launch.
INERT_OPTIONS = ("instrumentation_mode", "fpsan_homomorphic_casts")
#: The options that the runtime itself takes, for every target.
RUNTIME_OPTIONS = frozenset(["arch", "ir_override", *INERT_OPTIONS])


@unforked()
def compile(
    src: Source | str | os.PathLike[str],
    target: Target | None = None,
    options: Mapping[str, Any] | None = None,
) -> CompiledKernel:
    """Compile an `ASTSource` or a file of IR. With a `target`, no device is needed."""
    if isinstance(src, str | os.PathLike):
        src = IRSource(src)
    if not isinstance(src, ASTSource | IRSource):
        raise TypeError(f"compile takes an ASTSource or the path of a .ttir file, not {src!r}")
    options = options or {}
    try:
        return Compilation(src, chosen_target(options) or target or current_target(), options).run()
    except CompilationError as error:
        raise trimmed(error) from error.__cause__


def chosen_target(options: Mapping[str, Any]) -> Target | None:
    """The target that the option `arch` names, which wins over every other choice."""
    return registry().parse_architecture(str(options["arch"])) if options.get("arch") else None


def trimmed(error: CompilationError) -> CompilationError:
    """An error in a kernel without the compiler's own frames, which would only bury the kernel's line."""
    return error if knobs.compilation.front_end_debugging else error.with_traceback(None)


class Compilation:
    """One kernel on its way to a binary: `cached`, or else `job`, `pipeline.lower` and `finish`.

    The binary is stored under `hash`, which is made from the IR that it was compiled from, and so cannot be
    stale. A second entry has what the front end read and the IR's digest, which lets a later process
    skip the front end.
    """

    def __init__(self, src: Source, target: Target, options: Mapping[str, Any]) -> None:
        self._started = time.perf_counter_ns()
        self.src, self.given_options = src, options
        self.backend = backend = make_backend(target)
        self.options = backend.parse_options(options)
        self._settings = knobs.code_settings()
        self._toolchain = toolchain_key(backend)
        effective = effective_options(backend, self.options), library_digests(self.options)
        with default_environment():
            #: All that the front end is given.
            self._request = digest(self._toolchain, src.key(), effective, sorted(self._settings.items()))
        self._stem = re.sub(r"[^A-Za-z0-9_-]", "_", src.kernel_name())[:150]
        self._override_file = os.fspath(options.get("ir_override") or "")
        #: A stage may be replaced, so the result is not what the key stands for, and is not cached.
        self._is_edited = bool(
            self._override_file or knobs.compilation.override or knobs.runtime.add_stages_inspection_hook
        )
        #: Stages are dumped, overridden or inspected, which a worker process cannot do.
        self.is_watched = self._is_edited or knobs.compilation.dump_ir
        self._reads_cache = not (self.is_watched or knobs.compilation.always_compile)
        self._binary_only = knobs.compilation.store_binary_only
        self._function: ir.Function | None = None
        #: `identify` sets both.
        self.hash, self.validity = "", unconditional()

    def run(self) -> CompiledKernel:
        with exclusive(self._request):
            return self.cached() or self.finish(self.lower(self.job()))

    def identify(self) -> str:
        """The kernel's `hash`: from the stored reads if they still agree, else by running the front end."""
        if not self.hash and not (self._reads_cache and self._replay()):
            self._build()
        return self.hash

    def _replay(self) -> bool:
        stored = entries.get_bytes(f"reads {self._request}")
        if stored is None:
            return False
        steps, made = json.loads(stored)
        with default_environment(), knobs.pinned(self._settings):
            record = Record(self.src.roots())
            if not record.replay(steps):
                return False
        self._settle(record, made)
        return True

    def _build(self) -> None:
        with unforked(), knobs.pinned(self._settings), default_environment():
            with recording(self.src.roots()) as record:
                self._function = self.src.build(self.options, self.backend)
            made = ir_digest(self._function)
        self._settle(record, made)
        if (steps := record.steps) and not self._is_edited:
            entries.put_bytes(f"reads {self._request}", json.dumps([steps, made]).encode())

    def _settle(self, record: Record, made: str) -> None:
        self.hash, self.validity = digest(self._request, made), Validity(record, self.src.constants)

    @property
    def _entry_key(self) -> str:
        # An entry that lacks the earlier stages must not be served to those who want them.
        return digest(self.identify(), "binary only") if self._binary_only else self.identify()

    def cached(self) -> CompiledKernel | None:
        entry = entries.load(self._entry_key, f"{self._stem}.json") if self._reads_cache else None
        return self._kernel(entry, knobs.CompileTimes(_since(self._started), [], 0)) if entry else None

    def job(self) -> Job:
        """Run the front end, unless `identify` has."""
        with unforked():
            from terrazzo.runtime.compile.pipeline import Job
        if self._function is None:
            self._build()
        assert self._function is not None
        self._front_end_time = _since(self._started)
        verify = knobs.compilation.verify
        return Job(self._function, self.backend.target, self.options, self._settings, verify, self._toolchain)

    def lower(self, job: Job) -> Lowered:
        """Run the pipeline in this thread."""
        from terrazzo.runtime.compile.pipeline import lower

        lowered = lower(job, self._visit if self.is_watched else None)
        if self._override_file and self._override_file.rpartition(".")[2] not in lowered.outputs:
            stages = ", ".join(f".{name}" for name in lowered.outputs)
            raise ValueError(f"ir_override must name a file that ends in one of {stages}")
        return lowered

    def finish(self, lowered: Lowered) -> CompiledKernel:
        start = time.perf_counter_ns()
        outputs = dict([*lowered.outputs.items()][-1:]) if self._binary_only else lowered.outputs
        recorded = lowered.metadata | {"source_file": self.src.file}
        files = pack_files(self._stem, outputs, recorded, self.backend.target, self.options)
        entry = entries.Entry(files, {})
        if not self._is_edited:
            entry = entries.store(self._entry_key, f"{self._stem}.json", files)
        return self._kernel(entry, knobs.CompileTimes(self._front_end_time, lowered.times, _since(start)))

    def _kernel(self, entry: entries.Entry, times: knobs.CompileTimes) -> CompiledKernel:
        kernel = CompiledKernel(self.src, entry.paths, self.hash, files=entry.files, options=self.options)
        kernel.validity = self.validity
        if listener := knobs.compilation.listener:
            listener(
                src=self.src,
                metadata=kernel.metadata._asdict(),
                metadata_group=kernel.metadata_group,
                times=times,
                cache_hit=not times.lowering_stages,
            )
        return kernel

    def _visit(self, stage: str, output: str | bytes) -> tuple[bytes, str] | None:
        folder, filename = folder_name(self.src.hash()), f"{self._stem}.{stage}"
        if knobs.compilation.dump_ir:
            dumps = FileCacheManager(folder, dump=True)
            is_also_override = knobs.compilation.override and knobs.cache.dump_dir == knobs.cache.override_dir
            if not (is_also_override and dumps.has_file(filename)):
                dumps.put(output, filename)
        path = self._override_file if self._override_file.endswith(f".{stage}") else None
        if path is None and knobs.compilation.override:
            path = FileCacheManager(folder, override=True).get_file(filename)
        return (entries.read_files({stage: path})[stage], path) if path else None


def _since(start: int) -> int:
    """Microseconds, rounded up."""
    return -((start - time.perf_counter_ns()) // 1000)
