"""From a compiled kernel to what its plugin's exporter is given."""

from __future__ import annotations

from typing import Any

from terrazzo.aot._folders import metadata_without_folders, without_folders
from terrazzo.errors import TargetError
from terrazzo.plugin import Target
from terrazzo.plugin.export import Binary, Exporter
from terrazzo.plugin.registry import registry
from terrazzo.runtime import FutureKernel
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.kernel import CompiledKernel


def compiled(kernel: Any) -> CompiledKernel:
    if isinstance(kernel, FutureKernel):
        kernel = kernel.result()
    if not isinstance(kernel, CompiledKernel):
        raise TypeError(f"expected a compiled kernel, as `kernel.warmup(...)` returns, and not {kernel!r}")
    if kernel.metadata.target is None:
        raise TargetError(f"{kernel.name} is interpreted, so it has no binary; unset TERRAZZO_INTERPRET")
    return kernel


def binary_of(kernel: CompiledKernel) -> Binary:
    """The tile IR stays behind: no driver reads it, and it is as good as the source."""
    target, shipped = kernel.metadata.target, without_folders(kernel)
    left_out = {"ttir", *make_backend(target).derived_outputs()}
    outputs = {stage: output for stage, output in shipped.asm.items() if stage not in left_out}
    return Binary(target, outputs, metadata_without_folders(shipped._recorded, kernel.src.file))


def exporter_for(target: Target) -> Exporter:
    return (registry().family_of(target).exporter or Exporter)()


def listed_targets(backend: str) -> dict[Target | None, str]:
    """The targets that a back end's plugin lists, in its order, with their names."""
    families = [family for family in registry().families if family.backend == backend]
    return {family.parse_architecture(name): name for family in families for name in family.architectures}


def architecture_name(target: Target) -> str:
    """As `--arch` takes it."""
    return listed_targets(target.backend).get(target, str(target.arch))
