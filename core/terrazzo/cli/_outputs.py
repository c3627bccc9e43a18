"""What `terrazzo compile` writes."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import terrazzo
from terrazzo import aot, knobs
from terrazzo._table import format_table
from terrazzo.aot._binaries import architecture_name
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.relaunch.signature import Signature

_PRODUCTS = ("bundle", "header", "summary")


class Build(NamedTuple):
    """A compiled kernel, its options, and what tells it from the others of one command."""

    kernel: CompiledKernel
    options: dict[str, Any]
    labels: list[str]

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", self.kernel.src.name, flags=re.ASCII)


def write(
    builds: Sequence[Build], kinds: Sequence[str], output: Path | None, append: bool, replace: bool
) -> None:
    files = _stage_files(builds, [kind for kind in kinds if kind not in _PRODUCTS])
    if "summary" in kinds:
        files[f"{builds[0].name}.txt"] = summary(builds)
    if output is None:
        _print(files)
        return
    for_c = builds if "header" in kinds else []
    is_folder = output.is_dir() or len(files) + len(for_c) + ("bundle" in kinds) > 1
    if is_folder and output.suffix in (".h", ".tzb") and not output.is_dir():
        raise ArgumentTypeError(f"there are several files to write, so -o must name a folder, not {output}")
    (output if is_folder else output.parent).mkdir(parents=True, exist_ok=True)

    def place(name: str) -> Path:
        return output / name if is_folder else output

    for build in for_c:
        aot.export_c(build.kernel, place(f"{'_'.join([build.name, *build.labels]).replace('-', '_')}.h"))
    if "bundle" in kinds:
        kernels = [build.kernel for build in builds]
        aot.save(place(f"{builds[0].name}.tzb"), kernels, append=append, replace=replace)
    for name, content in files.items():
        place(name).write_bytes(_as_bytes(content))


def _print(files: dict[str, str | bytes]) -> None:
    for name, content in files.items():
        if isinstance(content, bytes) and (len(files) > 1 or sys.stdout.isatty()):
            raise ArgumentTypeError(f"{name} is binary; name a place for it with -o")
    for name, content in files.items():
        heading = f"==> {name} <==\n".encode() if len(files) > 1 else b""
        sys.stdout.buffer.write(heading + _as_bytes(content))


def _as_bytes(content: str | bytes) -> bytes:
    return content if isinstance(content, bytes) else f"{content.rstrip()}\n".encode()


def _stage_files(builds: Sequence[Build], stages: Sequence[str]) -> dict[str, str | bytes]:
    """Each stage is written for the targets that have it."""
    files = {}
    seen: dict[str, None] = {}
    for build in builds:
        kept = build.kernel.asm
        others = {} if all(stage in kept for stage in stages) else _every_stage(build)
        seen |= dict.fromkeys([*others, *kept, *make_backend(build.kernel.metadata.target).derived_outputs()])
        for stage in stages:
            if stage in (outputs := kept if stage in kept else others):
                files[".".join([build.name, *build.labels, stage])] = outputs[stage]
    for stage in set(stages) - seen.keys():
        raise ArgumentTypeError(
            f"--emit: the kernel has no {stage!r}; it has {', '.join([*seen, *_PRODUCTS])}"
        )
    return files


def _every_stage(build: Build) -> dict[str, str | bytes]:
    """Compile again, to see the outputs that a kernel does not keep."""
    from terrazzo.runtime.compile.pipeline import as_kept

    outputs = {}

    def watched(name: str, run: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def stage(value: Any, metadata: Any) -> Any:
            result = run(value, metadata)
            outputs[name] = kept if isinstance(kept := as_kept(result), bytes) else str(kept)
            return result

        return stage

    def watch(backend: Any, stages: dict[str, Any], *_: Any) -> None:
        stages.update({name: watched(name, run) for name, run in stages.items()})

    with knobs.runtime.scope():
        knobs.runtime.add_stages_inspection_hook = watch
        terrazzo.compile(build.kernel.src, build.kernel.metadata.target, build.options)
    return outputs


def summary(builds: Sequence[Build]) -> str:
    """A table of each kernel's resources. Spills count words; shared, scratch and binary count bytes."""
    rows = []
    for kernel, _, _ in builds:
        facts, target = kernel.metadata._asdict(), kernel.metadata.target
        shared = facts["shared"] + facts.get("static_shared", 0)
        block = [facts["num_warps"] * target.warp_size, kernel.n_regs, kernel.n_spills, shared]
        if target.warp_size == 1:  # programs are not blocks of threads
            block = [None] * len(block)
        sizes = [facts.get("scratch"), len(kernel.kernel)]
        rows.append([architecture_name(target), *block, *sizes, str(Signature.of(kernel))])
    return format_table(
        ["arch", "threads", "registers", "spills", "shared", "scratch", "binary", "kernel"], rows
    )
